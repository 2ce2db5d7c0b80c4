"""Linear least squares within bounds, in a fixed number of iterations and with every value bounded.

The solver is ADMM in its Douglas-Rachford form. It has no comparison, so its answer is continuous in its data, and
fixed point stays near float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....codegen import Array, Value, clip, concatenate, loop, max, maximum, minimum, named, sum

RELAXATION = 1.6
STIFFNESS = 0.25  # ADMM's penalty, as a fraction of the geometric mean of the stiffest and the softest curvature
MIN_ROOM = 1 / 64
MAX_JACOBIAN = 1e4
MAX_CURVATURE = 128.0  # in units of that penalty; 30 bits invert such a matrix to a fraction of a percent
MAX_GRADIENT = 1024.0
MAX_MULTIPLIER = 64.0


class Limits(NamedTuple):
    """low <= rows @ x <= high. The first rows are the identity, and `room` is about half of each high - low."""

    rows: Array
    low: Value
    high: Value
    room: Array


def solve_qp_admm(
    jacobian: Value, residual: Value, penalty: Array, linear_term: Value, limits: Limits, iterations: int
) -> Value:
    """The x that minimises |jacobian x + residual|^2 / 2 + x' penalty x / 2 + linear_term' x within the limits.

    x and the diagonal of the penalty should be of about unit size. The bounds on x itself hold exactly, and the
    others as far as the iterations have converged.
    """
    length, count = jacobian.shape
    rows, low, high, room = limits
    stiffness = 1 / np.maximum(room, MIN_ROOM)  # a tight limit converges sooner for a stiffer penalty
    fixed = rows.T * stiffness @ rows
    upper = np.triu_indices(count)
    with named("curvature"):
        # The cost is scaled to make ADMM's penalty one, whatever gains the model has learned.
        peak = clip(max(abs(jacobian)), length**-0.5, MAX_JACOBIAN)
        bound = np.sqrt(MAX_CURVATURE / length)
        scale = minimum((STIFFNESS * np.sqrt(length) * peak) ** -0.5, bound / peak)
        columns = clip(jacobian * scale, -bound, bound).transpose()
        gradient = clip((columns @ residual + linear_term * scale) * scale, -MAX_GRADIENT, MAX_GRADIENT)
        curvature = sum(columns[upper[0]] * columns[upper[1]], -1) + (scale * scale) * penalty[upper] + fixed[upper]
    with named("inverse"):
        inverse = _inverse(curvature, count, MAX_CURVATURE + np.max(penalty / STIFFNESS + fixed))

    def iterate(point: Value) -> Value:
        inside = clip(point, low, high)
        reflected = (2 * inside - point) * stiffness
        x = inverse @ ((reflected @ rows if len(rows) > count else reflected) - gradient)
        relaxed = point + RELAXATION * ((rows @ x if len(rows) > count else x) - inside)
        return clip(relaxed, -MAX_MULTIPLIER, MAX_MULTIPLIER)

    with named("solve"):
        (point,), _ = loop(iterations, lambda _, carried: ([iterate(*carried)], []), [np.zeros(len(rows))])
        return clip(point[:count], low[:count], high[:count])


def _triangle_indices(count: int) -> Array:
    """Where each element of a symmetric matrix lies in its upper triangle, row by row."""
    left, right = np.triu_indices(count)
    indices = np.zeros((count, count), int)
    indices[left, right] = indices[right, left] = np.arange(len(left))
    return indices


def _inverse(triangle: Value, count: int, largest: float) -> Value:
    """Of a symmetric matrix with no eigenvalue under one, by Gauss-Jordan sweeps on its upper triangle.

    Each sweep moves its row and column to the end, so the pivot is always first and one loop body serves. The
    inverse builds up times `largest`, so that it fills the same range as the matrix and loses no bits.
    """
    left, right = np.triu_indices(count)
    half = np.sqrt(largest)
    rest = _triangle_indices(count)[(left + 1) % count, (right + 1) % count]

    def sweep(now: Value) -> Value:
        # Each factor takes half of the pivot, which keeps their product within the matrix's own range.
        root = maximum(now[:1], 1.0) ** -0.5
        row = concatenate([clip(now[1:count] * root, -half, half), -half * root])
        return clip(now[rest] * (right < count - 1) - row[left] * row[right], -largest, largest)

    swept = repeated(count, sweep, clip(triangle, -largest, largest))
    return clip(swept / -largest, -1.0, 1.0)[_triangle_indices(count)]


def repeated(count: int, change: Callable[[Value], Value], start: Value) -> Value:
    """change(change(...(start))), as a loop unless it happens once or can be worked out now."""
    while count and (count == 1 or start.is_constant):
        count, start = count - 1, change(start)
    return loop(count, lambda _, carried: ([change(*carried)], []), [start])[0][0] if count else start
