"""RNN, GRU and LSTM layers: a loop over the window, or one step on kept state when streaming."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..builder import functions as fn
from ..builder import value as tt
from ..builder.value import Value
from ..errors import InputError
from ..ir.graph import Array
from .node import OnnxNode

Activation = Callable[[Value], Value]
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(node: OnnxNode, directions: int) -> Iterator[Activation]:
    alphas, betas = iter(node.get("activation_alpha", [])), iter(node.get("activation_beta", []))
    plain: dict[str, Activation] = {"tanh": fn.tanh, "sigmoid": fn.sigmoid, "relu": fn.relu, "softplus": fn.softplus}
    for name in node.get("activations", DEFAULT_ACTIVATIONS[node.proto.op_type] * directions):
        if name.lower() in plain:
            yield plain[name.lower()]
        elif name.lower() == "hardsigmoid":
            yield lambda x, a=next(alphas, 0.2), b=next(betas, 0.5): fn.clip(x * a + b, 0.0, 1.0)  # type: ignore[misc]  # noqa: B008
        else:
            raise InputError(
                f"its activation {name} is not supported. Use Tanh, Sigmoid, Relu, Softplus or HardSigmoid."
            )


@dataclass(frozen=True)
class _Cell:
    """One direction's weights, each indexed by gate in ONNX's order."""

    node: OnnxNode
    input_weights: Array
    hidden_weights: Array
    biases: Array  # [input or hidden, gate, unit]
    peepholes: Array
    activations: list[Activation]

    def _activate(self, which: int, total: Value) -> Value:
        limit = self.node.get("clip")
        return self.activations[which](total if limit is None else fn.clip(total, -limit, limit))

    def _gate(self, gate: int, x: Value, h: Value) -> Value:
        weights = np.hstack([self.input_weights[gate], self.hidden_weights[gate]])
        return tt.concatenate([x, h]) @ tt.lift(weights.T) + tt.lift(self.biases[:, gate].sum(axis=0))

    def __call__(self, x: Value, memory: list[Value]) -> list[Value]:
        h = memory[0]
        if self.node.proto.op_type == "RNN":
            return [self._activate(0, self._gate(0, x, h))]
        if self.node.proto.op_type == "GRU":
            update, reset = (self._activate(0, self._gate(gate, x, h)) for gate in (0, 1))
            if self.node.get("linear_before_reset"):
                total = (
                    x @ self.input_weights[2].T
                    + self.biases[0, 2]
                    + reset * (h @ self.hidden_weights[2].T + self.biases[1, 2])
                )
            else:
                total = self._gate(2, x, reset * h)
            candidate = self._activate(1, total)
            return [candidate + update * (h - candidate)]
        c = memory[1]
        admit = self._activate(0, self._gate(0, x, h) + c * self.peepholes[0])
        keep = (
            1.0 - admit
            if self.node.get("input_forget")
            else self._activate(0, self._gate(2, x, h) + c * self.peepholes[2])
        )
        c = keep * c + admit * self._activate(1, self._gate(3, x, h))
        return [self._activate(0, self._gate(1, x, h) + c * self.peepholes[1]) * self.activations[2](c), c]


def recurrent(node: OnnxNode) -> list[Value]:
    """Every step's output, then the last value of each memory."""
    w = node.constant(1)
    r = node.constant(2)
    kind = node.proto.op_type
    directions = len(w)
    units = r.shape[2]
    gates = w.shape[1] // r.shape[2]
    batch_first = node.get("layout", 0)

    def time_first(value: Value) -> Value:
        return value.transpose(1, 0, 2) if batch_first else value

    x = time_first(node.value(0))
    if np.any(node.constant(4, len(x)) != len(x)):
        raise InputError("its sequences are shorter than its input. Export it without sequence_lens.")
    shape = directions, x.shape[1], units
    starts = [tt.lift(np.zeros(shape)) if node.given(k) is None else time_first(node.value(k)) for k in (5, 6)]
    starts = starts[: 1 + (kind == "LSTM")]
    if node.keep and node.get("direction", "forward") != "forward":
        raise InputError("it reads its window backwards, so it cannot stream. Compile it without --stream.")
    kept = [node.keep(start) for start in starts] if node.keep else []
    starts = [state for state, _ in kept] or starts

    activations = list(_activations(node, directions))
    each = len(DEFAULT_ACTIVATIONS[kind])
    biases = node.constant(3, np.zeros((directions, 2 * gates * units))).reshape(directions, 2, gates, units)
    peepholes = node.constant(7, np.zeros((directions, 3 * units))).reshape(directions, 3, units)
    runs = []
    for d in range(directions):
        weights = (matrix[d].reshape(gates, units, -1) for matrix in (w, r))
        cell = _Cell(node, *weights, biases[d], peepholes[d], activations[d * each : (d + 1) * each])  # type: ignore[call-arg]
        order = -1 if d == 1 or node.get("direction") == "reverse" else 1
        runs.append([_run(cell, x[:, b], [start[d, b] for start in starts], order) for b in range(x.shape[1])])

    outputs, *finals = (
        tt.stack([tt.stack([run[k] for run in batch]) for batch in runs]) for k in range(1 + len(starts))
    )
    for (_, update), final in zip(kept, finals, strict=False):
        update(final)
    return [outputs.transpose(*((1, 2, 0, 3) if batch_first else (2, 0, 1, 3))), *map(time_first, finals)]


def _run(cell: _Cell, window: Value, memory: list[Value], order: int) -> list[Value]:
    if len(window) == 1:
        memory = cell(window[0], memory)
        return [memory[0][None], *memory]

    def body(iteration: tt.Turn, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        next_state = cell(iteration.rows(window[::order]), carried)
        return next_state, next_state[:1]

    finals, (outputs,) = tt.loop(len(window), body, memory)
    return [outputs[::order], *finals]
