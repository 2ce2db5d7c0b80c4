"""Kinds of state that several blocks keep."""

from __future__ import annotations

from numpy.typing import ArrayLike

from ..codegen import Interval, Signal, Value, declare, state, where


def kept_within(name: str, limits: Interval) -> Value:
    """A state that starts in the middle of its range."""
    return state(name, len(limits.low), initial=limits.middle, low=limits.low, high=limits.high)


def learner_state(
    name: str, shape: int | tuple[int, ...], low: ArrayLike, high: ArrayLike, initial: ArrayLike = 0.0
) -> Value:
    """Memory that is saved and reset with the weights."""
    return declare(Signal.checked(name, shape, "learner", low, high, initial=initial))


def wrapping_counter(name: str, period: int) -> tuple[Value, Value]:
    """A counter that runs from 0 to period - 1 and starts again, and its next value."""
    counter = state(name, low=0, high=period - 1)
    return counter, incremented(counter, period)


def incremented(counter: Value, period: int) -> Value:
    return where(counter < period - 1, counter + 1, 0)
