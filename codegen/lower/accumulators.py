"""Lowers a state plus its increment, keeping what the increment leaves over for the next step."""

from __future__ import annotations

import numpy as np

from ..ir.graph import Array, Interval, Node
from ..lir.expressions import INT32_MAX, apply, load, shifted
from ..lir.statements import Expr
from .base import Lowering
from .formats import WIDE_BITS, FormatRequest, Quantised
from .weighted_sums import Linear, Scaled, Summand, accumulate, finest_step

INCREMENT_BITS = 30


def fixed_sum(lowering: Lowering, node: Node, increment: Linear, scale: Array) -> Expr:
    """In steps of `scale`. The increment is counted in finer ones, and its low bits stay behind."""
    terms, constant = node.operands[1:], increment.constant
    summands = [_from_zero(summand) for summand in increment.summands]
    finer = np.zeros(node.size, np.int64)
    if terms:
        total = constant + sum(summand.constant for summand in summands)
        finest = 2 * finest_step(summands, total) if summands else np.abs(total) / 2**INCREMENT_BITS
        finer += np.clip(np.log2(scale / np.maximum(finest, scale / INT32_MAX)), 0, INCREMENT_BITS - 1).astype(np.int64)
    code, _ = accumulate(summands, constant, scale / 2.0**finer, flexible=False)
    code = apply("saturate", code, -(2**INCREMENT_BITS), 2**INCREMENT_BITS - 1)
    if finer.any():
        remainder = lowering.context.remainder(node, "int32")
        anything = Interval(np.array(-INT32_MAX - 1), np.array(INT32_MAX))
        code = apply("add", code, apply("and", load(remainder, anything), 2**finer - 1))
        lowering.writer.store(lowering.layer(node), remainder, code)
        code = shifted(load(remainder, code.range), finer)
    for term, factor in zip(terms, node.data, strict=True):
        code = apply("add", code, apply("multiply", lowering.hold(term, FormatRequest(WIDE_BITS)).code, factor))
    return code


def _from_zero(summand: Summand) -> Summand:
    """Counted from the code of zero, where there is one, so that nothing adds exactly nothing."""
    if not isinstance(summand, Scaled) or not summand.given.offset.any():
        return summand
    code, scale, offset = summand.given
    steps = np.where(summand.given.has_zero, np.rint(summand.given.offset_steps), 0)
    drop = int(np.any(code.range.magnitude + np.abs(steps) > INT32_MAX))
    moved = apply("subtract", shifted(code, drop), np.floor(-steps / 2**drop))
    rest = np.where(steps == 0, offset, 0)
    return Scaled(Quantised(moved, scale * 2**drop, rest), summand.coefficient, True, summand.op)


def float_sum(lowering: Lowering, node: Node, increment: Expr, *values: Expr) -> Expr:
    """Compensated summation (Kahan's, with Knuth's exact sum for the further terms)."""
    if not values:
        return increment
    writer, label = lowering.writer, lowering.layer(node)
    remainder = lowering.context.remainder(node, "float32")
    total, *terms = (apply("multiply", value, factor) for value, factor in zip(values, node.data, strict=True))
    small = apply("add", increment, load(remainder, None))
    for term in terms:
        before, total = total, apply("add", total, term)
        taken = apply("subtract", total, before)
        lost = apply("add", apply("subtract", before, apply("subtract", total, taken)), apply("subtract", term, taken))
        small = apply("add", small, lost)
    small = writer.spill(label, small)
    result = writer.spill(label, apply("add", total, small))
    writer.store(label, remainder, apply("subtract", small, apply("subtract", result, total)))
    return result
