"""Checks on the signals, names and figures that a block is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..codegen import InputError, Value
from ..codegen import operations as op
from ..codegen.graph import Array, Interval

Found = TypeVar("Found")


def range_of(signal: Value, what: str) -> Interval:
    if not isinstance(signal, Value) or signal.node.operation is not op.VARIABLE or signal.ndim != 1:
        raise InputError(f"the {what} must be a vector made by input(), such as input('x', 3, low=0, high=1).")
    limits: Interval | None = signal.node.data.range
    if limits is None or not np.all(limits.radius > 0):
        raise InputError(f"the range of '{signal.node.data.name}' has no width. Widen it.")
    return limits


def looked_up(name: str, offered: Mapping[str, Found], kind: str) -> Found:
    if name not in offered:
        raise InputError(f"the model has no {kind} '{name}'. Choose among {', '.join(map(repr, offered))}.")
    return offered[name]


def figures(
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
        several = f"one for each of {shape}" if isinstance(shape, int) else f"figures shaped {list(shape)}"
        raise InputError(f"{what} must be one figure, or {several}.") from None
    allowed = {"finite": True, "positive": values > 0, "zero or positive": values >= 0}[sign]
    if not np.all(np.isfinite(values) & allowed):
        raise InputError(f"{what} must be {sign}{' and finite' * (sign != 'finite')}.")
    return values
