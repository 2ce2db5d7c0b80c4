"""Any Program as a state-space model that a predictive controller can step and linearise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..codegen import InputError, Program, Value, clip, concatenate, stack, sum
from ..codegen import operations as op
from ..codegen.builder import lift
from ..codegen.calibrate import calibrate
from ..codegen.calling import substituted
from ..codegen.graph import Array, Interval, Node, schedule
from ..codegen.unroll import unrolled
from .slopes import slopes

LARGEST_SENSITIVITY = 256.0  # widths of a state's range, for one width of the command's


class Predictor:
    """x' = f(x, u, held) and y = h(x, u, held). x is the inputs that are fed back, and then the model's own memory.

    `tracked` picks y from the elements of the model's outputs. One that is fed back is that element of x.
    """

    def __init__(self, model: Program, command: Node, feedback: Mapping[Node, Node], tracked: Array) -> None:
        step = unrolled(model.step)
        written_out = dict(zip(model.step.outputs.values(), step.outputs.values(), strict=True))
        following = {given: written_out[output] for given, output in feedback.items()}
        seen = {output: given for given, output in following.items()}
        outputs = op.take(op.concat([seen.get(node, node) for node in step.outputs.values()]), tracked)
        # Only the memory that the outputs follow from, at once or after some steps.
        while found := [
            n for n in schedule([outputs, *following.values()]) if n in step.updates and n not in following
        ]:
            following |= {state: step.updates[state] for state in found}
        if not following:
            raise InputError("the model has no state, so there is nothing to predict. Name its inputs in `feedback`.")
        self.command, self.states = command, list(following)
        self.held = [node for node in step.inputs if node is not command and node not in feedback]
        self.sensed = np.flatnonzero(np.concatenate([np.full(n.size, n not in seen) for n in step.outputs.values()]))
        self.sensed = np.flatnonzero(np.isin(tracked, self.sensed))  # the elements of y that x does not hold

        undeclared = [state for state in model.states if not state.data.range and state.data.role == "state"]
        limits = calibrate(model).limits if undeclared or len(self.sensed) else {}
        self.range = Interval(*np.hstack([node.data.range or limits[node] for node in self.states]))
        self.radius = np.where(self.range.radius > 0, self.range.radius, 1.0)
        if len(self.sensed):
            reach = np.hstack([signal.range or limits[node] for signal, node in model.step.outputs.items()])
            self.sensed_range = Interval(*reach).at(tracked[self.sensed])

        self._next, self._outputs = op.concat(list(following.values())), outputs
        radius = np.concatenate([self.radius, np.ones(command.size)])
        self._next_slopes, self._output_slopes = (
            list(slopes(values, units, [*self.states, command], radius, limits))
            for values, units in ((self._next, self.radius), (outputs, np.ones(outputs.size)))
        )
        bounds = [bounds for _, bounds in self._next_slopes + self._output_slopes]
        if not np.isfinite(bounds).all():
            raise InputError(
                "the model's slope may be infinite inside its ranges, as that of sqrt(u) is at zero. Move the "
                "singularity outside them, or clip the argument."
            )
        self.linear = all(np.array_equal(*sides) for sides in bounds)

    def at(self, x: Value, u: Value, held: Sequence[Value]) -> dict[Node, Node]:
        """A point at which to evaluate the model."""
        pieces = {state: x[span].node for state, span in zip(self.states, op.spans(self.states), strict=True)}
        return pieces | {self.command: u.node} | {node: v.node for node, v in zip(self.held, held, strict=True)}

    def following(self, point: Mapping[Node, Node], offset: Value, packed: bool = False) -> Value:
        """f, with an offset on the inputs that are fed back.

        A packed learned layer has the fast kernels, but each use of one takes its own copy of the weights in RAM.
        """
        x = _evaluated(self._next, point, packed)
        return clip(concatenate([x[: offset.size] + offset, x[offset.size :]]), *self.range)

    def outputs(self, point: Mapping[Node, Node], packed: bool = False) -> Value:
        return _evaluated(self._outputs, point, packed)

    def following_sensitivity(self, point: Mapping[Node, Node], of_x: Value, shares: Value, unit: Array) -> Value:
        """How the next x, over its radius, moves with each knot of a plan. See `_chained`."""
        return clip(_chained(self._next_slopes, point, of_x, shares, unit), -LARGEST_SENSITIVITY, LARGEST_SENSITIVITY)

    def output_sensitivity(self, point: Mapping[Node, Node], of_x: Value, shares: Value, unit: Array) -> Value:
        return _chained(self._output_slopes, point, of_x, shares, unit)


def _evaluated(root: Node, point: Mapping[Node, Node], packed: bool) -> Value:
    if not packed:
        for layer in reversed([node for node in schedule([root]) if node.operation is op.LEARNED_DENSE]):
            (root,) = substituted([root], {layer: op.spelled_out(layer)})
    return Value(substituted([root], point)[0], (root.size,))


def _chained(
    rows: Sequence[tuple[Node, Interval]], point: Mapping[Node, Node], of_x: Value, shares: Value, unit: Array
) -> Value:
    """The chain rule: [A B] @ [of_x; of_u], where u = unit * (shares @ knots). Each row is shaped [knots * inputs].

    Rows with the same zeros are multiplied together, so a delay line or a block structure costs no wasted products.
    """
    count, alike = len(of_x), defaultdict(list)
    for number, (_, bounds) in enumerate(rows):
        nonzero = bounds.magnitude > 0
        alike[tuple(np.flatnonzero(nonzero[:count])), nonzero[count:].any()].append(number)

    def block(numbers: list[int], columns: Array) -> Value:
        low, high = np.array([rows[number][1].at(columns) for number in numbers]).swapaxes(0, 1)
        if np.array_equal(low, high):
            return lift(low)
        return stack([_evaluated(op.take(rows[number][0], columns), point, packed=True) for number in numbers])

    products = []
    for (columns, commanded), numbers in alike.items():
        total = lift(np.zeros((len(numbers), of_x.shape[1])))
        if columns:
            total += sum(block(numbers, np.array(columns))[:, None] * of_x[list(columns)].transpose(), -1)
        if commanded:
            direct = block(numbers, count + np.arange(len(unit))) * unit
            total += (direct[:, None] * shares[:, None]).reshape(*total.shape)
        products.append(total)
    return concatenate(products)[np.argsort(np.concatenate(list(alike.values())))]
