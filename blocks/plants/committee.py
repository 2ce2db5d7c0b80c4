"""The members of a fitted committee, each cut out of its ONNX graph as a model of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np
import onnx

from ... import codegen as tt
from ...codegen import Program


def member_programs(model: onnx.ModelProto, ranges: Mapping[str, Mapping[str, Any]]) -> tuple[Program, ...]:
    """None for a model that is no committee. The tensors are found by the names that every release has given them."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    observers = takewhile(shapes.__contains__, (f"members.{k}.observer.weight" for k in count()))
    sizes = [shapes[name][0] for name in observers]
    return tuple(_member(model, ranges, sizes, index) for index in range(len(sizes))) if len(sizes) > 1 else ()


def _member(model: onnx.ModelProto, ranges: Mapping[str, Mapping[str, Any]], sizes: list[int], index: int) -> Program:
    alone = onnx.ModelProto()
    alone.CopyFrom(model)
    (answer,) = (node for node in alone.graph.node if f"members.{index}.clip_output.high" in node.input)
    (scaling,) = (node for node in alone.graph.node if node.op_type == "Mul" and "outputs.unit" in node.input)
    scaling.input[0] = answer.output[0]
    program = tt.read_onnx(alone, ranges=ranges)
    # The committee's state is what the members share, and then each one's own.
    (state,) = (state for state in tt.states_of(program) if state.signal.name == "state")
    owners = np.repeat(np.arange(-1, len(sizes)), [state.size - sum(sizes), *sizes])
    return _with_part_of(program, state, np.flatnonzero((owners == -1) | (owners == index)))


def _with_part_of(program: Program, state: tt.Value, kept: tt.Array) -> Program:
    """The same `step`, with the other elements of the state held at their initial values."""
    signal, initial = state.signal, np.asarray(state.signal.initial).ravel()
    assert signal.range
    part = tt.declare(replace(signal, shape=(len(kept),), range=signal.range.at(kept), initial=initial[kept]))
    order = np.arange(state.size) + len(kept)
    order[kept] = np.arange(len(kept))
    whole = tt.concatenate([part, tt.lift(initial)])[order].reshape(state.shape)
    outputs, updates = tt.outputs_of(program.step), tt.updates_of(program.step)
    updates[part] = updates.pop(state).reshape(-1)[kept]
    values = tt.substitute([*outputs.values(), *updates.values()], {state: whole})
    step = tt.entry(
        tt.inputs_of(program.step),
        dict(zip(outputs, values, strict=False)),
        dict(zip(updates, values[len(outputs) :], strict=True)),
    )
    return replace(program, entries={"step": step})
