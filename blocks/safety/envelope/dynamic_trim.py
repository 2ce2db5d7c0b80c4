"""The second loop of envelope protection: where the learned model would settle.

Each *problem* pins one element of a point, and solves for the others so that the rates vanish and the outputs agree.
The first pins the control to the command. Each of the rest pins a limited signal to one of its limits.
"""

from __future__ import annotations

import numpy as np

from .... import codegen as tt
from ....codegen import AdaptiveLayer, Array, Interval, Value
from .model import ModelNetwork, hat_basis, leaky_update, normalised, scheduled, weight_update

DAMPING = 0.25  # converges while the plant is up to 2 / DAMPING times as stiff as its linear model
ITERATIONS = 2  # in each step, from the last step's solutions
COMMAND_UNITS = 8


class TrimProblems:
    """`solutions` have a row for each problem, without the pinned element."""

    def __init__(self, network: ModelNetwork, command: Value, indices: Array, limits: Array) -> None:
        self.model = model = network.model
        self.command = command
        self._network = network
        self._pins = tt.concatenate([command.reshape(1), limits])
        free = np.array([np.delete(np.arange(model.rows + 1), index) for index in (model.rows, *indices)])
        self._order = np.argsort(np.column_stack([free, [model.rows, *indices]]))
        self.box = Interval(*(side[free] for side in model.box))
        # By the linear model, with the command at rest.
        self.linear = np.clip(model.gain[free] * np.append(0, limits / model.gain[indices])[:, None], *self.box)

        self._is_output = np.arange(model.rows) >= model.states
        jacobian = -np.eye(model.rows, model.rows + 1) * self._is_output[:, None]
        jacobian[:, model.regressors] = model.jacobian
        self._inverses = np.linalg.inv([jacobian[:, columns] for columns in free])

    def improved(self, solutions: Value, innovation: Value) -> Value:
        """One damped Newton step on each problem, with the linear model's Jacobian. It stays inside the ranges."""
        unsorted = tt.concatenate([solutions, self._pins[:, None]], 1)
        points = unsorted.rearranged(lambda elements: np.take_along_axis(elements, self._order, 1))
        residual = (
            tt.map_rows(self._network, points[:, self.model.regressors]) + innovation - points[:, :-1] * self._is_output
        )
        return tt.clip(solutions - tt.sum(residual[:, None, :] * (DAMPING * self._inverses), 2), *self.box)


class NetworkTrim:
    """The second network gives the solutions outright, and learns to drive their residuals to zero."""

    def __init__(self, problems: TrimProblems, innovation: Value) -> None:
        model, command = problems.model, problems.command.reshape(1)
        local = hat_basis(command, model.box, model.rows, COMMAND_UNITS)
        # The solutions at the limits do not depend on the command, so they have a layer of their own.
        self._features = [
            tt.concatenate([command, local, *scheduled(command, model.slow)]),
            tt.concatenate(model.slow or [[0.0]]),
        ]
        at_command = np.pad(model.gain[:-1, None], [(0, 0), (0, self._features[0].size)])
        at_limits = np.pad(problems.linear[1:].reshape(-1, 1), [(0, 0), (self._features[1].size, 0)])
        bound = 2 * model.box.magnitude.max()
        self._layers = [
            AdaptiveLayer("trim weights", at_command, bound=bound),
            AdaptiveLayer("limit weights", at_limits, bound=bound),
        ]
        given = [layer(features) for layer, features in zip(self._layers, self._features, strict=True)]
        self._problems = problems
        self._given = tt.concatenate(given).reshape(-1, model.rows)
        self.solutions = tt.clip(self._given, *problems.box)
        self.updates: dict[Value, Value] = {}

    def weight_updates(self, innovation: Value) -> dict[Value, Value]:
        errors = self._problems.improved(self.solutions, innovation) - self._given
        return {
            layer.weights: leaky_update(layer, weight_update(error * normalised(features), features[None]))
            for layer, features, error in zip(self._layers, self._features, (errors[0], errors[1:]), strict=True)
        }


class IteratedTrim:
    """No second network: each step iterates on the first, from where the last step left off."""

    def __init__(self, problems: TrimProblems, innovation: Value) -> None:
        model, (low, high) = problems.model, problems.box
        last = tt.state("(trims)", problems.linear.shape, initial=problems.linear, low=low, high=high)
        last_command = tt.state("(last command)", low=model.box.low[-1], high=model.box.high[-1])
        moved = tt.clip(last[:1] + model.gain[:-1] * (problems.command - last_command), low[0], high[0])
        start = tt.concatenate([moved, last[1:]])
        (self.solutions,), _ = tt.loop(
            ITERATIONS, lambda _, now: ([problems.improved(now[0], innovation)], []), [start]
        )
        self.updates = {last: self.solutions, last_command: problems.command}

    def weight_updates(self, innovation: Value) -> dict[Value, Value]:
        return {}
