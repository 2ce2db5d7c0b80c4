"""Turns a network's dense layers into state, in units where one setting suits every layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..codegen import InputError, Program, Value
from ..codegen import operations as op
from ..codegen.calibrate import Calibration
from ..codegen.curves import CURVE
from ..codegen.derive import pull_back
from ..codegen.entries import Entry, Signal, variable
from ..codegen.graph import Interval, Node, schedule, users_of

DEFAULT_REACH = 4.0  # an output with no declared range may move this many times as far as it does now
BOUND_IN_DEVIATIONS = 4.0  # a power of two, so that in integers a correction adds without bias


@dataclass(frozen=True)
class Learnable:
    step: Entry  # its outputs all have ranges, and its chosen layers read their weights from state
    weights: list[Node]
    deviations: list[float]  # the prior standard deviation of each layer's weights

    @property
    def reach(self) -> Interval:
        """How far learning may move the outputs."""
        return Interval(*np.hstack([signal.range for signal in self.step.outputs if signal.range]))

    @cached_property
    def predicted(self) -> Value:
        """The outputs, side by side."""
        return Value(op.concat(list(self.step.outputs.values())), self.reach.low.shape)

    @property
    def given(self) -> list[Node]:
        """The inputs and the memory that a prediction is made from."""
        variables = (node for node in schedule([self.predicted.node]) if node.operation is op.VARIABLE)
        return [*self.step.inputs, *(node for node in variables if node.data.role == "state")]

    @property
    def is_linear(self) -> bool:
        """Whether the outputs are linear in the weights."""
        slopes = pull_back(self.predicted.node, op.constant(1, self.predicted.size), self.weights)
        return set(self.weights).isdisjoint(schedule(slopes))

    def changes(self, steps: Sequence[Value]) -> list[Value]:
        """Of each layer's weights, from its step in units of its prior deviation."""
        return [step.reshape(-1) * deviation for step, deviation in zip(steps, self.deviations, strict=True)]


def learnable_layers(program: Program, names: Sequence[str] = ()) -> list[Node]:
    """The dense layers that one step's outputs have a derivative through, first to last; or those of them named."""
    nodes = schedule(program.step.outputs.values())
    blocked = set(schedule(node for node in nodes if node.operands and not node.operation.pullback))
    layers = [node for node in nodes if node.operation is op.DENSE and node not in blocked]
    if not layers:
        raise InputError(
            "the model has no dense layer, outside its loops, that could learn. Compile it without --learn."
        )
    for name in names:
        if not any(layer.label == name for layer in layers):
            offered = ", ".join(dict.fromkeys(f"'{layer.label}'" for layer in layers))
            raise InputError(f"the model has no layer '{name}' that can learn. Choose among {offered}.")
    return [layer for layer in layers if not names or layer.label in names]


def make_learnable(program: Program, calibration: Calibration, layers: Sequence[Node]) -> Learnable:
    step, users = program.step, users_of(program.step.nodes)
    outputs, stretch = {}, 1.0
    for signal, node in step.outputs.items():
        now = calibration.seen[node]
        default = _with_size(now).widened(DEFAULT_REACH)
        reach = signal.range.hull(now) if signal.range else default
        outputs[replace(signal, range=reach)] = node
        stretch = max(stretch, float(np.max(np.abs(np.array(reach) - now.middle) / default.radius)))
    feeding = set(schedule(layer.operands[0] for layer in layers))
    weights: list[Node] = []
    deviations = []

    def learn(old: Node, node: Node) -> Node:
        if old not in layers:
            return node
        inputs = _natural_range(old.operands[0], calibration)
        spread = np.where(inputs.radius > 0, inputs.radius, np.inf)
        if all(user.operation is CURVE for user in users[old]) and users[old]:
            unit = np.ones(node.size)
        else:
            unit = _with_size(calibration.seen[old]).radius
            unit = np.maximum(unit, np.median(unit)) if old in feeding else unit * stretch
        matrix, bias = node.data
        initial = np.column_stack([matrix * inputs.radius, matrix @ inputs.middle + bias]) / unit[:, None]
        deviation = 2 / np.sqrt(initial.shape[1])
        bounds = Interval(*(initial.ravel() + side * BOUND_IN_DEVIATIONS * deviation for side in (-1, 1)))
        name = f"weights {len(weights)} of {node.label}"
        weights.append(variable(Signal(name, initial.shape, "weights", bounds, initial=initial.ravel())))
        deviations.append(float(deviation))
        centred = op.affine(op.affine(node.operands[0], 1, -inputs.middle), 1 / spread)
        return op.affine(op.make(op.LEARNED_DENSE, [centred, weights[-1]], node.size), unit)

    return Learnable(replace(step, outputs=outputs).rewritten(learn), weights, deviations)


def _with_size(values: Interval) -> Interval:
    """A value that never moves is given the size of its neighbours, or of itself."""
    stand_in = values.radius.max() or values.magnitude.max() or 1.0
    radius = np.where(values.radius > 0, values.radius, stand_in)
    return Interval(values.middle - radius, values.middle + radius)


def _natural_range(node: Node, calibration: Calibration) -> Interval:
    """What the value covers now, except that learning may take a squashing function anywhere in its range."""
    if node.operation is CURVE and node.data.name in ("tanh", "sigmoid"):
        return node.data.image(Interval(np.full(node.size, -np.inf), np.full(node.size, np.inf)))  # type: ignore[no-any-return]
    if node.operation in (op.TAKE, op.CONCAT) and node.operation.bounds:
        return node.operation.bounds(node, *(_natural_range(operand, calibration) for operand in node.operands))
    seen = calibration.seen[node]
    if node.operation is op.MAXIMUM:  # a rectifier that is quiet now may wake up
        return Interval(seen.low, np.maximum(seen.high, seen.low + 2 * np.median(_with_size(seen).radius)))
    return seen
