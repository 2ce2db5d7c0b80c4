"""Kinds of state that several blocks keep."""

from __future__ import annotations

from ..codegen import Value, state, where
from ..codegen.graph import Interval


def kept_within(name: str, reach: Interval) -> Value:
    """A state that starts in the middle of its range."""
    return state(name, len(reach.low), initial=reach.middle, low=reach.low, high=reach.high)


def cycling(name: str, period: int) -> tuple[Value, Value]:
    """A counter that runs from 0 to period - 1 and starts again, and its next value."""
    counter = state(name, low=0, high=period - 1)
    return counter, where(counter == period - 1, 0, counter + 1)
