"""The steady state that a plan heads for, and the cost of reaching it after the horizon."""

from __future__ import annotations

import numpy as np

from ....codegen import Array
from .linear import Linear, riccati, solve_in_order
from .problem import Cost, Problem

NEGLIGIBLE = 1e-12  # of the largest eigenvalue of the terminal cost


class Terminal:
    """Matrices on the end of a plan: the state's last change, the tracked errors, and the command less its preferred.

    The distance from the steady state is one Newton step on those. So it vanishes at rest on the reference, even
    where the model is not the linear one that gave these matrices.

    command, outputs: the command's distance, and that of each output that has a weight but no reference.
    """

    def __init__(self, problem: Problem, model: Linear) -> None:
        count = problem.command.size
        self._weighted = problem.weighted
        (a, b, c, d), down, _ = model.part(count, problem.weighted).reduced()
        order = len(a)
        observed = np.hstack([c, d])
        tracked = np.isin(problem.weighted, problem.tracked)
        scale = (np.sqrt(problem.weights) * problem.unit)[problem.tracked, None]
        scale = scale / scale.max() if len(scale) > count else np.ones_like(scale)  # only then must they compromise
        end = np.eye(len(model.a) + len(problem.tracked) + count)
        change, errors, command = np.vsplit(end, [len(model.a), len(end) - count])

        distance = solve_in_order(
            (np.hstack([np.eye(order) - a, -b]), -a @ down @ change),
            (scale * observed[tracked], scale * errors),
            (np.eye(order + count)[order:], command),
        )
        self._distance, self._model = distance, Linear(a, b, c, d)
        self.command, self.outputs = distance[order:], (observed @ distance)[~tracked]

    def root(self, cost: Cost) -> Array:
        """The matrix whose product with the end has the LQR's cost as its squared length."""
        a, b, c, d = self._model
        order, count = b.shape
        # The LQR's state is x and the last command, and its input is the change of command.
        a = np.block([[a, b], [np.zeros((count, order)), np.eye(count)]])
        b = a[:, order:]
        observed = np.hstack([c, d])
        stage = observed.T * cost.outputs[self._weighted] @ observed + np.diag(np.append(np.zeros(order), cost.command))
        r = np.diag(cost.change) + b.T @ stage @ b
        gain = np.linalg.solve(r, b.T @ stage @ a)  # takes out the product of state and input
        closed = a - b @ gain
        p = riccati(closed, b, closed.T @ stage @ closed + gain.T * cost.change @ gain, r)
        values, vectors = np.linalg.eigh(p)
        kept = values > NEGLIGIBLE * values.max()
        return np.asarray((vectors[:, kept] * np.sqrt(values[kept])).T @ self._distance)
