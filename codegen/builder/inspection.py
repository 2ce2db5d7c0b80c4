"""Programs and Values taken apart again, for blocks that build on a given model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..ir import operations as op
from ..ir.entries import Entry, Signal
from ..ir.graph import Array, Interval, schedule
from ..ir.interpreter import Evaluator
from ..ir.program import Program
from ..ranges.calibration import Calibration
from .call import replacement_nodes
from .value import Operand, Value, entry, variable_value


def inputs_of(source: Entry) -> list[Value]:
    """With a learner's target last."""
    return [variable_value(node) for node in source.arguments]


def outputs_of(source: Entry) -> dict[Signal, Value]:
    return {signal: Value(node, signal.shape) for signal, node in source.outputs.items()}


def updates_of(source: Entry) -> dict[Value, Value]:
    return {variable_value(state): Value(node, state.data.shape) for state, node in source.updates.items()}


def states_of(program: Program) -> list[Value]:
    return [variable_value(node) for node in program.states]


def variables_of(values: Iterable[Value]) -> list[Value]:
    """The inputs and states that they are computed from."""
    nodes = schedule(value.node for value in values)
    return [variable_value(node) for node in nodes if node.operation is op.VARIABLE]


def rewire(source: Entry, inputs: Sequence[Value], replacements: Mapping[Value, Operand]) -> Entry:
    """The entry on these inputs, which reads other values in place of some inputs or states."""
    nodes = replacement_nodes(replacements)
    rewired = replace(source, target=None).rewritten(lambda old, new: nodes.get(old, new))
    return replace(rewired, inputs=tuple(value.node for value in inputs))


def bounds(values: Sequence[Value], calibration: Calibration | None = None) -> list[Interval]:
    """By interval arithmetic on the variables' ranges. The calibration serves for states that declare none."""
    proof = Calibration()
    for variable in variables_of(values):
        calibrated = calibration and not variable.signal.range and calibration.limits_of(variable)
        proof.limits[variable.node] = calibrated or variable.range
    with np.errstate(all="ignore"):
        for node in schedule(value.node for value in values):
            proof.range_of(node)
    return [proof.limits_of(value) for value in values]


def evaluator(arguments: Sequence[Value], result: Value) -> Callable[[Array], Array]:
    """The result in float64, of arguments side by side on the last axis. Other states are at their initial values."""
    evaluate = Evaluator(entry(arguments, {"result": result}))
    given = set(arguments)
    initial = {v.node: v.node.data.initial[None] for v in variables_of([result]) if v not in given and not v.is_input}

    def function(values: Array) -> Array:
        rows = np.asarray(values, np.float64).reshape(-1, values.shape[-1])
        return evaluate(rows, initial)[0].reshape(values.shape[:-1] + result.shape)

    return function
