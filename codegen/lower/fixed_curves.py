"""Curves in integers: a table lookup and a line at 16 bits, or a cubic at 32."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..ir.curves import Curve
from ..ir.graph import Array, Interval
from ..lir.expressions import INT32_MAX, apply, confined, lookup, shifted
from ..lir.statements import Expr
from .context import Context
from .formats import HEADROOM, SMALLEST_SCALE, Quantised
from .lookup_tables import CUBIC, LINEAR, Table, mantissa_table, tabulate

Argument = Callable[[Array, Array], Expr]  # the argument's codes at a given scale and offset
POSITION_BITS = 30


def tabled(
    context: Context, curve: Curve, argument: Argument, domain: Interval, results: Interval, wide: bool
) -> Quantised:
    table = tabulate(curve, domain, results, CUBIC if wide or curve.period else LINEAR)
    size = len(domain.low)
    half = table.segments // 2
    offset = _offset(table)
    fraction_bits = POSITION_BITS - table.segments.bit_length() + 1
    if table.degree == 1:
        steepest = np.abs(table.coefficients()[:, 1]).max() / _linear_scale(table, offset)
        fraction_bits = max(8, int(steepest / (context.target.short_mask or 32767)).bit_length())
    if table.wraps:
        fraction_bits = max(2, fraction_bits - int(domain.magnitude.max() / table.span[1]).bit_length())
    centre = (table.first + half) * table.step
    position = argument(np.full(size, table.step / 2**fraction_bits), np.full(size, centre))

    moved = position.error * table.step / 2**fraction_bits
    low, high = -half << fraction_bits, (half << fraction_bits) - 1
    if table.wraps:
        position = apply("saturate", position, -(2**31) + 2**24, 2**31 - 2**24)
        row = apply("and", apply("add", shifted(position, fraction_bits), half), table.segments - 1)
    else:
        if not all(table.flat):
            position = apply("maximum", position, low) if table.flat[0] else position
            position = apply("minimum", position, high) if table.flat[1] else position
        position = apply("clamp" if all(table.flat) else "saturate", position, low, high)
        row = apply("add", shifted(position, fraction_bits), half)
    if table.degree == 1:
        result = _line(context, table, offset, row, position, fraction_bits)
        rounding = 2.0**15 + 2.0**fraction_bits  # of the start and of the slope
    else:
        result = _cubic(context, table, offset, row, apply("and", position, (1 << fraction_bits) - 1), fraction_bits)
        rounding = 4.0
    steepest = curve.derivative_bounds[0]
    error = (table.proved_error() + steepest * (moved + table.step / 2**fraction_bits)) / result.scale + rounding
    return result._replace(code=result.code.off_by(error))


def _offset(table: Table) -> float:
    starts = table.coefficients()[:, 0]
    return float(starts.mean()) if np.abs(starts).max() > 2 * np.ptp(starts) else 0.0


def _linear_scale(table: Table, offset: float) -> float:
    ends = table.coefficients().cumsum(axis=1) - offset
    return max(float(np.abs(ends).max()) / (INT32_MAX - 2**18), SMALLEST_SCALE)


def _line(context: Context, table: Table, offset: float, row: Expr, position: Expr, fraction_bits: int) -> Quantised:
    """One word holds a segment: its low bits are the slope, and the whole word is its line's value at position 0."""
    scale, (starts, rises) = _linear_scale(table, offset), table.coefficients().T
    slopes = np.rint(rises / scale / 2**fraction_bits).astype(np.int64)
    mask = context.target.short_mask if context.target.short_mask and slopes.min() >= 0 else 0xFFFF
    firsts = np.arange(-table.segments // 2, table.segments // 2) << fraction_bits
    at_zero = (starts + rises / 2 - offset) / scale - slopes * (firsts + 2 ** (fraction_bits - 1))
    words = np.rint((at_zero - (slopes & mask)) / (mask + 1)).astype(np.int64) * (mask + 1) + (slopes & mask)
    ends = words + slopes * np.array([firsts, firsts + 2**fraction_bits - 1])
    (word,) = lookup(context.constant(table.curve.name, "int32", words), row)
    slope = apply("low_half", word) if mask == 0xFFFF else apply("and", word, mask)
    code = apply("line", word, slope, position, within=Interval(ends.min(), ends.max()))
    return Quantised(code, np.full(code.size, scale), np.full(code.size, offset))


def _cubic(context: Context, table: Table, offset: float, row: Expr, fraction: Expr, fraction_bits: int) -> Quantised:
    coefficients = table.coefficients(origin=0.5) - [offset, 0, 0, 0]
    largest = np.abs(coefficients).max(axis=0)
    magnitude = max(float(largest[k:] @ 0.5 ** np.arange(4 - k)) for k in range(4))
    scale = max(magnitude / (2**30 - 16), SMALLEST_SCALE)
    stored = context.constant(table.curve.name, "int32", np.rint(coefficients / scale))
    centred = apply("multiply", apply("subtract", fraction, 1 << fraction_bits - 1), 1 << 32 - fraction_bits)
    *lower, code = lookup(stored, row, 4)
    for coefficient in reversed(lower):
        code = apply("add", apply("multiply_high", code, centred), coefficient)
    return Quantised(code, np.full(code.size, scale), np.full(code.size, offset))


def by_exponent(context: Context, curve: Curve, argument: Argument, domain: Interval) -> Quantised:
    """A power or the logarithm of a positive argument: f(m 2^e) from a table on m and a table on e."""
    top = 2**POSITION_BITS
    scale = np.maximum(domain.high * HEADROOM / top, SMALLEST_SCALE)
    least = np.maximum(np.floor(domain.low / scale / HEADROOM), 1).astype(np.int64)
    code = argument(scale, 0 * scale)
    code = confined(code, least, top, np.maximum(least // 64, 16) if curve.has_pole else top >> 10)

    octave = apply("subtract", apply("leading_zeros", code), 1)
    mantissa = apply("shift_left", code, octave, within=Interval(np.array(top), np.array(INT32_MAX)))
    table = mantissa_table(curve, CUBIC)
    fraction_bits = POSITION_BITS - table.segments.bit_length() + 1
    row = apply("subtract", shifted(mantissa, fraction_bits), table.segments)
    result = _cubic(context, table, 0.0, row, apply("and", mantissa, (1 << fraction_bits) - 1), fraction_bits)
    if not curve.exponent:
        coarse = result.narrowed(24)
        code = apply("subtract", coarse.code, apply("multiply", octave, np.rint(np.log(2) / coarse.scale)))
        return Quantised(code, coarse.scale, coarse.offset + np.log(scale * top))
    reachable = np.minimum(np.arange(POSITION_BITS + 1), POSITION_BITS + 1 - int(least.min()).bit_length())
    factors = curve.function(0.5**reachable)
    stored = context.constant(f"{curve.name} exponents", "int32", np.rint(factors / factors.max() * INT32_MAX))
    code = apply("multiply_high", apply("multiply", result.code, 2), lookup(stored, octave)[0])
    return Quantised(code, result.scale * curve.function(scale * top) * factors.max() * 2**31 / INT32_MAX, 0 * scale)
