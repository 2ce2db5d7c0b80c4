"""Checks on the signals and the figures that describe a plant with many channels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..codegen import InputError, Program, Value, entry, input
from ..codegen import operations as op
from ..codegen.graph import Array, Interval


def range_of(signal: Value, what: str) -> Interval:
    if not isinstance(signal, Value) or signal.node.operation is not op.VARIABLE or signal.ndim != 1:
        raise InputError(f"the {what} must be a vector made by input(), such as input('x', 3, low=0, high=1).")
    limits: Interval | None = signal.node.data.range
    if limits is None or not np.all(limits.radius > 0):
        raise InputError(f"the range of '{signal.node.data.name}' has no width. Widen it.")
    return limits


def set_point_for(outputs: Value) -> Value:
    """An input that gives one aim for all the outputs."""
    low, high = range_of(outputs, "outputs")
    return input("set point", low=low.min(), high=high.max(), units=outputs.node.data.units[:1])


def commanding(
    inputs: Sequence[Value], commands: Value, shares: Value, updates: Mapping[Value, Value], sample_time: float
) -> Program:
    """A Program that gives the commands, from their shares of their range."""
    low, high = range_of(commands, "commands")
    step = entry(inputs, {commands.node.data.name: low + shares * (high - low)}, updates)
    return Program({"step": step}, sample_time)


def figures(given: ArrayLike, shape: tuple[int, ...], what: str, positive: bool = False) -> Array:
    try:
        values = np.broadcast_to(np.asarray(given, np.float64), shape)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be one figure, or figures shaped {list(shape)}.") from None
    if not np.all(np.isfinite(values) & ((values > 0) | (not positive))):
        raise InputError(f"{what} must be finite{' and positive' * positive}.")
    return values
