"""The plant linearised at its operating points, as it is and with the errors that a law must stand."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, solve_discrete_lyapunov

from ....codegen import Array
from .region import Region

MAX_ORDER = 24
NEGLIGIBLE = 1e-7  # of the largest Hankel singular value


class System(NamedTuple):
    """x' = a x + b u and y = c x + d u."""

    a: Array
    b: Array
    c: Array
    d: Array

    def after(self, first: System) -> System:
        a = np.block([[first.a, np.zeros((len(first.a), len(self.a)))], [self.b @ first.c, self.a]])
        return System(
            a, np.vstack([first.b, self.b @ first.d]), np.hstack([self.d @ first.c, self.c]), self.d @ first.d
        )

    def response(self, z: Array) -> Array:
        """[frequency, output, input]"""
        return np.asarray(
            self.c @ np.linalg.solve(z[:, None, None] * np.eye(len(self.a)) - self.a, self.b[None]) + self.d
        )


def delay(samples: float, width: int) -> System:
    """Exact for a whole number. Otherwise it is Thiran's all-pass of first order, which needs one state a signal."""
    if samples == int(samples):
        shift = np.eye(int(samples) + 1, k=-1)
        blocks = shift[1:, 1:], shift[1:, :1], np.eye(len(shift))[-1:, 1:], np.eye(len(shift))[-1:, :1]
    else:
        pole = (samples - 1) / (samples + 1)
        blocks = tuple(np.array([[entry]]) for entry in (pole, 1 - pole, 1 + pole, -pole))  # type: ignore[assignment]
    return System(*(np.kron(block, np.eye(width)) for block in blocks))


def linearised(region: Region, indices: Array, samples_late: int) -> list[System]:
    """From the commands to the outputs. What the model gives at once for a command is measured a sample later."""
    n, m = region.dynamics.states, region.dynamics.commands
    systems = []
    for rows in region.dynamics.jacobian(region.points[indices])[..., : n + m]:
        ahead = System(rows[:n, :n], rows[:n, n:], rows[n:, :n], rows[n:, n:])
        systems.append(_reduced(ahead.after(delay(samples_late + 1, m))))
    return systems


def _reduced(system: System) -> System:
    """Balanced truncation. The Gramians are discounted, so that they exist for any plant."""
    radius = np.abs(np.linalg.eigvals(system.a)).max()
    a = system.a / max(1, radius * (1.001 + max(radius - 1, 0)))
    roots = []
    for matrix, edge in (a, system.b), (a.T, system.c.T):
        values, vectors = eigh(solve_discrete_lyapunov(matrix, edge @ edge.T, "bilinear"))
        roots.append(vectors * np.sqrt(np.maximum(values, 0)))
    left, values, right = np.linalg.svd(roots[1].T @ roots[0])
    order = int(np.clip(np.sum(values > NEGLIGIBLE * values[0]), 1, MAX_ORDER + 2 * system.b.shape[1]))
    scale = np.maximum(values[:order], 1e-300) ** -0.5
    to_full, to_kept = roots[0] @ right[:order].T * scale, (roots[1] @ left[:, :order] * scale).T
    return System(to_kept @ system.a @ to_full, to_kept @ system.b, system.c @ to_full, system.d)
