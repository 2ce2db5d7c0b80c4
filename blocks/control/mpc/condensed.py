"""A plan on a linear model as a quadratic program in the knots alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ....codegen import Array
from .linear import Linear
from .observer import Observer
from .plan import Plan
from .problem import Cost
from .terminal import Terminal


class Columns(NamedTuple):
    """Each picks its part of the program's data, or the knots, from all of them side by side."""

    state: Array
    offsets: Array
    disturbances: Array
    waiting: Array  # the commands that are still on their way
    last: Array
    references: Array
    one: Array
    knots: Array


class Condensed:
    """`commands` and `outputs` are [column, sample, signal]. The first `known` columns are the data."""

    def __init__(self, plan: Plan, model: Linear, observer: Observer, delay: int, preview: bool) -> None:
        problem = plan.problem
        count, tracked = problem.command.size, problem.tracked
        references = len(tracked) * (plan.horizon if preview else 1)
        sizes = [*observer.on_state.shape, model.b.shape[1] - count - 1, delay * count, count, references, 1]
        self.plan, self.known = plan, sum(sizes)
        width = self.known + plan.moves * count
        self.columns = given = Columns(*np.vsplit(np.eye(width), np.cumsum(sizes)))
        held = np.vstack([given.disturbances, given.one])
        drift = model.b[:, count:] @ held + observer.on_state @ given.offsets
        bias = model.d[:, count:] @ held + observer.on_outputs @ given.offsets
        x = given.state
        for u in given.waiting.reshape(delay, count, width):
            x = model.a @ x + model.b[:, :count] @ u + drift
        start, commands, outputs = x, [], []
        for planned in np.tensordot(plan.shares, given.knots.reshape(plan.moves, count, width), 1):
            u = planned + plan.gain @ (x - start)
            before, x = x, model.a @ x + model.b[:, :count] @ u + drift
            commands.append(u)
            outputs.append(model.c @ x + model.d[:, :count] @ u + bias)
        self.commands, self.outputs = (np.transpose(rows, (2, 0, 1)) for rows in (commands, outputs))
        self._errors = self.outputs[..., tracked] - given.references.T.reshape(width, -1, len(tracked))
        self._end = np.hstack([(x - before).T, self._errors[:, -1], u.T - given.one.T * problem.preferred])

    def residuals(self, cost: Cost, terminal: Terminal, root: Array) -> Array:
        """[column, residual]: the cost is the sum of their squares."""
        problem, commands = self.plan.problem, self.commands
        others = np.setdiff1d(problem.weighted, problem.tracked)
        resting = self.outputs[:, -1, others] - self._end @ terminal.outputs.T
        steady = commands[:, -1] - self._end @ terminal.command.T
        before = np.concatenate([self.columns.last.T[:, None], commands[:, :-1]], axis=1)
        terms = [
            self._errors * np.sqrt(cost.outputs[problem.tracked]),
            (self.outputs[..., others] - resting[:, None]) * np.sqrt(cost.outputs[others]),
            *self.plan.penalties(cost, commands, before, steady[:, None], self.columns.one.T[:, None]),
            self._end @ root.T,
        ]
        return np.hstack([term.reshape(len(term), -1) for term in terms])

    def unconstrained(self, residuals: Array) -> tuple[Array, Array]:
        """The best knots of the data, with no limits; and a root of the inverse Hessian."""
        orthogonal, triangle = np.linalg.qr(residuals[self.known :].T)
        root = np.linalg.inv(triangle)
        return -root @ (residuals[: self.known] @ orthogonal).T, root
