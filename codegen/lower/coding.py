"""`encode` and `decode`: from a caller's floats to codes, and back. A core with no FPU works on the floats' bits."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..ir.graph import Array, Interval, schedule
from ..lir.expressions import INT32_MAX, SCALARS, apply, literal, load, rounded
from ..lir.interpreter import invalid_code
from ..lir.loops import table_of
from ..lir.statements import Buffer, Expr, Function, Port
from ..targets import Target
from .floating import decoded
from .formats import Quantised, over_scale
from .function_builder import Writer
from .interface import FULL_SCALE, format_of

FRACTION_BITS, EXPONENT_BIAS = 23, 127  # of float32
MAX_EXPONENT = 60  # of the scales for which working on bits stays clear of subnormal numbers and of infinity
GUARD_BITS = 13  # below an int16 code, before it is rounded


def encoder(name: str, edge: Port, target: Target) -> Function:
    size = len(edge.scale)
    values, codes = Buffer("values", "float32", size, "argument"), Buffer("codes", edge.dtype, size, "result")
    value = load(values.whole, None)
    if edge.dtype == "float32":
        code = apply("admit", value, edge.low, edge.high)
    else:
        quick = _encoded_from_bits if _works_on_bits(edge, target) else _encoded_in_floats
        code = quick(value, edge) or _encoded_with_clamp(value, edge)
    writer = Writer(name)
    writer.store(name, codes.whole, _with_one_table(name, code))
    return writer.finish([values, codes])


def decoder(name: str, edge: Port, target: Target) -> Function:
    size = len(edge.scale)
    codes, values = Buffer("codes", edge.dtype, size, "argument"), Buffer("values", "float32", size, "result")
    coded = format_of(edge).load(codes.whole)
    if edge.dtype == "int16" and _works_on_bits(edge, target):
        value = _decoded_to_bits(coded)
    else:
        value = coded.code if coded.code.real else decoded(coded)
    writer = Writer(name)
    writer.store(name, values.whole, _with_one_table(name, value))
    return writer.finish([codes, values])


def _with_one_table(name: str, value: Expr) -> Expr:
    """Each element's constants lie side by side, so that the loop needs one pointer for them all."""
    parts, new = schedule([value]), dict[Expr, Expr]()
    for real in True, False:
        if columns := [part for part in parts if part.op == "literal" and part.real == real and len(part.data) > 1]:
            table = table_of(name, np.transpose([column.data for column in columns]).ravel()).whole
            new |= {c: load(table.at(slice(k, None, len(columns))), c.bounds) for k, c in enumerate(columns)}
    for part in (part for part in parts if part.operands):
        new[part] = replace(part, operands=tuple(new.get(operand, operand) for operand in part.operands))
    return new.get(value, value)


def _works_on_bits(edge: Port, target: Target) -> bool:
    return not target.has_fpu and bool(np.all(np.abs(np.frexp([edge.scale, edge.offset])[1]) <= MAX_EXPONENT))


def _codes(dtype: str) -> Interval:
    return Interval(np.array([np.iinfo(dtype).min]), np.array([np.iinfo(dtype).max]))


def _encoded_in_floats(value: Expr, edge: Port) -> Expr | None:
    """None if an end of the range would pass the last code."""
    constants = np.array([edge.low, edge.high, edge.offset, over_scale(1, edge.scale)], np.float32)
    ends = np.rint((constants[:2] - constants[2]) * constants[3])
    if not float(np.abs(ends).max()) <= np.iinfo(edge.dtype).max:
        return None
    invalid = literal(invalid_code(edge.dtype), value.size)
    operands = [literal(row, value.size, real=True) for row in constants]
    return apply("quantise", value, *operands, invalid, within=_codes(edge.dtype))


def _encoded_with_clamp(value: Expr, edge: Port) -> Expr:
    valid = apply("finite", value)
    inside = apply("saturate", apply("select", valid, value, edge.low), edge.low, edge.high)
    steps = apply("multiply", apply("subtract", inside, edge.offset), over_scale(1, edge.scale))
    code = rounded(steps, -FULL_SCALE[edge.dtype], FULL_SCALE[edge.dtype], "clamp")
    return apply("select", valid, code, literal(invalid_code(edge.dtype), value.size))


