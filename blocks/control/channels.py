"""What the laws share that drive many commands toward one set point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...codegen import Program, Value, entry, input
from ..arguments import range_of


def set_point_for(outputs: Value) -> Value:
    """An input that gives one aim for all the outputs."""
    low, high = range_of(outputs, "outputs")
    return input("set point", low=low.min(), high=high.max(), units=outputs.signal.units[:1])


def commanding(
    inputs: Sequence[Value], commands: Value, fractions: Value, updates: Mapping[Value, Value], sample_time: float
) -> Program:
    """A Program that gives the commands, from fractions of their range."""
    low, high = range_of(commands, "commands")
    step = entry(inputs, {commands.signal.name: low + fractions * (high - low)}, updates)
    return Program({"step": step}, sample_time)
