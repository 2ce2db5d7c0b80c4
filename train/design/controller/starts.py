"""A PID and a linear law to start training from: stable, and calm enough for large steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ....blocks.control.incremental import IncrementalLaw, Lags, Terms
from ....codegen import CheckError
from .margins import MORE_GAIN, Loops, Plants
from .region import Region
from .stabilisation import Start, gentler, stabilised
from .time_scales import TimeScales

FEW_LOOPS = 18  # commands times the signals that are fed back: up to here, each gets four lags


@dataclass(eq=False)
class Starts:
    """cost: of a law on the whole model."""

    region: Region
    plants: Plants
    scales: TimeScales
    cost: Callable[[IncrementalLaw], float]

    @cached_property
    def pid(self) -> tuple[list[IncrementalLaw], Loops]:
        return self._calmed(*self._pid)

    @cached_property
    def linear(self) -> tuple[list[IncrementalLaw], Loops]:
        """Its first lags are the PID's, so it can start as that."""
        pid, plant = self._pid[0].law, self.region.dynamics.plant
        count = 4 if plant.commands.size * (plant.outputs.size + plant.commands.size) <= FEW_LOOPS else 2
        slowest = max(self.scales.move, self.region.dynamics.goals.response or 0, 16)
        spread, filtering = 1 / np.geomspace(1, 0.6 * slowest, count)[1:], pid.terms.lags.outputs[1]
        rates = (1, filtering, *np.delete(spread, np.abs(np.log(spread / filtering)).argmin()))
        fed_forward = (1, *spread[: max(count - 2, 1)])
        return self._calmed(
            *self._stabilised([widened(pid, self._terms(Lags(rates, rates, fed_forward, fed_forward)))])
        )

    @cached_property
    def _pid(self) -> tuple[Start, Loops]:
        filters = np.geomspace(1, max(2, self.scales.move / 3), 3)
        filters = filters if self.region.dynamics.commands <= 2 else filters[1:2]
        return self._stabilised([_blank(self._terms(Lags((1, 1 / time), (), (1,), (1,)))) for time in filters])

    def _terms(self, lags: Lags) -> Terms:
        return Terms(self.region.dynamics.goals, lags, self.region.spare)

    def _stabilised(self, laws: list[IncrementalLaw]) -> tuple[Start, Loops]:
        """The best from these. If none stands every corner, the promised ones will do."""
        for plants in self.plants, replace(self.plants, corners=self.plants.corners[:2]):
            best = min((stabilised(law, plants, self.scales) for law in laws), key=lambda start: start[:2])
            if best.radius == 1:
                break
        return best, Loops(best.law.terms, plants)

    def _calmed(self, start: Start, loops: Loops) -> tuple[list[IncrementalLaw], Loops]:
        """The law that does best on the whole model, and then calmer ones."""
        if start.radius > 1:
            raise CheckError(
                f"no gains were found that are stable at every operating point with {MORE_GAIN:g} times the gain and "
                "a sample more delay"
            )
        laws, costs = [start.law], [self.cost(start.law)]
        for law in gentler(start.law, loops):
            laws.append(law)
            costs.append(self.cost(law))
            if costs[-1] > 1.3 * min(costs):
                break
        return laws[int(np.argmin(costs)) :], loops


def widened(law: IncrementalLaw, terms: Terms) -> IncrementalLaw:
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
