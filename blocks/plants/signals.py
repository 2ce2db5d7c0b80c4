"""Signals taken apart into their named elements, and joined again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ... import codegen as tt
from ...codegen import Array, Interval, Program, Signal, Value


def trained_range(signal: Signal) -> Interval:
    """Where a model is to be trusted: what its log covered, or else its whole range."""
    limits = signal.trained or signal.range
    assert limits
    return limits


def joined(name: str, signals: Sequence[Signal]) -> Signal:
    """Signals with ranges, side by side as one vector."""
    limits = np.hstack([np.zeros((2, 0)), *(np.array(signal.range) for signal in signals)])
    trained = np.hstack([limits[:, :0], *map(trained_range, signals)])
    units = tuple(unit for signal in signals for unit in signal.units or [""] * signal.size)
    labels = tuple(label for signal in signals for label in signal.element_names())
    return Signal(name, (len(labels),), "input", Interval(*limits), units, labels, trained=Interval(*trained))


def part(signal: Signal, elements: Sequence[int] | Array, name: str | None = None) -> Signal:
    """Some of a signal's elements, by default under the name of the first."""
    index, names = np.array(elements), signal.element_names()
    labels = tuple(names[k] for k in index)
    return replace(
        signal,
        name=name or labels[0],
        shape=(len(index),),
        range=signal.range and signal.range.at(index),
        trained=signal.trained and signal.trained.at(index),
        units=signal.units and tuple(signal.units[k] for k in index),
        labels=labels,
    )


def as_input(signal: Signal) -> Value:
    return tt.declare(replace(signal, role="input", trained=None))


def spread(vector: Value, variables: Sequence[Value]) -> dict[Value, Value]:
    """Each variable's part of a vector in which they lie side by side."""
    return dict(zip(variables, tt.split(vector, variables), strict=True))


def addressable(program: Program, names: Collection[str]) -> Program:
    """The same program, in which each of these names that was an element's is a signal's."""
    whole = [*(value.signal for value in (*tt.inputs_of(program.step), *tt.states_of(program))), *program.step.outputs]
    return separated(program, set(names) - {signal.name for signal in whole})


def separated(program: Program, elements: Collection[str]) -> Program:
    """Each input or output of `step` that has one of these elements becomes a signal for each of its elements.

    Of the other entries, only those that learn are then kept; they take what they took before.
    """

    def pieces(signal: Signal) -> list[Signal]:
        names = signal.element_names()
        whole = names == [signal.name] or set(names).isdisjoint(elements)
        return [signal] if whole else [part(signal, [k]) for k in range(signal.size)]

    inputs = {
        value: [tt.declare(piece) for piece in parts]
        for value in tt.inputs_of(program.step)
        if (parts := pieces(value.signal)) != [value.signal]
    }
    outputs = {
        piece: value if piece is signal else value.reshape(-1)[k]
        for signal, value in tt.outputs_of(program.step).items()
        for k, piece in enumerate(pieces(signal))
    }
    if not inputs and list(outputs) == list(program.step.outputs):
        return program
    arguments = [piece for value in tt.inputs_of(program.step) for piece in inputs.get(value, [value])]
    step = tt.entry(arguments, outputs, tt.updates_of(program.step))
    step = tt.rewire(step, arguments, {value: tt.join(parts) for value, parts in inputs.items()})
    return replace(program, entries={"step": step} | {name: e for name, e in program.entries.items() if e.learns})
