"""How real values are held: value = scale * code + offset, element by element."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ir.graph import Array, Interval
from ..lir.expressions import apply, literal, load, shifted
from ..lir.statements import Expr, Ref

NARROW_BITS, WIDE_BITS = 15, 30  # besides the sign
HEADROOM = 1.01  # so that rounding at a proved bound is not a saturation
SMALLEST_SCALE = 1e-30


def over_scale(values: Array | float, scale: Array) -> Array:
    """Zero where the scale is, as it is for a constant."""
    return np.asarray(values / np.where(scale == 0, np.inf, scale))


class Quantised(NamedTuple):
    code: Expr
    scale: Array
    offset: Array

    @classmethod
    def plain(cls, code: Expr) -> Quantised:
        return cls(code, np.ones(code.size), np.zeros(code.size))

    @property
    def ref(self) -> Ref | None:
        """Where it lies, if it is a plain read of memory."""
        return self.code.data if self.code.op == "load" else None

    @property
    def error(self) -> Array:
        """The proved bound in real units; infinite where there is none."""
        return np.asarray(np.where(self.scale == 0, 0, self.code.error) * np.abs(self.scale))

    @property
    def offset_steps(self) -> Array:
        return over_scale(self.offset, self.scale)

    @property
    def has_zero(self) -> Array:
        """Which elements have a code for zero."""
        steps = self.offset_steps
        return np.asarray((self.scale != 0) & (np.abs(steps - np.rint(steps)) < 1e-5) & (np.abs(steps) < 2**31))

    def at(self, positions: Array | slice) -> Quantised:
        assert self.ref
        code = load(self.ref.at(positions), self.code.bounds and self.code.bounds.at(positions))
        code = code.off_by(np.broadcast_to(self.code.error, self.code.size)[positions])
        return Quantised(code, self.scale[positions], self.offset[positions])

    def bits(self) -> Array:
        """How many bits each code needs, besides the sign."""
        return np.asarray(np.frexp(np.maximum(self.code.range.high, -self.code.range.low - 1))[1], np.int64)

    def narrowed(self, bits: int, keep_offset: bool = False) -> Quantised:
        """Drop low bits. Rounding down has a known mean, which goes into the offset for free."""
        drop = max(0, int(self.bits().max()) - bits)
        if drop == 0:
            return self
        rounds = keep_offset and self.code.range.high.max() + (1 << drop - 1) < 1 << bits + drop
        code = shifted(apply("add", self.code, int(rounds) << drop - 1), drop).off_by(self.code.error / 2**drop + 1)
        centring = 0.0 if keep_offset else (2**drop - 1) / 2
        return Quantised(code, self.scale * 2**drop, self.offset + centring * self.scale)

    def filled(self, bits: int, slack: int) -> Quantised:
        """Scale up codes that leave more than `slack` of the bits unused."""
        spare = np.maximum(bits - np.maximum(self.bits(), 1), 0)
        if spare.max() <= slack:
            return self
        gain = 1 << (spare if np.ptp(spare) > slack else spare.min())
        return Quantised(
            apply("multiply", self.code, gain).off_by(self.code.error * gain), self.scale / gain, self.offset
        )


class FormatRequest(NamedTuple):
    """What the user of a value would like of its codes."""

    bits: int
    centred: bool = False  # any offset is free to this user, so spend no bit on reaching zero
    slack: int = 0  # further bits that are better accepted than copied away

    @property
    def dtype(self) -> str:
        return "int16" if self.bits <= NARROW_BITS else "int32"


class Format(NamedTuple):
    """A settled way to hold a value, in memory that outlives one expression."""

    dtype: str
    scale: Array
    offset: Array
    limits: Interval | None  # of the codes
    declared: bool = False  # the limits are the user's own, and the value may rightly sit at them
    factory: Array | None = None  # codes that the limits lie one distance either side of

    @classmethod
    def real(cls, size: int, limits: Interval | None = None, declared: bool = False) -> Format:
        return cls("float32", np.ones(size), np.zeros(size), limits, declared)

    @classmethod
    def integer(cls, values: Interval, want: FormatRequest, is_integer: bool = False, declared: bool = False) -> Format:
        scale, offset = grid(values, want, is_integer)
        # Integers cannot fill their type, and a sum would lose bits if it left room as if they did.
        spare = int(values.magnitude.max()).bit_length() + 4 if is_integer else want.bits
        top = np.full(len(scale), 2 ** min(want.bits, spare) - 1)
        limits = Interval(*np.rint((np.array(values) - offset) / scale)) if declared else Interval(-top - 1, top)
        return cls(want.dtype, scale, offset, limits, declared)

    def load(self, ref: Ref) -> Quantised:
        limits = self.limits if self.factory is None or not self.limits else self.limits.merged_rows(1)
        return Quantised(load(ref, limits), self.scale, self.offset)

    def confine(self, code: Expr, slack: Array) -> Expr:
        """Held to the limits. Those about the factory values are worked out, and so need no tables of their own."""
        assert self.limits
        if self.factory is None:
            return apply("confine", code, *self.limits, slack)
        factory = literal(self.factory, code.size, code.real)
        radius = self.limits.radius[0]
        return apply("confine", code, apply("subtract", factory, radius), apply("add", factory, radius), slack.max())

    def at(self, positions: Array | slice) -> Format:
        limits = self.limits and self.limits.at(positions)
        return self._replace(scale=self.scale[positions], offset=self.offset[positions], limits=limits)

    def tiled(self, size: int) -> Format:
        limits = self.limits and self.limits.tiled(size)
        return self._replace(scale=np.resize(self.scale, size), offset=np.resize(self.offset, size), limits=limits)


def grid(values: Interval, want: FormatRequest, is_integer: bool = False) -> tuple[Array, Array]:
    """The finest scale, and its offset, whose codes cover the values."""
    top = 2**want.bits - 1
    if is_integer and values.magnitude.max() <= top:
        return np.ones(len(values.low)), np.zeros(len(values.low))
    far_from_zero = values.magnitude > 3 * values.radius
    offset = np.where((want.centred & (values.low != 0)) | far_from_zero, values.middle, 0)
    radius = np.maximum(values.high - offset, offset - values.low)
    return np.maximum(np.maximum(radius * HEADROOM, 1e-9 * values.magnitude) / top, SMALLEST_SCALE), offset
