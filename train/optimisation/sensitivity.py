"""Tunes weights inside a simulated closed loop, by least squares on whole runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from ... import codegen as tt
from ...codegen import Value
from ...codegen.ir import operations as op
from ...codegen.ir.graph import Array, Node
from ...codegen.ir.interpreter import Evaluator
from ...codegen.passes.autodiff import pull_back

CHUNK = 1024  # rows that are differentiated at once


def propagate(by_state: Array, totals: Array, sensitivity: Array) -> Array:
    """Chains a loop's derivatives by its weights forward in time, and gives the state's after the last step.

    A step's rows are its next state, and then any outputs.
    by_state: their derivatives by the state, [step, run, row, state].
    totals: by the weights, [step, run, row, weight]. The direct ones are given, and become the total ones in place.
    sensitivity: the state's before the first step, [run, state, weight].
    """
    for transition, total in zip(by_state, totals, strict=True):
        total += transition @ sensitivity
        sensitivity = total[..., : by_state.shape[-1], :]
    return sensitivity


class Simulation:
    """One step of a loop, written with symbolic values, and many runs of it.

    `script` holds the inputs, shaped [step, run, element]. `weights` is made by state() and never updated.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        script: Array,
        updates: Mapping[Value, Value],
        errors: Sequence[Value],
        weights: Value,
    ) -> None:
        self._script = script
        self._weights = weights.node
        self._states = [state.node for state in updates]
        self._step = Evaluator(tt.entry(inputs, {"errors": tt.stack(errors)}, updates))
        rows = [op.take(value.node, [k]) for value in (*updates.values(), *errors) for k in range(value.size)]
        jacobians = [pull_back(row, op.constant(1), [*self._states, self._weights]) for row in rows]
        # Few results depend on the weights within one step, and the others' zeros would be most of the work.
        self._direct = [k for k, row in enumerate(jacobians) if not op.is_constant(row[-1])]
        flat = op.concat([*(node for row in jacobians for node in row[:-1]), *(jacobians[k][-1] for k in self._direct)])
        self._jacobians = Evaluator(tt.entry(inputs, {"jacobians": Value(flat, (flat.size,))}))
        self._latest: tuple[bytes, Array, dict[Node, Array]] = (b"", np.zeros(0), {})

    def errors(self, weights: Array) -> Array:
        """Shaped [step, run, error]."""
        if self._latest[0] != weights.tobytes():
            state = {node: node.data.initial[None] for node in self._states} | {self._weights: weights[None]}
            visited = {node: np.empty((*self._script.shape[:2], node.size)) for node in self._states}
            errors = []
            for step, inputs in enumerate(self._script):
                for node, values in visited.items():
                    values[step] = state[node]
                error, state = self._step(inputs, state)
                errors.append(error)
            self._latest = weights.tobytes(), np.array(errors), visited
        return self._latest[1]

    def jacobian(self, weights: Array) -> Array:
        """Shaped [step, run, error, weight]. All steps are differentiated at once, then chained forward in time."""
        result = np.empty((*self.errors(weights).shape, len(weights)))
        steps, runs, count, _ = result.shape
        size = sum(node.size for node in self._states)
        carried = np.zeros((runs, size, len(weights)))
        split = (size + count) * size
        for first in range(0, steps, stride := max(1, CHUNK // runs)):
            times = slice(first, first + stride)
            state = {node: values[times].reshape(-1, node.size) for node, values in self._latest[2].items()}
            inputs = self._script[times].reshape(-1, self._script.shape[2])
            jacobians, _ = self._jacobians(inputs, state | {self._weights: weights[None]})
            jacobians = jacobians.reshape(-1, runs, jacobians.shape[1])
            totals = np.zeros((len(jacobians), runs, size + count, len(weights)))
            totals[:, :, self._direct] = jacobians[..., split:].reshape(len(jacobians), runs, -1, len(weights))
            carried = propagate(jacobians[..., :split].reshape(len(jacobians), runs, -1, size), totals, carried)
            result[times] = totals[:, :, size:]
        return result

    def tuned(self, start: Array, decay: float, evaluations: int) -> Array:
        """The weights that minimise the errors' mean square plus `decay` times their own sum of squares."""
        scale = self.errors(start)[..., 0].size ** -0.5
        regulariser = np.sqrt(decay) * np.eye(len(start))
        solution = least_squares(
            lambda weights: np.r_[scale * self.errors(weights).ravel(), regulariser @ weights],
            start,
            lambda weights: np.vstack([scale * self.jacobian(weights).reshape(-1, len(start)), regulariser]),
            x_scale=0.1,
            max_nfev=evaluations,
        )
        return np.asarray(solution.x)
