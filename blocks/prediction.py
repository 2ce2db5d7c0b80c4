"""Any Program as a state-space model that a predictive controller can step and linearise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..codegen import InputError, Program, Value, clip, concatenate, stack, sum
from ..codegen import operations as op
from ..codegen.builder import lift
from ..codegen.calibrate import calibrate
from ..codegen.calling import substituted
from ..codegen.graph import Array, Interval, Node, schedule
from ..codegen.programs import Signal
from ..codegen.unroll import unrolled
from .arguments import looked_up
from .slopes import slopes

LARGEST_SENSITIVITY = 256.0  # widths of a state's range, for one width of the command's

Point = Mapping[Node, Node]  # a value for each of the model's inputs and states


class Predictor:
    """x' = f(x, u, held) and y = h(x, u, held). x is the inputs that are fed back, and then the model's own memory.

    `tracked` picks y from the elements of the model's outputs. One that is fed back is that element of x; `sensed`
    lists the others.
    """

    def __init__(self, model: Program, command: str, feedback: Mapping[str, str], tracked: Array) -> None:
        if model.step.adapts:
            raise InputError("the model's `step` learns, so it cannot be run ahead. Give learning an entry of its own.")
        step = unrolled(model.step)
        inputs = {node.data.name: node for node in step.inputs}
        self.command = looked_up(command, inputs, "input")
        del inputs[command]
        outputs = {signal.name: node for signal, node in step.outputs.items()}
        following = {}
        for given, later in feedback.items():
            node, value = looked_up(given, inputs, "other input"), looked_up(later, outputs, "output")
            if node.size != value.size:
                raise InputError(f"'{given}' has {node.size} elements, but '{later}' has {value.size}.")
            following[node] = value
        self.fed_back, self.held = list(following), [node for node in inputs.values() if node not in following]
        seen = {later: inputs[given] for given, later in feedback.items()}
        self._outputs = op.take(op.concat(list((outputs | seen).values())), tracked)
        self.sensed = np.flatnonzero(np.hstack([[s.name not in seen] * s.size for s in step.outputs])[tracked])

        # Only the memory that the outputs follow from, at once or after some steps, or that learning reads.
        needed = [self._outputs, *(root for entry in model.entries.values() if entry.learns for root in entry.roots)]
        while found := set(schedule([*needed, *following.values()])) & set(step.updates) - set(following):
            following |= {state: update for state, update in step.updates.items() if state in found}
        if not following:
            raise InputError("the model has no state, so there is nothing to predict. Name its inputs in `feedback`.")
        self._states, self._next = list(following), op.concat(list(following.values()))
        nodes = schedule([self._outputs, self._next])
        if self.command not in nodes:
            raise InputError(f"'{command}' has no effect on the tracked outputs. Check `command` and `weights`.")

        declared = all(node.data.range for node in nodes if node.operation is op.VARIABLE)
        limits = {} if declared and not len(self.sensed) else calibrate(model).limits
        self.range = Interval(*np.hstack([node.data.range or limits[node] for node in self._states]))
        self.radius = np.where(self.range.radius > 0, self.range.radius, 1.0)
        self.initial = np.hstack([n.data.range.middle if n in self.fed_back else n.data.initial for n in self._states])
        described = [
            (seen[s.name].data, seen[s.name].data.range) if s.name in seen else (s, s.range or limits.get(node))
            for s, node in model.step.outputs.items()
        ]
        self.tracked = _picked(described, tracked)

        unknowns, radius = [*self._states, self.command], np.append(self.radius, np.ones(self.command.size))
        self.following_slopes = Slopes(slopes(self._next, self.radius, unknowns, radius, limits))
        self.output_slopes = Slopes(slopes(self._outputs, np.ones(len(tracked)), unknowns, radius, limits))
        self.linear = all(np.array_equal(*each.bounds) for each in (self.following_slopes, self.output_slopes))

    def at(self, x: Value, u: Value, held: Sequence[Value]) -> Point:
        given = {node: value.node for node, value in zip(self.held, held, strict=True)}
        return self._split(x) | {self.command: u.node} | given

    def memory(self, x: Value) -> Point:
        """The model's own states, as parts of x."""
        return {node: part for node, part in self._split(x).items() if node not in self.fed_back}

    def _split(self, x: Value) -> dict[Node, Node]:
        return {state: x[span].node for state, span in zip(self._states, op.spans(self._states), strict=True)}

    def following(self, point: Point, drift: Value, packed: bool = False) -> Value:
        """f, with a drift added to the inputs that are fed back.

        A packed learned layer has the tuned kernels, but each use of one takes its own copy of the weights in RAM.
        """
        (x,) = _evaluated([self._next], point, packed)
        return clip(concatenate([x[: drift.size] + drift, x[drift.size :]]), *self.range)

    def outputs(self, point: Point, packed: bool = False) -> Value:
        return _evaluated([self._outputs], point, packed)[0]

    def largest_sensitivity(self, steps: int, unit: Array) -> float:
        """A bound on how far any command, of this radius, can move any of x over its own radius in so many steps."""
        of_x, of_u = np.hsplit(self.following_slopes.bounds.magnitude, [len(self.radius)])
        most = np.zeros(len(of_x))
        for _ in range(steps):
            most = np.minimum(of_x @ most + (of_u * unit).max(axis=1), LARGEST_SENSITIVITY)
        return float(most.max())


class Slopes:
    """The rows of a Jacobian [A B], with respect to x over its radius and to u."""

    def __init__(self, rows: Iterable[tuple[Node, Interval]]) -> None:
        self._rows, bounds = zip(*rows, strict=True)
        self.bounds = Interval(*np.swapaxes(bounds, 0, 1))
        if not np.isfinite(self.bounds).all():
            raise InputError(
                "the model's slope may be infinite inside its ranges, as that of sqrt(u) is at zero. Move the "
                "singularity outside them, or clip the argument."
            )

    def chained(self, point: Point, of_x: Value, shares: Value, unit: Array) -> Value:
        """A @ of_x + B @ of_u, for u = unit * (shares @ knots). There is a column for each element of each knot.

        Rows with the same zeros are multiplied together, so a delay line or a block structure wastes no products.
        """
        count, alike = len(of_x), defaultdict(list)
        for number, nonzero in enumerate(self.bounds.magnitude > 0):
            alike[tuple(np.flatnonzero(nonzero[:count])), nonzero[count:].any()].append(number)

        def block(numbers: list[int], columns: Array) -> Value:
            low, high = (side[numbers][:, columns] for side in self.bounds)
            if np.array_equal(low, high):
                return lift(low)
            return stack(_evaluated([op.take(self._rows[number], columns) for number in numbers], point, packed=True))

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


def _evaluated(roots: list[Node], point: Point, packed: bool) -> list[Value]:
    for layer in reversed([node for node in schedule(roots) if node.operation is op.LEARNED_DENSE and not packed]):
        roots = substituted(roots, {layer: op.spelled_out(layer)})
    return [Value(root, (root.size,)) for root in substituted(roots, point)]


def _picked(signals: Sequence[tuple[Signal, Interval | None]], elements: Array) -> Signal:
    """Some elements of signals that lie side by side, as one. Those that are picked have a range."""
    low, high = np.hstack([reach or np.zeros((2, signal.size)) for signal, reach in signals])[:, elements]
    units = np.hstack([signal.units or [""] * signal.size for signal, _ in signals])[elements]
    labels = np.hstack([signal.element_names() for signal, _ in signals])[elements]
    return Signal.checked("tracked", len(elements), "output", low, high, [*units], [*labels])
