"""Plans on a fixed linear model. ADMM runs on the limited quantities alone, with one matrix that is worked out now.

Each of those rows is scaled to limits of -1 and 1, and its optimum without limits is a product of the data. A call
starts from the last one's point, a sample on and moved as that optimum has moved. So with no limit in reach, the law
is exact after any number of iterations.
"""

from __future__ import annotations

import numpy as np

from .... import codegen as tt
from ....codegen import Array, Value
from ...arguments import broadcast_setting
from .admm import repeated
from .condensed import Condensed
from .design import Design
from .estimator import Situation
from .linear import ROUNDING

POSITION, RATE, SOFT = range(3)  # the kinds of row
MAX_STIFFNESS = 16.0  # ADMM's penalty on a row, over the cost's curvature along it
HEADROOM = 3.0  # of the solver's point, over what a step of the references needs. A limit gives way beyond it.
SUM_COST = 8  # in products: of adding a stored vector to a layer's row


class LinearPlanner:
    """`unlimited` takes `known` and a one to the rows' optimum without limits. Its first rows are the next command."""

    def __init__(self, design: Design) -> None:
        self.design = design
        condensed = design.condensed(design.models[0])
        best, root = condensed.unconstrained(condensed.residuals(design.cost, design.terminal, design.root))
        matrix, labels = _limited_rows(design, condensed)
        on_data, on_knots = np.hsplit(matrix, [condensed.known])
        self.unlimited = on_data + on_knots @ best
        if not design.mpc.offset_gain:
            self.unlimited[:, np.flatnonzero(condensed.columns.offsets.any(axis=0))] = 0
        self.unlimited[np.abs(self.unlimited) < ROUNDING] = 0

        # The farther a step of the references would take a kind of row past its limits, the stiffer it is made.
        kinds = np.array([kind for kind, _, _ in labels])
        pulls = np.abs(self.unlimited @ condensed.columns.references[:, : condensed.known].T).sum(axis=1)
        reach = np.array([pulls[kinds == kind].max(initial=1) for kind in (POSITION, RATE, SOFT)])[kinds]
        factors = broadcast_setting(design.mpc.stiffness, 2, "`stiffness`")
        stiffness = np.where(kinds == SOFT, factors[1], factors[0]) * np.minimum(np.sqrt(reach), MAX_STIFFNESS)
        compliance = on_knots @ root @ (on_knots @ root).T
        yielding = compliance / compliance.diagonal() * stiffness
        self._projection = np.linalg.solve(np.eye(len(labels)) + yielding, yielding)

        index = {label: k for k, label in enumerate(labels)}
        self._later = np.array([index.get((kind, signal, time + 1), k) for (kind, signal, time), k in index.items()])
        self._bound = 2 ** np.ceil(np.log2(HEADROOM * (1 + reach / stiffness)))
        self._first = np.clip(self.unlimited[:, -1], -self._bound, self._bound)  # the optimum for data of zero
        self._point = tt.state("solver point", len(labels), initial=self._first, low=-self._bound, high=self._bound)
        self._used = np.flatnonzero(self.unlimited[:, :-1].any(axis=0))
        self._earlier: list[Value] = []

    def at_rest(self, command: Value) -> dict[Value, Value]:
        """The next call then starts at the optimum without limits."""
        return {self._point: tt.lift(self._first)} | {state: tt.lift(np.zeros(state.size)) for state in self._earlier}

    def known(self, now: Situation, references: Value) -> Value:
        predictor = self.design.predictor
        held = predictor.scaled_held(now.held)
        return tt.join([predictor.scaled(now.state), now.offsets, held, now.waiting, now.last, references])

    def planned(self, now: Situation, references: Value) -> tuple[Value, dict[Value, Value]]:
        """The plan's commands at its `times`, and the updates."""
        mpc, plan, bound = self.design.mpc, self.design.plan, self._bound
        data, slopes, constant = (
            self.known(now, references)[self._used],
            self.unlimited[:, self._used],
            self.unlimited[:, -1],
        )
        with tt.named("warm start"):
            start = self._point
            if mpc.warm_start_gain:
                size = tt.bounds([data])[0].magnitude
                self._earlier = [tt.state("last data", data.size, low=-size, high=size)]
                start = start[self._later]
                moved = np.hstack([slopes, -slopes[self._later]]) @ tt.concatenate([data, *self._earlier])
                moved += constant - constant[self._later]
                start = tt.clip(start + mpc.warm_start_gain * moved, -bound, bound)

        # Douglas-Rachford: point += relaxation (optimum + projection (reflected - optimum) - clip(point)).
        half, identity = mpc.relaxation / 2, np.eye(len(bound))
        reflection, drive = half * (2 * self._projection - identity), 2 * half * (identity - self._projection)
        in_one_layer = (mpc.iterations - 1) * data.size <= SUM_COST * (mpc.iterations + 2)

        def iterate(point: Value) -> list[Value]:
            reflected = 2 * tt.clip(point, -1.0, 1.0) - point
            if in_one_layer:
                moved = np.hstack([reflection, drive @ slopes]) @ tt.concatenate([reflected, data])
            else:
                moved = reflection @ reflected + drive @ slopes @ data
            return [tt.clip((1 - half) * point + moved + drive @ constant, -bound, bound)]

        with tt.named("solve"):
            (point,) = repeated(mpc.iterations, iterate, [start])
            positions = tt.clip(point[: plan.rates.size], -1.0, 1.0).reshape(*plan.rates.shape)
        # The shift by a sample joins whichever copy there must be.
        updates = {self._point: point if mpc.warm_start_gain else point[self._later]} | dict.fromkeys(
            self._earlier, data
        )
        return plan.within_rates(positions, now.last, mpc.diagnostics), updates


def _limited_rows(design: Design, condensed: Condensed) -> tuple[Array, list[tuple[int, int, float]]]:
    """A matrix on the data and the knots, and each row's kind, signal and time."""
    problem, plan, given = design.problem, design.plan, condensed.columns
    positions = plan.means @ condensed.commands
    blocks = {POSITION: positions}
    if plan.rated:
        blocks[RATE] = np.diff(positions, axis=1, prepend=given.last.T[:, None]) / plan.rates
    labels = [(kind, k, time) for kind in blocks for time in plan.times for k in range(problem.command.size)]
    samples, signals = plan.checks.T
    limits = problem.soft_limits.at(signals)
    checked = (condensed.outputs[:, samples, problem.limited[signals]] - given.one.T * limits.middle) / limits.radius
    columns = [block.reshape(len(block), -1) for block in blocks.values()]
    return np.hstack([*columns, checked]).T, labels + [(SOFT, k, time) for time, k in plan.checks]
