"""The Kalman update of network weights, on a covariance kept as P = U D U' so that it stays positive definite.

Weights are in units of their prior deviation and measurements in units of their noise, so P starts
as the identity and R is one. The same code is the float64 reference and, on float32 arrays, the twin
of the C kernel: every sum is a running sum in the kernel's order.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from .graph import Array, Node, Operation
from .operations import make, parts


@dataclass(frozen=True)
class WeightFilter:
    """`blocks` are the sizes of the groups of weights whose correlations are kept; one block is the full filter."""

    blocks: tuple[int, ...]
    drift: float  # variance added to each weight at each update

    SEED_MULTIPLIER, SEED_INCREMENT, SEED_BITS = 1664525, 1013904223, 24  # few enough bits to keep in a float32

    @property
    def weights(self) -> int:
        return sum(self.blocks)

    @property
    def triangle(self) -> int:
        return sum(size * (size - 1) // 2 for size in self.blocks)

    @property
    def kept_share(self) -> float:
        """P <- kept_share P + drift a a' with a of random signs, so no variance can pass its prior."""
        return float(np.float32(1 - self.drift - 2.0**-21))

    def initial_factors(self) -> Array:
        """U above its diagonal, column by column and block by block; then D; then the seed of the signs."""
        return np.concatenate([np.zeros(self.triangle), np.ones(self.weights), [1.0]])

    def update(self, factors: Array, jacobian: Array, innovations: Array) -> Array:
        """Update the factors in place, and give the correction to the weights."""
        real = factors.dtype.type
        groups = [_Blocks(factors, self.triangle, *group) for group in _equal_blocks(self.blocks)]
        correction = np.zeros(self.weights, real)
        for row, innovation in zip(jacobian.reshape(-1, self.weights), innovations, strict=True):
            remaining = innovation - _total(row * correction)
            shares = np.zeros(len(self.blocks), real)
            for group in groups:
                shares[group.numbers] = group.project(row)
            others = _total(shares) - shares
            for group in groups:
                correction[group.members] += group.measure(1 + others[group.numbers], remaining)
        seed, signs = int(factors[-1]), np.empty(self.weights, real)
        for k in range(self.weights):
            seed = (seed * self.SEED_MULTIPLIER + self.SEED_INCREMENT) % 2**self.SEED_BITS
            signs[k] = 1 if seed >> (self.SEED_BITS - 1) else -1
        factors[-1] = seed
        for group in groups:
            group.drift(signs[group.members], real(self.kept_share), real(self.drift))
            group.write(factors)
        return correction


def _total(terms: Array) -> Array:
    return np.asarray(np.cumsum(terms, axis=-1)[..., -1])


@cache
def _equal_blocks(blocks: tuple[int, ...]) -> list[tuple[Array, Array, Array]]:
    """For each size of block: which blocks have it, their weights, and where their triangles are stored."""
    sizes = np.array(blocks)
    triangles = sizes * (sizes - 1) // 2
    first_weight, first_entry = np.cumsum(sizes) - sizes, np.cumsum(triangles) - triangles
    numbered = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
    return [
        (k, first_weight[k, None] + np.arange(sizes[k[0]]), first_entry[k, None] + np.arange(triangles[k[0]]))
        for k in numbered
    ]


class _Blocks:
    """Blocks of one size, unpacked. columns[block, j, i] is U[i, j], and zero on and below U's diagonal."""

    def __init__(self, factors: Array, triangle: int, numbers: Array, members: Array, entries: Array) -> None:
        self.numbers, self.members = numbers, members
        self._entries, self._diagonals = entries, triangle + members
        self._above = np.tri(members.shape[1], k=-1, dtype=bool)
        self.columns = np.zeros((len(numbers), *self._above.shape), factors.dtype)
        self.columns[:, self._above] = factors[entries]
        self.diagonal = factors[self._diagonals]

    def write(self, factors: Array) -> None:
        factors[self._entries] = self.columns[:, self._above]
        factors[self._diagonals] = self.diagonal

    def project(self, row: Array) -> Array:
        """Keep f = U' h, and give each block's share h P h' of the innovation's variance."""
        h = row[self.members]
        self.f = _total(self.columns * h[:, None, :]) + h
        return _total(self.f * (self.diagonal * self.f))

    def measure(self, noise: Array, innovation: Array) -> Array:
        """Bierman's update."""
        v = self.diagonal * self.f
        variances = np.cumsum(np.hstack([noise[:, None], self.f * v]), axis=1)
        inverses = 1 / variances
        self.diagonal = self.diagonal * (variances[:, :-1] * inverses[:, 1:])
        gains = np.cumsum((self.columns + np.eye(v.shape[1], dtype=v.dtype)) * v[:, :, None], axis=1)
        self.columns[:, 1:] -= (self.f * inverses[:, :-1])[:, 1:, None] * gains[:, :-1]
        return np.asarray(gains[:, -1] * (innovation * inverses[:, -1:]))

    def drift(self, a: Array, kept_share: np.floating, variance: np.floating) -> None:
        """Agee and Turner's rank-one update."""
        c = np.full(len(a), variance)
        for j in reversed(range(a.shape[1])):
            old, s = kept_share * self.diagonal[:, j], a[:, j]
            self.diagonal[:, j] = old + c * s * s
            ratio = c / self.diagonal[:, j]
            c = ratio * old
            a[:, :j] -= s[:, None] * self.columns[:, j, :j]
            self.columns[:, j, :j] += (ratio * s)[:, None] * a[:, :j]


def _value(node: Node, factors: Array, jacobian: Array, innovations: Array) -> Array:
    lanes = max(len(factors), len(jacobian), len(innovations))
    factors, jacobian, innovations = (np.resize(a, (lanes, a.shape[1])) for a in (factors, jacobian, innovations))
    corrections = [node.data.update(*lane) for lane in zip(factors, jacobian, innovations, strict=True)]
    return np.hstack([corrections, factors])


KALMAN = Operation("kalman", _value, opaque=True)


def kalman_update(settings: WeightFilter, factors: Node, jacobian: Node, innovations: Node) -> list[Node]:
    """The correction to the weights, and the next factors, which must be the update of the state `factors`."""
    sizes = [settings.weights, factors.size]
    return parts(make(KALMAN, [factors, jacobian, innovations], sum(sizes), settings), sizes)
