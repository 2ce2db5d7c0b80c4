"""The edge of the C interface: the codes that stand for physical values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.entries import Signal
from ..ir.graph import Array, Interval
from ..lir.expressions import apply
from ..lir.statements import Port
from .formats import Format, Quantised, over_scale

FULL_SCALE = {"int16": 32767, "int32": 2**31 - 512}  # float32 can reach both exactly
COARSE_CODES = {"int16": 10_000, "int32": 2**22}  # an output that reaches no further has bits to spare


def port(signals: Sequence[Signal], held: Format, values: Interval) -> Port:
    names = tuple(name for signal in signals for name in signal.element_names())
    units = tuple(unit for signal in signals for unit in signal.units or [""] * signal.size)
    return Port(held.dtype, names, units, held.scale, held.offset, *values)


def input_format(values: Interval, dtype: str) -> Format:
    """The range takes up every code, so that no input needs clamping and the overflow proof covers them all."""
    if dtype == "float32":
        return Format.real(len(values.low))
    if dtype == "int32":  # rounding an end to float32 could take it past the last code
        values = values.hull(Interval(*np.where(values.holds(0), values, np.array(values, np.float32))))
    offset = values.middle.astype(np.float32).astype(np.float64)
    scale = np.maximum(values.high - offset, offset - values.low) / FULL_SCALE[dtype]
    scale = np.where(scale < 1e-37, 0, scale)
    for k in np.flatnonzero(values.holds(0) & (scale > 0) & (offset != 0)):
        scale[k], offset[k] = _through_zero(values.low[k], values.high[k], dtype)
    return Format(dtype, scale, offset, None)


def _through_zero(low: float, high: float, dtype: str) -> tuple[float, float]:
    """A scale and an offset that give zero a code, and with which the encoder's float32 arithmetic finds that code."""
    top, spacing = FULL_SCALE[dtype], 1 if dtype == "int16" else 128
    ideal = top * (low + high) / (low - high)
    for code in spacing * (np.trunc(ideal / spacing) - np.sign(ideal) * np.arange(64)):
        scale = max(high / max(top - code, 1), -low / max(top + code, 1))
        if np.rint(np.float32(code * scale) * np.float32(1 / scale)) == code:
            break
    return scale, -code * scale


def with_exact_zero(output: Quantised, values: Interval, dtype: str) -> Quantised:
    """The code that is nearest zero stands for zero, so that a command of nothing is nothing."""

    def moved(coded: Quantised) -> Array:
        return np.where(values.holds(0), np.rint(coded.offset_steps) - coded.offset_steps, 0)

    inexact = np.abs(moved(output)) > 1e-6
    codes = np.abs(over_scale(np.array(values) - output.offset, output.scale)).max(axis=0)
    coarse = inexact & (codes < COARSE_CODES[dtype])
    if coarse.any():  # half of such a step would be a large error
        gain = np.where(coarse, 2 ** (np.iinfo(dtype).bits - 1 - np.frexp(codes + 1)[1].astype(np.int64)), 1)
        room = np.iinfo(dtype).max // gain
        code = apply("multiply", apply("saturate", output.code, -room, room), gain)
        output = Quantised(code.off_by(output.code.error * gain), output.scale / gain, output.offset)
    shift = moved(output)
    offset = output.offset + shift * output.scale
    return Quantised(output.code.off_by(output.code.error + np.abs(shift)), output.scale, offset)


def format_of(edge: Port) -> Format:
    """For reading any valid codes that a caller may pass."""
    top = None if edge.dtype == "float32" else np.full(len(edge.scale), np.iinfo(edge.dtype).max, np.int64)
    return Format(edge.dtype, edge.scale, edge.offset, None if top is None else Interval(-top, top))


def encoding_error(edge: Port) -> Array:
    """In codes: the rounding to one, the float32 arithmetic before it, and the range's ends being float32 too."""
    ends = over_scale(2.0**-24 * Interval(edge.low, edge.high).magnitude, edge.scale)
    return np.asarray(0.5 + FULL_SCALE.get(edge.dtype, np.inf) * 2.0**-21 + ends)


def decoded_error(output: Quantised) -> Array:
    """The output's proved bound, with the arithmetic of decoding it."""
    if output.code.real:
        return np.full(output.code.size, np.inf)
    codes = np.maximum(output.code.range.magnitude, 2**10)  # with no FPU, an int16 code is split into 2^13 parts
    return np.asarray(output.error + 2.0**-22 * (output.scale * codes + np.abs(output.offset)))
