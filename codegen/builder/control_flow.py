"""Rows and branches that are chosen when the program runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..errors import InputError
from ..ir import indexing
from ..ir import operations as op
from ..ir.graph import Node
from .value import Operand, Value, broadcast_to, lift


def _index(index: Operand) -> Node:
    value = lift(index)
    if value.size != 1:
        raise InputError(f"an index is one number, not a tensor shaped {list(value.shape)}.")
    return value.node


def _rows(x: Operand) -> Value:
    value = lift(x)
    if not (value.ndim and value.size):
        raise InputError(f"a tensor shaped {list(value.shape)} has no rows to choose from.")
    return value


def row(x: Operand, index: Operand) -> Value:
    """x[index], where the index is an integer such as a counter, a comparison or an argmax."""
    rows = _rows(x)
    return Value(indexing.row(rows.node, _index(index), rows.size // len(rows)), rows.shape[1:])


def with_row(x: Operand, index: Operand, new: Operand) -> Value:
    """x with x[index] replaced. As the update of state x, it writes that row and no other."""
    rows = _rows(x)
    return Value(indexing.with_row(rows.node, _index(index), broadcast_to(new, rows.shape[1:]).node), rows.shape)


def switch(index: Operand, cases: Sequence[Callable[[], Sequence[Operand]]]) -> list[Value]:
    """The values that cases[index]() gives. The C computes that case alone."""
    results = [[lift(value) for value in case()] for case in cases]
    shapes = [[value.shape for value in result] for result in results]
    if not (results and results[0]) or any(other != shapes[0] for other in shapes):
        raise InputError(f"the cases of a switch must all give values of the same shapes, not {shapes}.")
    sizes = [math.prod(shape) for shape in shapes[0]]
    chosen = indexing.row(op.concat([value.node for result in results for value in result]), _index(index), sum(sizes))
    pieces = np.split(np.arange(chosen.size), np.cumsum(sizes)[:-1])
    return [Value(op.take(chosen, piece), shape) for piece, shape in zip(pieces, shapes[0], strict=True)]
