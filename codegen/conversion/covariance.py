"""Carries a learner's covariance between arithmetics, blockings and units, as a square root S with P = S S'."""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse

from ..ir.graph import Array
from ..kalman import Measurement
from ..kalman.fixed import ONE
from ..kalman.settings import triangle, unpacked
from ..lir.statements import Buffer, KalmanUpdate, Lowered, Publish, flattened
from .weights import Carried


def weight_filter(lowered: Lowered) -> tuple[Buffer, Measurement] | None:
    """The covariance of the learned weights, if there is one. That of a state estimator is not meant."""
    for function in lowered.functions.values():
        statements = list(flattened(function.body))
        updates = [statement for statement in statements if isinstance(statement, KalmanUpdate)]
        if len(updates) == 1 and any(isinstance(statement, Publish) for statement in statements):
            return updates[0].factors.buffer, updates[0].settings
    return None


def carried_covariance(
    carried: Carried, old: Measurement, factors: Array, new: Measurement, initial: Array
) -> Array | None:
    """The new factors, or None if the unknowns do not correspond. A round of drift that was under way is dropped."""
    jacobian = _jacobian(carried, old.size, new.size)
    if jacobian is None:
        return None
    prior = sparse.diags_array(1.0 * (abs(jacobian).sum(axis=1) == 0))  # of layers that did not learn before
    root = sparse.hstack([prior, jacobian @ _root(old, factors)], format="csr")
    converted = initial.copy()
    for size, first, entry in new.starts:
        rows = root[first : first + size]
        rows = np.hstack([np.zeros((size, size)), rows[:, np.unique(rows.indices)].toarray()])
        converted[entry : entry + triangle(size)] = _packed(linalg.rq(rows, mode="economic")[0], initial.dtype)
    return converted


def _jacobian(carried: Carried, old_size: int, new_size: int) -> sparse.csr_array | None:
    """Of the new filter's unknowns with the old filter's."""
    old_sizes, new_sizes = ([weights.size for weights in probe.factory] for probe in (carried.old, carried.new))
    if (old_size, new_size) != (sum(old_sizes), sum(new_sizes)):  # the rows of a layer share one covariance
        return sparse.eye_array(new_size, format="csr") if old_size == new_size and not carried.changes else None
    blocks = [[sparse.csr_array((rows, columns)) for columns in old_sizes] for rows in new_sizes]
    for layer, source in carried.origins.items():
        if change := carried.changes.get(layer):
            blocks[layer][source] = sparse.kron(sparse.diags_array(change.rows), change.columns, format="csr")
        elif new_sizes[layer] == old_sizes[source]:
            blocks[layer][source] = sparse.eye_array(new_sizes[layer], format="csr")
    return sparse.block_array(blocks, format="csr")


def _root(settings: Measurement, factors: Array) -> sparse.csr_array:
    blocks = []
    for size, _, entry in settings.starts:
        block = unpacked(factors[entry : entry + triangle(size)].astype(np.float64), size).T
        if factors.dtype == np.float32:
            blocks.append((np.triu(block, 1) + np.eye(size)) * np.sqrt(np.abs(block.diagonal())))
        else:
            blocks.append(block / ONE)
    return sparse.csr_array(sparse.block_diag(blocks))


def _packed(root: Array, dtype: np.dtype[np.generic]) -> Array:
    """The kernels need a positive diagonal, and no variance above one."""
    root = root * np.where(root.diagonal() < 0, -1, 1) / np.maximum(np.linalg.norm(root, axis=1, keepdims=True), 1)
    diagonal = np.maximum(root.diagonal(), 1 / ONE)
    np.fill_diagonal(root, diagonal)
    if dtype == np.float32:
        root = root / diagonal
        np.fill_diagonal(root, diagonal**2)
    else:
        root = np.rint(root * ONE)
    return np.asarray(root.T[np.tri(len(root), dtype=bool)])
