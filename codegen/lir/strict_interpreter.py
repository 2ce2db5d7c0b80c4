"""The exact reference for states that no proof covers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ..ir.graph import Array
from .interpreter import Exact
from .statements import Expr, Product, Ref, Select


def _fits(values: Array, dtype: str) -> Array:
    if values.dtype == np.float32:  # cores differ in the bits of the NaN that they make
        return np.isfinite(values)
    return _within(values, np.iinfo(dtype).min, np.iinfo(dtype).max)


def _within(values: Array, low: int, high: int) -> Array:
    return np.asarray((values >= low) & (values <= high))


# What the C of each operation takes for granted.
_PRECONDITIONS: dict[str, Callable[..., Array]] = {
    "multiply_half": lambda a, b: _fits(b, "int16"),
    "shift_right": lambda a, amount: _within(amount, 0, 31),
    "shift_left": lambda a, amount: (a >= 0) & _within(amount, 0, 31),
    "leading_zeros": lambda a: a > 0,
    "clamp": lambda a, low, high: low <= high,
    "saturate": lambda a, low, high: low <= high,
}


def _require(holds: Array, what: str) -> None:
    if not np.all(holds):
        raise OverflowError(f"{what} leaves the range in which the C is defined")


class StrictExact(Exact):
    """Raises OverflowError wherever the C could rightly differ from the reference."""

    def _scalar(self, expr: Expr, values: Mapping[Expr, Array]) -> Array:
        operands = [values[operand] for operand in expr.operands]
        if expr.op == "lookup":
            _require(_within(operands[0], 0, expr.data.size - 1), "an index")
        if expr.op in _PRECONDITIONS:
            _require(_PRECONDITIONS[expr.op](*operands), f"an operand of '{expr.op}'")
        result = super()._scalar(expr, values)
        _require(_fits(result, "int32"), f"'{expr.op}'")
        return result

    def _multiply(self, product: Product) -> Array:
        total = super()._multiply(product)
        _require(_fits(total, "int32"), "a layer's sum")
        return total

    def _select(self, select: Select) -> None:
        if not select.counter:
            _require(_within(self._read(select.index), 0, len(select.cases) - 1), "a choice")
        super()._select(select)

    def _positions(self, ref: Ref) -> Array:
        positions = super()._positions(ref)
        _require(_within(positions, 0, ref.buffer.size - 1), "a row")
        return positions

    def _write(self, ref: Ref, values: Array) -> None:
        _require(_fits(values, ref.buffer.dtype), f"'{ref.buffer.name}'")
        super()._write(ref, values)
