"""The number formats of a dense layer, which fix its arithmetic. Every kernel for them gives the same bits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ir.graph import Array

SUM_BITS = 32
MAX_PRODUCTS_AT_ONCE = 50_000  # beyond this they leave the cache, and a column at a time is faster


class Formats(NamedTuple):
    weights: str
    values: str

    @property
    def sums(self) -> str:
        return "float32" if self.values == "float32" else "int32"

    @property
    def shift(self) -> int:
        """The low bits that each product loses, so that it fits the sum."""
        if self.sums == "float32":
            return 0
        return max(0, np.iinfo(self.weights).bits + np.iinfo(self.values).bits - SUM_BITS)

    def multiply(self, x: Array, weights: Array, bias: Array) -> Array:
        """bias + x weights, summed in order. Each has lanes, or one for all, on its first axis."""
        if self.sums == "int32" and not self.shift:  # float64 holds these sums exactly, and multiplies fastest
            sums = x.astype(np.float64) @ weights[0] if len(weights) == 1 else (x[:, None] @ weights)[:, 0]
            return np.asarray(bias + sums.astype(np.int64))
        shift = self.shift
        if shift and len(x) * weights[0].size <= MAX_PRODUCTS_AT_ONCE:
            return np.asarray(bias + (x[:, :, None] * weights >> shift).sum(axis=1))
        total = np.array(np.broadcast_to(bias, (max(len(x), len(bias)), bias.shape[1])))
        term = np.empty_like(total)
        for k in range(x.shape[1]):
            np.multiply(x[:, k, None], weights[:, k], out=term)
            if shift:
                term >>= shift
            total += term
        return total

    def prepared(self, weights: Array) -> Array:
        """In the type that `multiply` is fastest with."""
        return weights.astype(np.float64) if self.sums == "int32" and not self.shift else weights


INT16, INT32, FLOAT32 = (Formats(dtype, dtype) for dtype in ("int16", "int32", "float32"))
