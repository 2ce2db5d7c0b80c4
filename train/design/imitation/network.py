"""One layer of dead zones, beside a linear law.

A dead zone is zero between -1 and 1, and a ramp beyond, as the excess over a limit is. It does the work of two ReLUs,
and is a value less its own saturation, which an integer layer gets for nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, orth

from .... import codegen as tt
from ....blocks.control.mpc.linear import times
from ....codegen import Array, Value
from .features import Features, Told

NEGLIGIBLE = 1e-6  # of the largest variance: a direction in which the features do not move
SHRINKAGE = 1e-4  # of the same, added to each variance so that a quiet direction is not blown up


class Rows(NamedTuple):
    """As `Told`, in numbers. The last axis is the signal's."""

    low: Array
    high: Array
    features: Array


@dataclass(frozen=True, eq=False)
class Network:
    """base @ [features, 1] + outer @ dead_zone(inner @ [z, 1]), where z = (features - centre) @ whitening.

    If the first elements of z vanish at rest, `direct` times those is added, and the last term without them is taken
    away. At rest the base is then left alone whatever the weights, so a loop that settles has no steady error.

    The weights may have a first axis, with one network for each row of the features.
    """

    base: Array
    centre: Array
    whitening: Array
    inner: Array
    outer: Array
    direct: Array

    @classmethod
    def empty(cls, features: Features, samples: Array) -> Network:
        first, count = features.vanishing, features.design.problem.command.size
        centre = np.append(np.zeros(first), samples[:, first:].mean(axis=0))
        moving, context = np.hsplit(samples - centre, [first])
        basis = np.eye(context.shape[1]) if features.directions is None else orth(features.directions.T, 1e-7)
        blocks = _whitening(moving), basis @ _whitening(context @ basis)
        whitening = block_diag(*blocks)
        whitening[np.abs(whitening).max(axis=1) < 1e-7] = 0
        inner, direct = np.zeros((0, whitening.shape[1] + 1)), np.zeros((count, blocks[0].shape[1]))
        return cls(features.base(len(centre)), centre, whitening, inner, np.zeros((count, 0)), direct)

    @property
    def units(self) -> int:
        return int(self.inner.shape[-2])

    @property
    def weights(self) -> Array:
        return np.concatenate([self.inner.ravel(), self.outer.ravel(), self.direct.ravel()])

    def with_weights(self, weights: Array) -> Network:
        parts = np.split(weights, np.cumsum([self.inner.size, self.outer.size]), axis=-1)
        inner, outer, direct = (
            new.reshape(*weights.shape[:-1], *old.shape)
            for new, old in zip(parts, (self.inner, self.outer, self.direct), strict=True)
        )
        return replace(self, inner=inner, outer=outer, direct=direct)

    def widened(self, units: int, random: np.random.Generator) -> Network:
        """The new units have no effect yet."""
        added, width = units - self.units, self.whitening.shape[1]
        inner = np.pad(random.normal(size=(added, width)) / np.sqrt(width), ((0, 0), (0, 1)))
        return replace(self, inner=np.vstack([self.inner, inner]), outer=np.pad(self.outer, ((0, 0), (0, added))))

    def _arguments(self, features: Array) -> list[tuple[int, Array]]:
        """[z, 1], and the same at rest if that is taken away; each with its sign."""
        z = np.column_stack([(features - self.centre) @ self.whitening, np.ones(len(features))])
        first = self.direct.shape[-1]
        return [(1, z), (-1, z * (np.arange(z.shape[1]) >= first))] if first else [(1, z)]

    def unlimited(self, rows: Rows) -> Array:
        arguments = self._arguments(rows.features)
        hidden = sum(sign * _dead_zone(_product(self.inner, z)) for sign, z in arguments)
        moving = arguments[0][1][:, : self.direct.shape[-1]]
        plain = rows.features @ self.base[:, :-1].T + self.base[:, -1]
        return np.asarray(plain + _product(self.outer, np.asarray(hidden)) + _product(self.direct, moving))

    def command(self, rows: Rows) -> Array:
        return np.asarray(np.clip(self.unlimited(rows), rows.low, rows.high))

    def jacobian(self, features: Array) -> Array:
        """Of `unlimited` by the weights: [row, command, weight]."""
        arguments, count = self._arguments(features), len(self.outer)
        zones = [(sign, z, _dead_zone(z @ self.inner.T)) for sign, z in arguments]
        slopes = np.sum([sign * (zone != 0)[:, :, None] * z[:, None] for sign, z, zone in zones], axis=0)
        hidden = np.sum([sign * zone for sign, _, zone in zones], axis=0)
        own = np.eye(count)[:, :, None]
        moving = arguments[0][1][:, : self.direct.shape[1]]
        parts = self.outer[:, :, None] * slopes[:, None], own * hidden[:, None, None], own * moving[:, None, None]
        return np.concatenate([part.reshape(len(features), count, -1) for part in parts], axis=-1)

    def law(self, told: Told) -> Value:
        """`command`, for a Program. The ramps of all the dead zones join the linear law, leaving their saturations."""
        first = self.direct.shape[1]
        weights = self.inner[:, :-1] @ self.whitening.T
        bias = self.inner[:, -1] - weights @ self.centre

        def saturated(matrix: Array) -> Value:
            return tt.clip(times(matrix, told.features) + bias, -1.0, 1.0)

        with tt.named("hidden"):
            if first:
                at_rest = weights * ~self.whitening[:, :first].any(axis=1)
                hidden = saturated(weights) - saturated(at_rest)
                linear, constant = (
                    self.direct @ self.whitening[:, :first].T + self.outer @ (weights - at_rest),
                    0 * bias,
                )
            else:
                hidden, linear, constant = saturated(weights), self.outer @ weights, bias
        with tt.named("command"):
            total = times(np.hstack([self.base[:, :-1] + linear, -self.outer]), tt.join([told.features, hidden]))
            return tt.clip(total + (self.base[:, -1] + self.outer @ constant), told.low, told.high)


def _dead_zone(values: Array) -> Array:
    return np.asarray(values - np.clip(values, -1, 1))


def _product(matrix: Array, rows: Array) -> Array:
    return np.asarray(rows @ matrix.T if matrix.ndim == 2 else np.einsum("kij,kj->ki", matrix, rows))


def _whitening(samples: Array) -> Array:
    """Columns that give the samples' principal components, each of about unit size."""
    size = np.sqrt(np.mean(samples**2, axis=0))
    scale = np.divide(1, size, out=np.zeros_like(size), where=size > NEGLIGIBLE * size.max(initial=0))
    variances, directions = np.linalg.eigh((samples * scale).T @ (samples * scale) / len(samples))
    largest = variances.max(initial=0)
    kept = variances > NEGLIGIBLE * largest
    return np.asarray(scale[:, None] * directions[:, kept] / np.sqrt(variances[kept] + SHRINKAGE * largest))