def _encoded_from_bits(value: Expr, edge: Port) -> Expr | None:
    """None if an end of the range might pass the last code."""
    ends = np.array([edge.low, edge.high], np.float32)
    top = np.iinfo(edge.dtype).max
    if np.abs(over_scale(ends - edge.offset, edge.scale)).max() * (1 + 2.0**-24) >= top + 0.49:
        return None
    ordinal, limits = apply("ordinal", value), SCALARS["ordinal"].value(ends)
    valid = apply("greater", ordinal, -INT32_MAX - 1)
    fixed, unit = _fixed_point(apply("saturate", apply("select", valid, ordinal, limits[0]), *limits), ends)

    # Counted from zero if the range holds it, so that zero gives its own code.
    origin = np.where(fixed.range.holds(0), 0, np.rint(fixed.range.middle))
    distance = Quantised.plain(apply("subtract", fixed, origin))
    filling = 1 << 31 - np.maximum(distance.bits(), 1)
    gain = over_scale(unit / filling, edge.scale) * 2**32 * (fixed.range.radius > 0)
    guard = min(31 - int(np.frexp(np.abs(gain).max() + 1)[1]), GUARD_BITS)
    steps = apply("multiply_nearest", apply("multiply", distance.code, filling), np.rint(gain * 2.0**guard))
    at_origin = over_scale(origin * unit - edge.offset, edge.scale)
    if guard > 0:
        nearest = apply("shift_right", apply("add", steps, np.rint((at_origin % 1 + 0.5) * 2**guard)), guard)
        code = apply("add", nearest, np.floor(at_origin), within=_codes(edge.dtype))
    else:
        code = apply("line", np.rint(at_origin), 1 << -guard, steps, within=_codes(edge.dtype))
    return apply("select", valid, code, literal(invalid_code(edge.dtype), value.size))


def _fixed_point(ordinal: Expr, ends: Array) -> tuple[Expr, Array]:
    """A float between the ends, rounded toward zero to the unit in which they have 31 bits; and that unit."""
    largest = np.abs(ends).max(axis=0).view(np.int32).astype(np.int64)
    exponent = largest >> FRACTION_BITS
    unit = 2.0 ** (exponent - EXPONENT_BIAS - 30)
    negative = apply("greater", 0, ordinal)
    size = apply("select", negative, apply("multiply", ordinal, -1), ordinal, within=Interval(0 * largest, largest))
    significand = apply("add", apply("and", size, 2**FRACTION_BITS - 1), 2**FRACTION_BITS)
    places = apply("minimum", apply("subtract", exponent, apply("shift_right", size, FRACTION_BITS)), 31)
    moved = apply("shift_right", apply("shift_left", significand, 30 - FRACTION_BITS), places)
    within = Interval(*np.trunc(ends / unit).astype(np.int64))
    return apply("select", negative, apply("multiply", moved, -1), moved, within=within), unit


def _decoded_to_bits(coded: Quantised) -> Expr:
    """An int16 code, in fixed point, is converted; its exponent then moves by that of the unit."""
    top = np.iinfo(np.int16).max
    zero = np.where(coded.has_zero & (np.abs(coded.offset_steps) <= top), -np.rint(coded.offset_steps), 0)
    offset = np.where(zero, 0, coded.offset)
    exponent = np.frexp(np.maximum(np.abs(coded.scale) * 2**16, np.abs(offset)) * (1 + 2.0**-30))[1] - 30
    gain = np.rint(coded.scale * 2.0 ** (17 - exponent))
    steps = apply("multiply_nearest", apply("multiply", apply("subtract", coded.code, zero), 2**15), gain)
    fixed = apply("add", steps, np.rint(offset / 2.0**exponent))
    bits = apply("to_bits", apply("to_float", fixed), within=_codes("int32"))
    scaled = apply("add", bits, exponent * 2**FRACTION_BITS, within=_codes("int32"))
    return apply("from_bits", apply("select", fixed, scaled, 0))
