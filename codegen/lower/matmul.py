"""Sums of products of two run-time values, such as a product of matrices, at one multiplication for each term.

In general each element has its own scale and offset, and each product needs several more multiplications to join its
sum. Here the operands are first brought to scales whose product is the same all along a sum. That work is done once
for each distinct row, and not at all for an operand that is held suitably.
"""

from __future__ import annotations

import numpy as np

from ..ir.graph import Array, Interval, Node
from ..lir.expressions import apply, load, shifted
from .base import Lowering
from .formats import SMALLEST_SCALE, WIDE_BITS, Quantised
from .weighted_sums import CAPACITY, HIGH_WORD, Scaled, accumulate

MAX_WASTE = 64.0  # of the sum's range, for the sake of common scales


def summed_products(lowering: Lowering, node: Node, a: Quantised, b: Quantised) -> Quantised | None:
    """The row sums of a * b. None if the elements differ so much in size, or offset, that it would cost accuracy."""
    width = a.code.size // node.size
    large, small = sorted((a, b), key=lambda side: -len(_distinct_rows(side, width)[0]))
    sizes = [_sizes(side).reshape(-1, width) for side in (large, small)]
    # How the larger operand's columns compare; the smaller one takes the inverse.
    columns = np.abs(large.scale[:width])
    if not (columns.all() and _suits(large, columns)):
        columns = (sizes[0] / sizes[0].max(axis=1, keepdims=True)).max(axis=0)
    magnitude = (sizes[0] / columns).max(axis=1) * (sizes[1] * columns).max(axis=1)
    moving = (Interval(*side.code.range).radius * np.abs(side.scale) for side in (large, small))
    varying = sum(size * other.reshape(-1, width) for size, other in zip(sizes[::-1], moving, strict=True))
    if np.any(magnitude > MAX_WASTE * np.sum(varying, axis=1)):
        return None

    x, y = _aligned(lowering, node, large, columns), _aligned(lowering, node, small, 1 / columns)
    terms = apply("multiply_high", x.code, y.code)
    most = terms.range.magnitude.reshape(-1, width).sum(axis=1)
    drop = int(np.ceil(np.log2(max(most.max() / CAPACITY, 1))))
    terms = shifted(terms, drop)
    ref = lowering.writer.scratch("int32", node.size)
    lowering.writer.store(lowering.layer(node), ref, terms, "add")
    most = terms.range.magnitude.reshape(-1, width).sum(axis=1)
    step = (x.scale * y.scale)[::width] * HIGH_WORD * 2.0**drop
    return Quantised(load(ref, Interval(-most, most)), step, step * width / 2)  # each term is rounded down


def _sizes(value: Quantised) -> Array:
    return np.asarray(np.abs(value.scale * np.array(value.code.range) + value.offset).max(axis=0) + SMALLEST_SCALE)


def _distinct_rows(value: Quantised, width: int) -> tuple[Array, Array]:
    """The first of each row that is read from the same memory, and which of those each row is."""
    positions = value.ref.positions if value.ref else np.arange(value.code.size)
    _, first, which = np.unique(positions.reshape(-1, width), axis=0, return_index=True, return_inverse=True)
    return first, which.ravel()


def _suits(value: Quantised, columns: Array) -> bool:
    """Whether each row's scales are in the proportion of `columns`, with no offset and few bits unused."""
    ratios = value.scale.reshape(-1, len(columns)) / columns
    filled = value.bits().reshape(ratios.shape).max(axis=1).min() >= WIDE_BITS - 1
    return bool(filled and not value.offset.any() and np.allclose(ratios, ratios[:, :1], rtol=1e-10, atol=0))


def _aligned(lowering: Lowering, node: Node, value: Quantised, columns: Array) -> Quantised:
    if _suits(value, columns):
        return value
    width = len(columns)
    first, which = _distinct_rows(value, width)
    reused = len(first) < len(which)
    value = value.at((first[:, None] * width + np.arange(width)).ravel()) if reused else value
    scale = np.outer((_sizes(value).reshape(-1, width) / columns).max(axis=1), columns).ravel() / 2**WIDE_BITS
    code, _ = accumulate([Scaled(value, np.ones(len(scale)), True)], 0 * scale, scale, False)
    aligned = Quantised(code, scale, 0 * scale)
    if not reused:
        return aligned
    return lowering.stored(node, aligned, "int32").at((which[:, None] * width + np.arange(width)).ravel())
