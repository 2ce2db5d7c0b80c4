"""The filter on P = U D U'.

This is the float64 reference and, on float32 arrays, the twin of the C kernels: every sum is a running
sum in the kernel's order. The factors are updated in place.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from ..ir.graph import Array
from .settings import Measurement, Transition, halvings, random_signs, triangle, unpacked

SMALLEST_VARIANCE = 2.0**-80
HERON_STEPS = 6


def covariance(factors: Array, size: int) -> Array:
    columns = unpacked(factors[: triangle(size)].astype(np.float64), size)
    diagonal = columns.diagonal().copy()
    np.fill_diagonal(columns, 1)
    return np.asarray(columns.T * diagonal @ columns)


def update(
    settings: Measurement, factors: Array, jacobian: Array, innovations: Array, present: Array
) -> tuple[Array, bool]:
    """The correction to the unknowns, and whether the gate refused a measurement."""
    real, refused = factors.dtype.type, False
    groups = [_Blocks(factors, *group) for group in _equal_blocks(settings)]
    correction = np.zeros(settings.size, real)
    for m in np.flatnonzero(present):
        row = jacobian.reshape(settings.rows, -1)[m]
        remaining = innovations[m] - _total(row * correction)
        variances = _project(groups, row)
        if settings.gate:
            counter = settings.offsets["refusals"] + m
            outlier = remaining * remaining > real(settings.gate**2) * (1 + _total(variances))
            factors[counter] = factors[counter] + 1 if outlier else 0
            refused |= bool(outlier)
            if factors[counter] > settings.patience:
                factors[counter] = 0
                for group in groups:
                    group.columns[:], group.diagonal[:] = 0, 1
            if outlier:
                continue
        others = _total(variances) - variances
        for group in groups:
            correction[group.members] += group.measure(1 + others[group.numbers], remaining, settings.leading_zeros[m])
    if settings.longest_step:
        correction *= real(0.5 ** halvings(float(_total(correction * correction)), settings.longest_step**2))
    if settings.drift:
        _drift(settings, factors, groups)
    for group in groups:
        group.write(factors)
    return correction, refused


def _project(groups: list[_Blocks], row: Array) -> Array:
    variances = np.zeros(sum(len(group.numbers) for group in groups), row.dtype)
    for group in groups:
        variances[group.numbers] = group.project(row)
    return variances


def _drift(settings: Measurement, factors: Array, groups: list[_Blocks]) -> None:
    offsets = settings.offsets
    pending, weights = factors[offsets["pending"] : offsets["weights"]], factors[offsets["weights"] : offsets["seed"]]
    phase = int(factors[offsets["phase"]])
    factors[offsets["phase"]] = (phase + 1) % settings.phases
    if phase == 0:
        pending[:], factors[offsets["seed"]] = random_signs(int(factors[offsets["seed"]]), settings.size)
        weights[:] = settings.round_variance
        for group in groups:
            group.diagonal *= factors.dtype.type(settings.kept_fraction)
    for group in groups:
        end, start = (group.members.shape[1] * boundary >> 8 for boundary in settings.boundaries[phase : phase + 2])
        a = pending[group.members]
        weights[group.numbers] = group.absorb(a, weights[group.numbers], range(start, end))
        pending[group.members] = a


def _total(terms: Array) -> Array:
    return np.asarray(np.cumsum(terms, axis=-1)[..., -1])


@cache
def _equal_blocks(settings: Measurement) -> list[tuple[Array, Array, Array]]:
    """For each size of block: which blocks have it, their unknowns, and where their triangles are stored."""
    sizes, firsts, entries = np.array(settings.starts).T
    numbered = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
    return [
        (k, firsts[k, None] + np.arange(sizes[k[0]]), entries[k, None] + np.arange(triangle(sizes[k[0]])))
        for k in numbered
    ]


class _Blocks:
    """Blocks of one size, unpacked. columns[block, j, i] is U[i, j], and zero on and below U's diagonal."""

    def __init__(self, factors: Array, numbers: Array, members: Array, entries: Array) -> None:
        self.numbers, self.members, self._entries = numbers, members, entries
        self._each = np.arange(members.shape[1])
        self.columns = unpacked(factors[entries], members.shape[1])
        self.diagonal = self.columns[:, self._each, self._each]
        self.columns[:, self._each, self._each] = 0

    def write(self, factors: Array) -> None:
        self.columns[:, self._each, self._each] = self.diagonal
        factors[self._entries] = self.columns[:, np.tri(len(self._each), dtype=bool)]

    def project(self, row: Array) -> Array:
        """Keep f = U' h, and give each block's term h P h' of the innovation's variance."""
        h = row[self.members]
        self.f = _total(self.columns * h[:, None, :]) + h
        return _total(self.f * (self.diagonal * self.f))

    def measure(self, noise: Array, innovation: Array, skipped: int) -> Array:
        """Bierman's update."""
        v = self.diagonal * self.f
        variances = np.cumsum(np.hstack([noise[:, None], self.f * v]), axis=1)
        inverses = 1 / variances
        self.diagonal[:, skipped:] *= (variances[:, :-1] * inverses[:, 1:])[:, skipped:]
        gains = np.cumsum((self.columns + np.eye(v.shape[1], dtype=v.dtype)) * v[:, :, None], axis=1)
        self.columns[:, 1:] -= (self.f * inverses[:, :-1])[:, 1:, None] * gains[:, :-1]
        return np.asarray(gains[:, -1] * (innovation * inverses[:, -1:]))

    def absorb(self, a: Array, c: Array, columns: range) -> Array:
        """Some columns of Agee and Turner's P + c a a'. What is left to add is in a, and the c that this gives."""
        for j in reversed(columns):
            old, s = self.diagonal[:, j].copy(), a[:, j]
            self.diagonal[:, j] = old + c * s * s
            ratio = c / self.diagonal[:, j]
            c = ratio * old
            a[:, :j] -= s[:, None] * self.columns[:, j, :j]
            self.columns[:, j, :j] += (ratio * s)[:, None] * a[:, :j]
        return c


def noise_variances(settings: Transition) -> Array:
    """From the last unknown back, as the columns of the prediction's workspace are."""
    return np.maximum(np.square(settings.noise[::-1]), SMALLEST_VARIANCE)


def predict(settings: Transition, factors: Array, jacobian: Array) -> None:
    """Thornton's weighted Gram-Schmidt on the rows of [F U, I]."""
    size, real = settings.size, factors.dtype.type
    columns = unpacked(factors[: triangle(size)], size)
    weights = np.concatenate([columns.diagonal(), noise_variances(settings)]).astype(real)
    np.fill_diagonal(columns, 1)
    rows = np.hstack([_total(settings.matrix(jacobian)[:, None, :] * columns), np.eye(size, dtype=real)[::-1]])
    variances = _total(rows * (rows * weights))
    for i in np.flatnonzero(variances > 1):
        root = real(0.5) * (1 + variances[i])
        for _ in range(HERON_STEPS):  # always above the true root, so the variance ends at one or less
            root = real(0.5) * (root + variances[i] / root)
        rows[i] *= 1 / root
    for j in reversed(range(size)):
        weighted = rows[j] * weights
        columns[j, j] = _total(rows[j] * weighted) + real(SMALLEST_VARIANCE)
        columns[j, :j] = _total(rows[:j] * weighted) * (1 / columns[j, j]) + real(0)
        rows[:j] -= columns[j, :j, None] * rows[j]
    factors[: triangle(size)] = columns[np.tri(size, dtype=bool)]
