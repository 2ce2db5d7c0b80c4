"""Checks on the signals, names and settings that a block is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..codegen import Array, InputError, Interval, Value

Found = TypeVar("Found")


def range_of(value: Value, what: str, *, vector: bool = True) -> Interval:
    if not (isinstance(value, Value) and value.is_input) or (vector and value.ndim != 1):
        kind = "a vector made" if vector else "made"
        raise InputError(f"the {what} must be {kind} by input(), such as input('x', 3, low=0, high=1).")
    if not np.all(value.range.radius > 0):
        raise InputError(f"the range of '{value.signal.name}' has no width. Widen it.")
    return value.range


def looked_up(name: str, offered: Mapping[str, Found], kind: str) -> Found:
    if name not in offered:
        raise InputError(f"the model has no {kind} '{name}'. Choose among {', '.join(map(repr, offered))}.")
    return offered[name]


def broadcast_setting(
    given: ArrayLike,
    shape: int | tuple[int, ...],
    what: str,
    sign: Literal["finite", "positive", "zero or positive"] = "finite",
) -> Array:
    """One for all the elements, or one for each. Given a count in place of a shape, they may be in any shape."""
    try:
        values = np.asarray(given, np.float64)
        values = np.broadcast_to(values.ravel() if isinstance(shape, int) else values, shape)
    except (TypeError, ValueError):
        several = f"one for each of {shape}" if isinstance(shape, int) else f"values shaped {list(shape)}"
        raise InputError(f"{what} must be one value, or {several}.") from None
    allowed = {"finite": True, "positive": values > 0, "zero or positive": values >= 0}[sign]
    if not np.all(np.isfinite(values) & allowed):
        raise InputError(f"{what} must be {sign}{' and finite' * (sign != 'finite')}.")
    return values
