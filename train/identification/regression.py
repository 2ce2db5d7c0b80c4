"""Least squares on rows of a data set."""

from collections.abc import Sequence

import numpy as np

from .dataset import Array, Indices

RIDGE = 1e-7
_MAX_ROWS = 20_000


def usable_rows(pieces: Sequence[slice], before: int, after: int) -> Indices:
    """An even sample of the rows that have so many others before and after them in their piece."""
    rows = np.concatenate([np.arange(piece.start + before, piece.stop - after) for piece in pieces])
    return rows.take(np.linspace(0, len(rows) - 1, min(len(rows), _MAX_ROWS)).astype(np.int64))


def regress(features: Array, targets: Array) -> Array:
    """With a slight ridge, so that a smooth input's nearly equal delays get no huge weights."""
    ridge = RIDGE * len(features) * np.eye(features.shape[1])
    return np.asarray(np.linalg.solve(features.T @ features + ridge, features.T @ targets), dtype=np.float64)


def residual_of(features: Array, targets: Array) -> Array:
    return targets - features @ regress(features, targets)
