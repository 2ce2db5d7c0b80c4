"""Tunes the three incremental laws. Each starts from the simpler one before it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ....blocks.control.incremental import IncrementalLaw, Lags, Terms
from ....codegen import Array, CheckError
from .checks import Failure, first_failure
from .descent import converged, descend
from .episodes import START, Episodes, draw, flown, fly
from .margins import MORE_GAIN, Loops, Plants
from .region import Region
from .stabilisation import Start, gentler, stabilised
from .time_scales import TimeScales, time_scales
from .training import AbsoluteError, Running, Scoring, running

EPISODES = 36
MIN_LENGTH, MAX_LENGTH = 50, 1500
LENGTH = 1.8
UNITS = 3
RETRAININGS = 2


class Tuned(NamedTuple):
    law: IncrementalLaw
    failure: Failure | None


@dataclass(eq=False)
class Tuner:
    """regions: the model's, and then those of its committee's members."""

    regions: list[Region]
    random: np.random.Generator

    @property
    def region(self) -> Region:
        return self.regions[0]

    @cached_property
    def scales(self) -> TimeScales:
        return time_scales(self.region)

    @cached_property
    def plants(self) -> Plants:
        return Plants.of(self.regions, 9, self.scales)

    def _terms(self, lags: Lags) -> Terms:
        return Terms(self.region.dynamics.goals, lags, self.region.spare)

    def _stabilised(self, laws: list[IncrementalLaw]) -> tuple[Start, Plants]:
        """The best from these starts. If none stands every corner, the promised ones will do."""
        for plants in self.plants, replace(self.plants, corners=self.plants.corners[:2]):
            best = min((stabilised(law, plants, self.scales) for law in laws), key=lambda start: start[:2])
            if best.radius == 1:
                break
        return best, plants

    @cached_property
    def _first_pid(self) -> tuple[Start, Plants]:
        filters = np.geomspace(1, max(2, self.scales.move / 3), 3)
        return self._stabilised([_blank(self._terms(Lags((1, 1 / time), (), (1,), (1,)))) for time in filters])

    @cached_property
    def _first_linear(self) -> tuple[Start, Plants]:
        """Its first lags are the PID's, so it can start as that."""
        pid, plant = self._first_pid[0].law, self.region.dynamics.plant
        count = 4 if plant.commands.size * (plant.outputs.size + plant.commands.size) <= 18 else 2
        slowest = max(self.scales.move, self.region.dynamics.goals.response or 0, 16)
        spread, filtering = 1 / np.geomspace(1, 0.6 * slowest, count)[1:], pid.terms.lags.outputs[1]
        rates = (1, filtering, *np.delete(spread, np.abs(np.log(spread / filtering)).argmin()))
        fed_forward = (1, *spread[: max(count - 2, 1)])
        return self._stabilised([_widened(pid, self._terms(Lags(rates, rates, fed_forward, fed_forward)))])

    def _calmed(self, start: Start, plants: Plants) -> IncrementalLaw:
        """As much as helps on the whole model."""
        if start.radius > 1:
            raise CheckError(
                f"no gains were found that are stable at every operating point with {MORE_GAIN:g} times the gain and "
                "a sample more delay"
            )
        cost = self._cost(int(np.clip(10 * self.scales.move, MIN_LENGTH, MAX_LENGTH)))
        best, lowest = start.law, cost(start.law)
        for law in gentler(start.law, Loops(best.terms, plants)):
            if (value := cost(law)) < lowest:
                best, lowest = law, value
            elif value > 1.1 * lowest:
                break
        return best

    def _cost(self, length: int) -> AbsoluteError:
        return AbsoluteError(Scoring(self.region, self._training, length), self.scales.move)

    @cached_property
    def _calm_linear(self) -> IncrementalLaw:
        return self._calmed(*self._first_linear)

    @cached_property
    def length(self) -> int:
        """Of an episode: long enough for a first law to have done nearly all of its work."""
        goals, done = self.region.dynamics.goals, 5 * self.scales.move
        if self._first_linear[0].radius == 1:
            episodes = draw(self.region, 24, 0, np.random.default_rng(0))
            longest = int(np.clip(20 * self.scales.move, 4 * MIN_LENGTH, MAX_LENGTH))
            flight = flown(fly(self.region, episodes, Running(self._calm_linear, episodes, self.region)), longest)
            errors = np.abs(flight.outputs[..., goals.tracked] - flight.set_points).sum(axis=2).cumsum(axis=0)
            done = np.median(np.argmax(errors >= 0.95 * errors[-1], axis=0))
        wanted = max(LENGTH * done, 4 * self.scales.move, 4 * (goals.response or 0))
        return int(np.clip(wanted + START, MIN_LENGTH, MAX_LENGTH))

    @cached_property
    def _training(self) -> Episodes:
        return draw(self.region, EPISODES, 1 / 3, self.random)

    def trials(self) -> list[tuple[Region, Episodes]]:
        """Fresh episodes at each call."""
        return [(region, draw(region, 48 if k else 96, 1 / 2, self.random)) for k, region in enumerate(self.regions)]

    @cached_property
    def pid(self) -> Tuned:
        return self._trained(self._calmed(*self._first_pid), self._first_pid[1], 15)

    @cached_property
    def linear(self) -> Tuned:
        return self._trained(self._calm_linear, self._first_linear[1], 30)

    @cached_property
    def neural(self) -> Tuned:
        law = self.linear.law
        unit_gains = np.zeros((UNITS, len(law.gains), len(law.terms.scheduled)))
        return self._trained(
            replace(law, unit_gains=unit_gains, layer=self._layer(law.terms)), self._first_linear[1], 30
        )

    def _layer(self, terms: Terms) -> Array:
        """Two units cross the range of the outputs, and one tells a large error from a small one."""
        tracked = len(terms.goals.tracked)
        layer = self.random.normal(0, 0.2, (UNITS, len(terms.conditions) + 1))
        layer[:, 2 * tracked : -1] *= 4
        for unit, (output, set_point, bias) in enumerate([(1.2, 0.3, 0.6), (1.2, 0.3, -0.6), (-2, 2, 0)]):
            own = unit % tracked
            layer[unit, [own, tracked + own, -1]] = output, set_point, bias
        return layer

    def _trained(self, law: IncrementalLaw, plants: Plants, iterations: int) -> Tuned:
        """It is tried on fresh episodes, and trained again with those that it fails."""
        loops = Loops(law.terms, plants)
        for _ in range(1 + RETRAININGS):
            law = converged(descend(law, self._cost(self.length), loops), law, iterations, 0.005)
            failure = first_failure(running(law), self.trials(), self.length)
            if not (failure and failure.episodes):
                break
            self._training += failure.episodes[np.arange(min(len(failure.episodes), 12))]
            iterations = 12
        return Tuned(law, failure)


def _widened(law: IncrementalLaw, terms: Terms) -> IncrementalLaw:
    """The same law, with a gain of zero for each lag that is new."""
    wide, commands = _blank(terms), len(law.gains)
    places = [commands + np.flatnonzero(terms.lag_kinds == k)[: np.sum(law.terms.lag_kinds == k)] for k in range(4)]
    wide.gains[:, np.concatenate([np.arange(commands), *places])] = law.gains
    return wide


def _blank(terms: Terms) -> IncrementalLaw:
    """Only the spare directions have a gain, which draws them slowly to mid-range."""
    commands = terms.spare.shape[1]
    gains = np.zeros((commands, terms.size))
    gains[:, commands - len(terms.spare) : commands] = -0.02 * terms.spare.T
    no_units = np.zeros((0, commands, len(terms.scheduled))), np.zeros((0, len(terms.conditions) + 1))
    return IncrementalLaw(terms, gains, 0.4, *no_units)
