"""The shape of a plan, and the penalties and limits on its commands, which are scaled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from .... import codegen as tt
from ....codegen import Array, Value
from .linear import Linear, stabilising_gain
from .problem import Cost, Problem
from .settings import Mpc

Tensor = TypeVar("Tensor", Array, Value)

MAX_GROWTH = 20.0  # of any mode over the horizon; a faster one is predicted under feedback
HELD_GROWTH = 1.5  # and then grows by this
DEFAULT_CHECKS = 8
# Of its largest response: how far a step must have moved a signal before its limit is imposed. Sooner than that, only
# a violent command could make up for an error of the estimate.
MEASURED_REACH, ESTIMATED_REACH = 1e-3, 0.1


class Plan:
    """A sample's command is the knots' interpolation, plus `gain` times the state's change since the start.

    `means` takes the commands of all the samples to what keeps to the limits: those at the knots or, if the commands
    are not straight between knots, the means of blocks that start at one sample and grow. `times` are their middles.
    `checks` are the (sample, limited signal) at which the soft limits are imposed.
    """

    def __init__(self, problem: Problem, mpc: Mpc, models: Sequence[Linear], linear: bool) -> None:
        assert mpc.horizon and mpc.moves
        self.problem, self.horizon, self.moves, self._uneven = problem, mpc.horizon, mpc.moves, mpc.uneven_penalty
        count, samples = problem.command.size, np.arange(mpc.horizon)
        self.shares = mpc.shares(samples)
        worst = max(models, key=lambda model: model.growth)
        self.gain = np.zeros((count, len(worst.a)))
        if worst.growth > MAX_GROWTH ** (1 / mpc.horizon):
            everything = np.arange(problem.signal.size)
            self.gain = stabilising_gain(worst.part(count, everything), HELD_GROWTH ** (1 / mpc.horizon))
        checks = mpc.checks or min(max(DEFAULT_CHECKS, mpc.moves), mpc.horizon)
        self.means = np.eye(mpc.horizon)[mpc.knots]
        if self.gain.any() or (linear and mpc.moves == mpc.horizon):
            members = np.searchsorted(spaced(checks, mpc.horizon), samples, "right") == np.arange(checks)[:, None]
            self.means = members / members.sum(axis=1, keepdims=True)
        self.times = self.means @ samples
        self.rates = np.minimum(np.append(1, np.diff(self.times))[:, None] * problem.rate, 2)  # into each of those
        self.rated = mpc.rate is not None

        a, b, c, d = models[0].part(count, problem.limited)
        response = Linear(a + b @ self.gain, b, c + d @ self.gain, d).step_response(mpc.horizon)
        least = ESTIMATED_REACH if len(problem.sensed) else MEASURED_REACH
        found = []
        for signal, reach in enumerate(np.linalg.norm(response, axis=-1).T):
            first = int(np.argmax(reach > least * reach.max()))
            if reach.any():
                found += [(first + k - 1, signal) for k in spaced(checks, mpc.horizon - first)]
        self.checks = np.array(found, int).reshape(-1, 2)

    def penalties(self, cost: Cost, course: Tensor, before: Tensor, steady: Tensor, one: Array) -> list[Tensor]:
        """The residuals whose squares are the cost of the commands, which are [..., sample, command].

        They are linear in `one` too, so the leading axis may hold values, derivatives or the columns of a matrix.
        """
        limits = self.problem.limits
        terms = [(course - before) * np.sqrt(cost.change)] if cost.change.any() else []
        if cost.command.any():
            terms.append((course - steady) * np.sqrt(cost.command))
        if self._uneven:
            centred = np.sqrt(self._uneven) * (np.eye(len(limits.low)) - 1 / len(limits.low))
            terms.append((course * limits.radius + one * limits.middle) @ centred)
        return terms

    def within_rates(self, positions: Value, last: Value, whole: bool) -> Value:
        """The first of the positions, or the whole of them, each within reach of the one before."""
        if not self.rated:
            return positions if whole else positions[:1]

        def reached(position: Value, before: Value, rate: Value | Array) -> Value:
            return tt.clip(tt.clip(position, before - rate, before + rate), -1.0, 1.0)

        def follow(iteration: tt.Turn, before: list[Value]) -> tuple[list[Value], list[Value]]:
            position = reached(iteration.rows(positions), before[0], iteration.rows(self.rates))
            return [position], [position]

        with tt.named("limits"):
            if whole and len(positions) > 1:
                return tt.loop(len(positions), follow, [last])[1][0]
            return reached(positions[0], last, self.rates[0])[None]


def spaced(count: int, last: int) -> Array:
    """Up to so many whole numbers from 1 to `last`, whose gaps grow geometrically."""
    numbers = [1]
    for left in range(min(count, last) - 1, 0, -1):
        numbers.append(max(numbers[-1] + 1, round(numbers[-1] * (last / numbers[-1]) ** (1 / left))))
    return np.array(numbers)
