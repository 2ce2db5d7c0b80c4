"""The filter in integers, on P = S S' with S in Q30: the twin of the C kernels.

Each row of S is as long as its unknown's deviation. Rotations keep those lengths, and rows that grow
past one are scaled back, so no entry can leave int32 and no entry needs an exponent.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.graph import Array
from .settings import Measurement, Transition, halvings, random_signs, triangle, unpacked

ONE = 2**30
CORRECTION_BITS, NORMALISED_BITS, STEP_BITS = 27, 22, 12
INVERSE_ROOTS = np.rint(2**13 / np.sqrt((np.arange(32, 256) + 0.5) / 128)).astype(np.int64)
_ROOTS = INVERSE_ROOTS.tolist()


@dataclass(frozen=True)
class Scaling:
    """The fraction bits of what a kernel is given, for each measurement; a transition has one value for all."""

    jacobian: tuple[int, ...]
    innovations: tuple[int, ...]
    short_products: bool  # leave out the product of the low halves, on a core with no long multiply


def covariance(factors: Array, size: int) -> Array:
    columns = unpacked(factors[: triangle(size)] / ONE, size)
    return np.asarray(columns.T @ columns)


def drift_step(settings: Measurement) -> int:
    return round(ONE * float(np.sqrt(settings.round_variance)))


def noise_codes(settings: Transition, scaling: Scaling) -> Array:
    codes = np.rint(np.array(settings.noise) * 2.0 ** (scaling.jacobian[0] - 2))
    return np.asarray(np.maximum(codes, 1), np.int64)


def _nearest(a: Any, b: Any) -> Any:
    return (a * b + 2**31) >> 32


def _rescaled(value: int, right: int) -> int:
    moved = (value + (1 << min(right, 62) - 1)) >> min(right, 62) if right > 0 else value << min(-right, 30)
    return max(-ONE, min(moved, ONE))


class Kernels:
    """Methods update int64 copies of the factors in place."""

    def __init__(self, scaling: Scaling) -> None:
        self.scaling = scaling

    def _rough(self, a: Any, b: Any) -> Any:
        if not self.scaling.short_products:
            return a * b >> 32
        return (a >> 16) * (b >> 16) + ((a >> 16) * (b & 0xFFFF) >> 16) + ((a & 0xFFFF) * (b >> 16) >> 16)

    def _inverse_root(self, x: int) -> int:
        """Of a Q30 value from 1/4 to 2, in Q29."""
        y: int = _ROOTS[(x >> 23) - 32] << 16
        for _ in range(2):
            y += self._rough(y, (2**27 - self._rough(self._rough(x, y) * 8, y)) * 16)
        return y

    def _length(self, squares: int) -> tuple[int, int, int]:
        """The root of a sum of squares, and its inverse as mantissa * 2^(shift - 60)."""
        shift = (62 - squares.bit_length()) // 2
        mantissa = squares << 2 * shift >> 32
        inverse = self._inverse_root(mantissa)
        return (self._rough(mantissa * 2, inverse) * 4 >> shift - 1) + 1, inverse, shift

    def _rotate(self, pivot: int, other: int, x: Array, y: Array) -> int:
        """Rotate (x, y) by the angle that takes (pivot, other) to (length, 0), as three shears. Gives the length."""
        rough = self._rough
        size = abs(other)
        shift = 31 - (pivot | size).bit_length()
        a, b = pivot << shift, size << shift
        inverse = self._inverse_root(rough(a, a) + rough(b, b))
        sine = min(rough(b, inverse), 2**28 - 1) * 8
        half = self._inverse_root((2**28 + rough(a, inverse)) * 2) * 2
        tangent = min(rough(sine, rough(half, half) * 2), 2**29 - 1) * 4
        length: int = pivot + 2 * rough(tangent, size)
        if other < 0:
            sine, tangent = -sine, -tangent
        x += 2 * rough(tangent, y)
        y -= 2 * rough(sine, x)
        x += 2 * rough(tangent, y)
        return length

    def _limit_row(self, entries: Array, size: int, row: int, bits: int) -> None:
        """Take a row with so many fraction bits to Q30, no longer than one."""
        indices = [triangle(j) + row for j in range(row, size)]
        halves = entries[indices] >> 1
        squares = int(halves @ halves)
        if squares > 4 ** (bits - 1):
            _, inverse, shift = self._length(squares)
            entries[indices] = _nearest(halves << shift, inverse) * 4
        else:
            entries[indices] <<= 30 - bits
        entries[indices[0]] = max(entries[indices[0]], 1)

    def update(
        self, settings: Measurement, factors: Array, jacobian: Array, innovations: Array, present: Array
    ) -> tuple[Array, bool]:
        """The correction to the unknowns, and whether the gate refused a measurement."""
        correction = np.zeros(settings.size, np.int64)
        refused = False
        for m in np.flatnonzero(present).tolist():
            row = jacobian.reshape(settings.rows, -1)[m]
            refused |= not self._measure(settings, factors, m, row, int(innovations[m]), correction)
        if settings.longest_step:
            coarse = correction >> CORRECTION_BITS - STEP_BITS
            correction >>= halvings(int(coarse @ coarse), round(settings.longest_step**2 * 4**STEP_BITS))
        if settings.drift:
            self._drift(settings, factors)
        # Even with no drift, rounding could add up over billions of calls.
        limited_row = int(factors[settings.offsets["row"]])
        factors[settings.offsets["row"]] = (limited_row + 1) % max(settings.blocks)
        for size, _, entry in settings.starts:
            if limited_row < size:
                self._limit_row(factors[entry:], size, limited_row, 30)
        return correction, refused

    def _measure(
        self, settings: Measurement, factors: Array, m: int, row: Array, innovation: int, correction: Array
    ) -> bool:
        bits, innovation_bits = self.scaling.jacobian[m], self.scaling.innovations[m]
        up = 31 - (int(np.abs(row).sum()) + (1 << bits)).bit_length()
        row, bits = np.sign(row) * (np.abs(row) << max(up, 0) >> max(-up, 0)), bits + up
        noise = 1 << max(bits - 2, 0)
        explained = 0
        projected = []
        for size, first, entry in settings.starts:
            # Every other term is negated twice, so that the errors of rounding down cancel.
            signs = 1 - 2 * (np.arange(size) % 2)
            h = signs * row[first : first + size]
            explained += int(self._rough(correction[first : first + size], h) @ signs)
            projected.append(self._rough(unpacked(factors[entry : entry + triangle(size)], size), h) @ signs)
        squares = noise**2 + sum(int(f @ f) for f in projected)
        _, inverse, shift = self._length(squares)
        remaining = innovation - _rescaled(explained, bits - innovation_bits - 32 + CORRECTION_BITS)
        normalised = _rescaled(remaining * inverse, 62 - NORMALISED_BITS + innovation_bits - bits - shift)
        if settings.gate:
            counter = settings.offsets["refusals"] + m
            outlier = abs(normalised) > round(settings.gate * 2**NORMALISED_BITS)
            factors[counter] = factors[counter] + 1 if outlier else 0
            if factors[counter] > settings.patience:
                factors[counter] = 0
                triangles = slice(settings.offsets["pending"])
                factors[triangles] = ONE * settings.initial_factors()[triangles]
            if outlier:
                return False
        for (size, first, entry), f in zip(settings.starts, projected, strict=True):
            pivot = self._length(squares - int(f @ f))[0] if len(projected) > 1 else noise
            gain = np.zeros(size, np.int64)
            for j in range(settings.leading_zeros[m], size):
                column = factors[entry + triangle(j) : entry + triangle(j + 1)]
                pivot = self._rotate(pivot, int(f[j]), gain[: j + 1], column)
                column[j] = max(column[j], 1)
            right = 30 + NORMALISED_BITS - CORRECTION_BITS
            moved = correction[first : first + size] + (gain * normalised + (1 << right - 1) >> right)
            correction[first : first + size] = np.clip(moved, -ONE, ONE)
        return True

    def _drift(self, settings: Measurement, factors: Array) -> None:
        offsets = settings.offsets
        pending, phase = factors[offsets["pending"] :], int(factors[offsets["phase"]])
        factors[offsets["phase"]] = (phase + 1) % settings.phases
        if phase == 0:
            signs, factors[offsets["seed"]] = random_signs(int(factors[offsets["seed"]]), settings.size)
            pending[: settings.size] = signs * drift_step(settings)
        for size, first, entry in settings.starts:
            end, start = (size * boundary >> 8 for boundary in settings.boundaries[phase : phase + 2])
            for j in reversed(range(start, end)):
                column = factors[entry + triangle(j) :]
                column[j] = self._rotate(int(column[j]), int(pending[first + j]), column[:j], pending[first:][:j])

    def predict(self, settings: Transition, factors: Array, jacobian: Array) -> None:
        """Gram-Schmidt on the rows of [F S, noise]."""
        size = settings.size
        columns = unpacked(factors[: triangle(size)], size)
        product = _nearest(settings.matrix(jacobian)[:, None, :], columns).sum(axis=2)
        rows = np.hstack([product, np.diag(noise_codes(settings, self.scaling))])
        for j in reversed(range(size)):
            columns[j, j], inverse, shift = self._length(int(rows[j] @ rows[j]))
            direction = _nearest(rows[j] << shift, inverse) * 4
            columns[j, :j] = _nearest(rows[:j] * 4, direction).sum(axis=1)
            rows[:j] -= _nearest(columns[j, :j, None] * 4, direction)
        factors[: triangle(size)] = columns[np.tri(size, dtype=bool)]
        for row in range(size):
            self._limit_row(factors, size, row, self.scaling.jacobian[0] - 2)
