"""Reading and writing a row whose number is only known when the program runs.

An index is one integer, and saturates to the rows that there are.
"""

from __future__ import annotations

import numpy as np

from . import operations as op
from .graph import Array, Interval, Node, Operation


def _is_chosen(index: Array, size: int, width: int) -> Array:
    return np.asarray(np.arange(size) // width == np.clip(np.rint(index), 0, size // width - 1))


def _row_value(node: Node, x: Array, index: Array) -> Array:
    first = np.clip(np.rint(np.nan_to_num(index)), 0, x.shape[1] // node.size - 1).astype(np.int64) * node.size
    return np.asarray(x[np.arange(len(x))[:, None], first + np.arange(node.size)])


ROW = Operation(
    "row",
    _row_value,
    lambda node, x, index: x.merged_rows(node.size),
    lambda node, g: [with_row(op.constant(0, node.operands[0].size), node.operands[1], g), None],
)


def row(x: Node, index: Node, width: int) -> Node:
    return op.make(ROW, [x, index], width)


def _with_row_value(node: Node, x: Array, index: Array, new: Array) -> Array:
    width = new.shape[1]
    return np.asarray(np.where(_is_chosen(index, node.size, width), np.tile(new, node.size // width), x))


def _with_row_pullback(node: Node, g: Node) -> list[Node | None]:
    _, index, new = node.operands
    return [with_row(g, index, op.constant(0, new.size)), None, row(g, index, new.size)]


WITH_ROW = Operation(
    "with_row",
    _with_row_value,
    lambda node, x, index, new: x.hull(Interval(*(np.resize(side, node.size) for side in new))),
    _with_row_pullback,
)


def with_row(x: Node, index: Node, new: Node) -> Node:
    return op.make(WITH_ROW, [x, index, new])


INDEXED = (ROW, WITH_ROW)


def row_width(node: Node) -> int:
    return node.size if node.operation is ROW else node.operands[2].size


def index_range(node: Node) -> Interval:
    """Beyond it, the node's index saturates."""
    return Interval(np.zeros(1), np.full(1, node.operands[0].size // row_width(node) - 1))


def without_index(node: Node) -> Node:
    """An indexed read or write as a choice among all the rows; any other node as it is."""
    if node.operation not in INDEXED:
        return node
    x, index = node.operands[:2]
    width = row_width(node)
    inside = op.make(op.MINIMUM, [op.make(op.MAXIMUM, [index, op.constant(0)]), op.constant(x.size // width - 1)])
    chosen = op.make(op.EQUAL, [op.take(inside, np.zeros(x.size)), op.constant(np.arange(x.size) // width)])
    if node.operation is WITH_ROW:
        return op.where(chosen, op.take(node.operands[2], np.arange(x.size) % width), x)
    by_column = np.arange(x.size).reshape(-1, width).T
    return op.row_sum(op.take(op.where(chosen, x, op.constant(0, x.size)), by_column), x.size // width)
