"""Plans on a fixed linear model. ADMM runs on the limited quantities alone, with one matrix that is worked out now.

The unconstrained optimum is a product of the data. What the iterations carry, from one call to the next, is only how
far the limits move the solver's point from it. So with no limit in reach the law is exact after any number of them.
"""

from __future__ import annotations

import numpy as np

from .... import codegen as tt
from ....codegen import Array, Value
from ...arguments import broadcast_setting
from .admm import RELAXATION
from .design import Design
from .estimator import Situation
from .linear import times

HARD_STIFFNESS, SOFT_STIFFNESS = 1.0, 1.0  # ADMM's penalty on a row, over the cost's curvature along it
MAX_UNLIMITED = 64.0  # of a row whose limits are -1 and 1


class LinearPlanner:
    def __init__(self, design: Design) -> None:
        self.design = design
        problem, plan, mpc = design.problem, design.plan, design.mpc
        condensed = design.condensed(design.models[0])
        best, root = condensed.unconstrained(condensed.residuals(design.cost, design.terminal, design.root))
        known, count = condensed.known, problem.command.size

        positions = plan.means @ condensed.commands
        blocks = [positions.reshape(len(positions), -1)]
        times_of = [(time, k) for time in plan.times for k in range(count)]
        if plan.rated:
            changes = np.diff(positions, axis=1, prepend=condensed.columns.last.T[:, None]) / plan.rates
            blocks.append(changes.reshape(len(changes), -1))
            times_of += [(time, count + k) for time, k in times_of]
        hard = len(times_of)
        samples, signals = plan.checks.T
        limits = problem.soft_limits.at(signals)
        checked = condensed.outputs[:, samples, problem.limited[signals]] - condensed.columns.one.T * limits.middle
        times_of += [(time, 2 * count + k) for time, k in plan.checks]
        data, rows = np.hsplit(np.hstack([*blocks, checked / limits.radius]).T, [known])

        self.unlimited = data + rows @ best
        compliance = rows @ root @ (rows @ root).T
        factors = broadcast_setting(mpc.stiffness, 2, "`stiffness`") * [HARD_STIFFNESS, SOFT_STIFFNESS]
        yielding = compliance / compliance.diagonal() * np.repeat(factors, [hard, len(rows) - hard])
        self._matrix = np.linalg.solve(np.eye(len(rows)) + yielding, yielding)
        index = {row: k for k, row in enumerate(times_of)}
        self._later = np.array([index.get((time + 1, signal), k) for (time, signal), k in index.items()])
        self._bound = np.full(len(rows), MAX_UNLIMITED)
        self._shift = tt.state("shift by the limits", len(rows), low=-self._bound, high=self._bound)

    def at_rest(self, command: Value) -> dict[Value, Value]:
        return {self._shift: tt.lift(np.zeros(self._shift.size))}

    def data(self, now: Situation, references: Value) -> Value:
        """The columns of `unlimited` but its last, which is for a one. Its first rows are the next command."""
        predictor = self.design.predictor
        held = predictor.scaled_held(now.held)
        return tt.join([predictor.scaled(now.state), now.offsets, held, now.waiting, now.last, references])

    def planned(self, now: Situation, references: Value) -> tuple[Value, dict[Value, Value]]:
        """The plan's commands at its `times`, and the updates."""
        design = self.design
        plan = design.plan
        with tt.named("unlimited"):
            free = times(self.unlimited[:, :-1], self.data(now, references)) + self._constant
            free = tt.clip(free, -MAX_UNLIMITED, MAX_UNLIMITED)

        def iterate(_: tt.Turn, carried: list[Value]) -> tuple[list[Value], list[Value]]:
            (shift,) = carried
            point = free + shift
            excess = point - tt.clip(point, -1.0, 1.0)
            moved = self._matrix @ (shift - 2 * excess) + excess
            return [tt.clip((1 - RELAXATION) * shift + RELAXATION * moved, -self._bound, self._bound)], []

        with tt.named("solve"):
            (shift,), _ = tt.loop(design.mpc.iterations, iterate, [self._shift])
            count = plan.rates.size
            positions = tt.clip(free[:count] + shift[:count], -1.0, 1.0).reshape(*plan.rates.shape)
        return plan.within_rates(positions, now.last, design.mpc.diagnostics), {self._shift: shift[self._later]}

    @property
    def _constant(self) -> Array:
        return np.where(np.abs(self.unlimited[:, -1]) > 1e-9, self.unlimited[:, -1], 0)
