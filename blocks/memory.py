"""Kinds of state that several blocks keep."""

from __future__ import annotations

import numpy as np

from ..codegen import Value, state, where
from ..codegen.entries import Signal, variable
from ..codegen.graph import Array, Interval


def kept_within(name: str, reach: Interval) -> Value:
    """A state that starts in the middle of its range."""
    return state(name, len(reach.low), initial=reach.middle, low=reach.low, high=reach.high)


def learner_state(name: str, reach: Interval, initial: Array | float) -> Value:
    """Memory that is saved and reset with the weights."""
    start = np.broadcast_to(initial, reach.low.shape).astype(np.float64)
    return Value(variable(Signal(name, start.shape, "learner", reach, initial=start)), start.shape)


def cycling(name: str, period: int) -> tuple[Value, Value]:
    """A counter that runs from 0 to period - 1 and starts again, and its next value."""
    counter = state(name, low=0, high=period - 1)
    return counter, where(counter == period - 1, 0, counter + 1)
