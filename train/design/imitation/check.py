"""A law's flights beside the predictive controller's own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from ....codegen import Array, CheckError
from .episodes import Episodes, Law, Sample, Simulator

STILL, MOVING = 0.002, 0.05  # of the scaled outputs, in half a horizon
MAX_HORIZONS, MAX_SAMPLES = 20, 1000  # that the controller gets to settle, whichever is longer
SMALL_COST = 0.25  # of the mean: an episode's excess is measured against at least this
MAX_STEADY_ERROR = 0.002  # of an output's trained span


class Tolerance(NamedTuple):
    cost: float
    limits: float
    steady_error: float = MAX_STEADY_ERROR


@dataclass(frozen=True)
class Comparison:
    """By how much a law did worse than the predictive controller, each in its worst episode.

    cost: as a fraction of the controller's. limits: in passing one, as a fraction of the room between the two.
    steady_error: of a tracked output over the last half horizon, as a fraction of its trained span.
    """

    episodes: int
    cost: float
    limits: float
    steady_error: float

    def __str__(self) -> str:
        return (
            f"at worst in {self.episodes} episodes it costs {self.cost:.2%} more than the MPC, passes a limit by "
            f"{self.limits:.2%} more, and ends {self.steady_error:.2%} further from its set point"
        )


class Flights(NamedTuple):
    """Episodes, and the fields of `Sample` as [episode, sample, signal]."""

    episodes: Episodes
    outputs: Array
    residuals: Array

    @classmethod
    def of(cls, episodes: Episodes, samples: Iterable[Sample]) -> Flights:
        return cls(episodes, *(np.stack(field, axis=1) for field in zip(*samples, strict=True)))

    def __len__(self) -> int:
        return len(self.outputs)

    def at(self, rows: Array) -> Flights:
        return Flights(self.episodes.at(rows), self.outputs[rows], self.residuals[rows])


class Judge:
    def __init__(self, simulator: Simulator, tolerance: Tolerance) -> None:
        self.simulator, self.tolerance = simulator, tolerance
        self._problem, horizon = simulator.design.problem, simulator.design.mpc.horizon
        assert horizon
        self._window, self._longest = max(horizon // 2, 5), max(MAX_HORIZONS * horizon, MAX_SAMPLES)

    def settled(self, episodes: Episodes, teacher: Law) -> tuple[Flights, Array]:
        """The controller's flights until most are still; and which of them it has not lost."""
        samples, quiet, last_turn = list[Sample](), episodes.noise == 0, episodes.turn.max()
        for sample in islice(self.simulator.fly(episodes, teacher), last_turn + self._longest):
            samples.append(sample)
            if len(samples) >= last_turn + 2 * self._window and len(samples) % self._window == 0:
                motion = np.ptp([sample.outputs for sample in samples[-self._window :]], axis=0).max(axis=1)
                if np.mean(motion[quiet] < STILL) >= 0.8:
                    flights = Flights.of(episodes, samples)
                    arrived = np.abs(self._errors(flights)).max(axis=(1, 2)) < 2 * MOVING
                    return flights, arrived & (motion < MOVING)
        raise CheckError(
            f"the MPC itself has not settled on its model after {self._longest} samples, so there is nothing to "
            "imitate. Give it more `iterations` or a longer `horizon`, or narrow `set_points`."
        )

    def flown(self, teacher: Flights, law: Law) -> Flights:
        samples = self.simulator.fly(teacher.episodes, law)
        return Flights.of(teacher.episodes, islice(samples, teacher.outputs.shape[1]))

    def _errors(self, flights: Flights) -> Array:
        tracked = self._problem.tracked
        return np.asarray(
            flights.outputs[:, -self._window :, tracked] - flights.episodes.conditions[:, 2:, : len(tracked)]
        )

    def steady_error(self, flights: Flights, teacher: Flights) -> Array:
        """How much further than the controller's it is, at each of the last samples."""
        allowed = np.abs(self._errors(teacher)).max(axis=1, keepdims=True)
        return np.asarray(np.maximum(np.abs(self._errors(flights)) - allowed, 0) / 2)

    def violation(self, flights: Flights, teacher: Flights) -> Array:
        """How much further than the controller ever does it passes each limit, at each sample. Negative inside."""
        limited, limits = self._problem.limited, self._problem.soft_limits
        ours, theirs = (
            np.abs(each.outputs[..., limited] - limits.middle) - limits.radius for each in (flights, teacher)
        )
        return np.asarray((ours - theirs.max(axis=1, keepdims=True).clip(0)) / (2 * np.minimum(limits.radius, 1)))

    @staticmethod
    def scale(teacher: Flights) -> Array:
        """What each episode's excess cost is a fraction of."""
        costs = np.sum(teacher.residuals**2, axis=(1, 2))
        return np.asarray(np.maximum(costs, SMALL_COST * costs.mean()))

    def excesses(self, flights: Flights, teacher: Flights) -> Array:
        """[episode, field of Tolerance]"""
        cost = np.sum(flights.residuals**2 - teacher.residuals**2, axis=(1, 2)) / self.scale(teacher)
        others = [each(flights, teacher).max(axis=(1, 2), initial=0) for each in (self.violation, self.steady_error)]
        return np.asarray(np.nan_to_num(np.column_stack([cost, *others]), nan=np.inf))

    def compare(self, teacher: Flights, law: Law) -> Comparison:
        return Comparison(len(teacher), *self.excesses(self.flown(teacher, law), teacher).max(axis=0).tolist())

    def passes(self, found: Comparison) -> bool:
        return bool(np.all(np.less_equal((found.cost, found.limits, found.steady_error), self.tolerance)))
