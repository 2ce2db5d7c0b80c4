"""Tensors that change in a loop but are known at compile time, such as its counter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..builder import value as tt
from ..builder.value import Turn, Value
from ..errors import InputError
from ..ir.graph import Array
from ..ir.operations import check_size, spans


@dataclass(frozen=True, eq=False)
class PerIteration:
    turn: Turn
    table: Array  # a row for each iteration

    @classmethod
    def of(cls, turn: Turn, rows: Sequence[Array]) -> Known:
        """A plain array, if all the rows are the same."""
        if all(np.array_equal(row, rows[0]) for row in rows):
            return np.asarray(rows[0])
        if any(row.shape != rows[0].shape for row in rows):
            raise InputError("its shape changes from one iteration to the next.")
        check_size(len(rows) * rows[0].size)
        return cls(turn, np.stack(rows))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype


Known = Array | PerIteration


def symbolic(tensor: Value | Known) -> Value:
    return tensor.turn.rows(tensor.table) if isinstance(tensor, PerIteration) else tt.lift(tensor)


def in_each_iteration(
    function: Callable[[list[Array | None]], list[Array]], inputs: Sequence[Known | None]
) -> Sequence[Known]:
    varying = [tensor for tensor in inputs if isinstance(tensor, PerIteration)]
    if any(tensor.turn is not varying[0].turn for tensor in varying):
        raise InputError("it is computed from the counters of two loops.")
    results = [
        function([np.asarray(x.table[iteration]) if isinstance(x, PerIteration) else x for x in inputs])
        for iteration in range(len(varying[0].table) if varying else 1)
    ]
    return [PerIteration.of(varying[0].turn, rows) for rows in zip(*results, strict=True)] if varying else results[0]


def picked(pieces: Sequence[Value], numbers: Known) -> Value:
    """The elements with these numbers, counted through all the pieces."""
    flat = tt.join(pieces)
    if not isinstance(numbers, PerIteration):
        return flat[numbers.astype(np.int64)]
    positions = numbers.table.astype(np.int64)
    strides = np.unique(np.diff(positions, axis=0))
    for piece, span in zip(pieces, spans([piece.node for piece in pieces]), strict=True):
        if len(strides) == 1 and strides[0] > 0 and span.start <= positions.min() and positions.max() < span.stop:
            return numbers.turn.rows(piece.reshape(-1), positions[0] - span.start, int(strides[0]))
    if numbers.turn.changes(flat):  # each iteration would gather the elements of all of them
        raise InputError("it moves other elements in each iteration.")
    return numbers.turn.rows(flat[positions])
