"""The bounds that a lowered program keeps each state within, by interval arithmetic on what it writes there.

The ranges that lowering proved are not stored, so these are found again. They may be looser, or infinite.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..ir.graph import Array, Interval, schedule
from .statements import Assign, Buffer, Dense, Expr, Lowered, Ref, flattened

UNBOUNDED = np.array([[-np.inf], [np.inf]])
# Operations whose extremes lie at the corners of their operands' ranges, on reals that may be infinite.
_AT_CORNERS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "shift_left": lambda a, b: a * 2**b,
    "shift_right": lambda a, b: np.floor(a / 2**b),
    "multiply_half": lambda a, b: np.floor(a * b / 2**16),
    "multiply_high": lambda a, b: np.floor(a * b / 2**32),
    "multiply_nearest": lambda a, b: np.floor(a * b / 2**32 + 0.5),
}


def state_bounds(lowered: Lowered) -> dict[Buffer, Interval]:
    """Of each state that an entry assigns to."""
    written: dict[Buffer, Array] = {}  # shaped [2, size], and NaN until an element is written
    for statement in (s for name in lowered.calls for s in flattened(lowered.functions[name].body)):
        if isinstance(statement, Assign | Dense):
            target, reduces = statement.target, isinstance(statement, Assign) and statement.reduce
            ends = np.broadcast_to(UNBOUNDED if reduces else _ends(statement.value, written), (2, target.size))
            known, rows = written.setdefault(target.buffer, np.full((2, target.buffer.size), np.nan)), _rows(target)
            known[:, rows] = _hull(known[:, rows], ends[:, None])
    return {
        buffer: Interval(*np.where((ends >= _type_of(buffer).min) & (ends <= _type_of(buffer).max), ends, UNBOUNDED))
        for buffer, ends in written.items()
        if buffer.kind == "state"
    }


def _type_of(buffer: Buffer) -> Any:
    return np.finfo(np.float32) if buffer.dtype == "float32" else np.iinfo(buffer.dtype)


def _rows(ref: Ref) -> Array:
    """Its positions, for each row that a loop's counter may move it to."""
    stride = min((abs(stride) for _, stride in ref.strides if stride), default=ref.buffer.size)
    return np.asarray(np.arange(0, ref.buffer.size - ref.positions.max(), stride)[:, None] + ref.positions)


def _hull(a: Array, b: Array) -> Array:
    return np.array([np.fmin(a[0], b[0]), np.fmax(a[1], b[1])])


def _ends(root: Expr, written: Mapping[Buffer, Array]) -> Array:
    found: dict[Expr, Array] = {}
    for expr in schedule([root]):
        with np.errstate(all="ignore"):
            ends = _of_operation(expr, [found[operand] for operand in expr.operands], written)
        found[expr] = np.broadcast_to(np.where(np.isnan(ends), UNBOUNDED, ends), (2, expr.size))
    return found[root]


def _of_operation(expr: Expr, operands: list[Array], written: Mapping[Buffer, Array]) -> Array:
    match expr.op:
        case "literal":
            return np.array([expr.data, expr.data], np.float64)
        case "load" if expr.data.buffer.kind == "scratch" and expr.data.buffer in written:
            return np.asarray(written[expr.data.buffer][:, expr.data.positions])
        case "load" if expr.data.buffer.kind == "argument" and not expr.real:
            return np.array([[-_type_of(expr.data.buffer).max], [_type_of(expr.data.buffer).max]], np.float64)
        case "clamp" | "saturate" | "confine":
            return np.asarray(np.clip(operands[0], operands[1][0], operands[2][1]))
        case "and":
            return np.array([np.zeros(expr.size), operands[1][1]])
        case "greater" | "equal":
            return np.array([[0.0], [1.0]])
        case "select":
            return _hull(*operands[1:])
        case op if op in _AT_CORNERS:
            corners = [_AT_CORNERS[op](a, b) for a in operands[0] for b in operands[1]]
            return np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
    return UNBOUNDED
