"""Dense layers whose weights are state, and the pass that gives a program such layers in place of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..ir import operations as op
from ..ir.curves import CURVE
from ..ir.entries import Entry, Signal, rewrite
from ..ir.graph import Array, Interval, Node, schedule, users_of
from ..ir.program import Program
from ..ranges.calibration import LEARNED_FRACTION, Calibration
from .value import Value, declare

DEFAULT_WIDENING = 4.0  # an output with no declared range may move this many times as far as it does now
BOUND_IN_DEVIATIONS = 4.0  # a power of two, so that in integers a correction adds without bias


class AdaptiveLayer:
    """weights @ [features, 1], where `weights` is a state that is saved, restored and reset as learned.

    initial: the factory weights, shaped [output, features and then the bias].
    prior_std: the standard deviation of each weight before learning.
    bound: how far a weight may move from its factory value; by default, four times `prior_std`.
    """

    def __init__(self, name: str, initial: ArrayLike, *, prior_std: float = 1.0, bound: float | None = None) -> None:
        self.initial: Array = np.asarray(initial, np.float64)
        self.prior_std = prior_std
        self.bound = BOUND_IN_DEVIATIONS * prior_std if bound is None else bound
        if self.initial.ndim != 2 or not len(self.initial) or self.initial.shape[1] < 2:
            raise InputError(
                f"the weights of '{name}' are shaped {list(self.initial.shape)}. Give a row for each output, with a "
                "column for each feature and one for the bias."
            )
        if not (0 < prior_std < np.inf and self.bound > 0):
            raise InputError(f"'{name}' needs a positive prior_std and bound, not {prior_std:g} and {self.bound:g}.")
        low, high = self.initial - self.bound, self.initial + self.bound
        self.weights = declare(Signal.checked(name, self.initial.shape, "weights", low, high, initial=self.initial))

    @property
    def scaled_for(self) -> Array:
        """The change of all the weights at once that the values after the layer have room for."""
        return LEARNED_FRACTION * self.weights.range.radius

    def __call__(self, features: Value) -> Value:
        rows, columns = self.initial.shape
        if features.size != columns - 1:
            raise InputError(f"'{self.weights.signal.name}' takes {columns - 1} features, not {features.size}.")
        return Value(op.make(op.LEARNED_DENSE, [features.node, self.weights.node], rows), (rows,))


def on_master_weights(values: Sequence[Value]) -> list[Value]:
    """The same values, whose adaptive layers read the weights themselves and not the tuned kernels' rounded copy."""
    roots = [value.node for value in values]
    new = rewrite(roots, lambda _, node: op.spelled_out(node) if node.operation is op.LEARNED_DENSE else node)
    return [Value(new[value.node], value.shape) for value in values]


def make_adaptive(
    program: Program,
    calibration: Calibration,
    names: Sequence[str] = (),
    frozen: Callable[[list[tuple[int, int]]], int] = lambda _: 0,
) -> tuple[Entry, list[AdaptiveLayer]]:
    """`step` with a range on each output and with adaptive layers, in units where one setting suits them all.

    names: of the dense layers to replace; by default, all.
    frozen: from the shapes of their weights, how many of the first to leave as they are.
    """
    layers = _dense_layers(program, names)
    layers = layers[frozen([(layer.size, layer.operands[0].size + 1) for layer in layers]) :]
    step = program.step
    users = users_of(program.step.nodes)
    outputs = {}
    stretch = 1.0
    for signal, node in step.outputs.items():
        now = calibration.seen[node]
        default = _with_size(now).widened(DEFAULT_WIDENING)
        output_range = signal.range.hull(now) if signal.range else default
        outputs[replace(signal, range=output_range)] = node
        stretch = max(stretch, float(np.max(np.abs(np.array(output_range) - now.middle) / default.radius)))
    feeding = set(schedule(layer.operands[0] for layer in layers))
    adaptive: list[AdaptiveLayer] = []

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
        name = f"weights {len(adaptive)} of {node.label}"
        adaptive.append(AdaptiveLayer(name, initial, prior_std=float(2 / np.sqrt(initial.shape[1]))))
        centred = op.affine(op.affine(node.operands[0], 1, -inputs.middle), 1 / spread)
        return op.affine(adaptive[-1](Value(centred, (centred.size,))).node, unit)

    return replace(step, outputs=outputs).rewritten(learn), adaptive


def _dense_layers(program: Program, names: Sequence[str]) -> list[Node]:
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
