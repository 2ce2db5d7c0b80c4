"""Linear least squares within bounds, in a fixed number of iterations and with every value bounded.

The solver is ADMM in its Douglas-Rachford form. It has no comparison, so its answer is continuous in its data, and
fixed point stays near float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ....codegen import Array, Value, clip, concatenate, loop, max, maximum, minimum, named, state, sum

STIFFNESS = 0.25  # ADMM's penalty, as a fraction of the geometric mean of the stiffest and the softest curvature
MIN_ROOM = 1 / 64
MAX_JACOBIAN = 1e4
MAX_CURVATURE = 128.0  # in units of that penalty; 30 bits invert such a matrix to a fraction of a percent
MAX_GRADIENT = 1024.0
MAX_MULTIPLIER = 64.0
SOFT_STIFFNESS, MAX_SOFT_MULTIPLIER = 4.0, 16.0


class Limits(NamedTuple):
    """low <= rows @ x <= high. The first rows are the identity, and `room` is about half of each high - low."""

    rows: Array
    low: Value
    high: Value
    room: Array


class SoftLimits(NamedTuple):
    """low <= rows @ x <= high, for rows within +-1. They give way where their multipliers reach a bound.

    They converge slowly from nothing, so the multipliers of all the limits are carried from one problem to the next.
    """

    rows: Value
    low: Value
    high: Value
    multipliers: Value

    @staticmethod
    def memory(soft_rows: int, hard_rows: int) -> list[Value]:
        size = hard_rows + soft_rows
        return [state("multipliers", size, low=-MAX_MULTIPLIER, high=MAX_MULTIPLIER)] if soft_rows else []


def solve_qp_admm(
    jacobian: Value,
    residual: Value,
    penalty: Array,
    linear_term: Value,
    limits: Limits,
    soft: SoftLimits | None,
    iterations: int,
    relaxation: float,
) -> tuple[Value, list[Value]]:
    """The x that minimises |jacobian x + residual|^2 / 2 + x' penalty x / 2 + linear_term' x within the limits.

    x, and the cost's least curvature, should be of about unit size. The bounds on x itself hold exactly, and the
    others as far as the iterations have converged. With soft limits, the multipliers are given too.
    """
    length, count = jacobian.shape
    rows, low, high, room = limits
    stiffness = 1 / np.maximum(room, MIN_ROOM)  # a tight limit converges sooner for a stiffer penalty
    fixed = rows.T * stiffness @ rows
    upper = np.triu_indices(count)
    bound = np.full(len(rows), MAX_MULTIPLIER)
    largest = MAX_CURVATURE + np.max(penalty / STIFFNESS + fixed)
    with named("curvature"):
        # The cost is scaled to make ADMM's penalty one, whatever gains the model has learned.
        peak = clip(max(abs(jacobian)), length**-0.5, MAX_JACOBIAN)
        columns = clip(jacobian / peak, -1.0, 1.0).transpose()
        products = sum(columns[upper[0]] * columns[upper[1]], -1)
        longest = maximum(max(products[np.flatnonzero(upper[0] == upper[1])]), 1.0) ** 0.5
        gain = minimum(peak * longest / STIFFNESS, MAX_CURVATURE) / (longest * longest)  # on those products
        scale = clip(gain**0.5 / peak, 0.0, STIFFNESS**-0.5)
        pull = clip(columns @ (residual / peak), -length * MAX_GRADIENT, length * MAX_GRADIENT)
        gradient = clip(pull * gain + linear_term * scale * scale, -MAX_GRADIENT, MAX_GRADIENT)
        curvature = products * gain + (scale * scale) * penalty[upper] + fixed[upper]
        if soft:
            checked = soft.rows.transpose()
            curvature += SOFT_STIFFNESS * sum(checked[upper[0]] * checked[upper[1]], -1)
            largest += SOFT_STIFFNESS * len(soft.rows)
            low, high = concatenate([low, soft.low]), concatenate([high, soft.high])
            stiffness = np.append(stiffness, np.full(len(soft.rows), SOFT_STIFFNESS))
            bound = np.append(bound, np.full(len(soft.rows), MAX_SOFT_MULTIPLIER))
    with named("inverse"):
        inverse = _inverse(curvature, count, largest)

    def iterate(point: Value) -> list[Value]:
        inside = clip(point, low, high)
        reflected = (2 * inside - point) * stiffness
        pushed = reflected[: len(rows)] @ rows if len(rows) > count else reflected[:count]
        x = inverse @ (pushed + checked @ reflected[len(rows) :] - gradient if soft else pushed - gradient)
        reached = rows @ x if len(rows) > count else x
        relaxed = point + relaxation * ((concatenate([reached, soft.rows @ x]) if soft else reached) - inside)
        return [clip(relaxed, -bound, bound)]

    with named("solve"):
        start = soft.multipliers if soft else np.zeros(len(rows))
        (point,), _ = loop(iterations, lambda _, carried: (iterate(*carried), []), [start])
        inside = clip(point, low, high)
        return inside[:count], [clip(point - inside, -bound, bound)] if soft else []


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

    def sweep(now: Value) -> list[Value]:
        # Each factor takes half of the pivot, which keeps their product within the matrix's own range.
        root = maximum(now[:1], 1.0) ** -0.5
        row = concatenate([clip(now[1:count] * root, -half, half), -half * root])
        return [clip(now[rest] * (right < count - 1) - row[left] * row[right], -largest, largest)]

    (swept,) = repeated(count, sweep, [clip(triangle, -largest, largest)])
    return clip(swept / -largest, -1.0, 1.0)[_triangle_indices(count)]


def repeated(count: int, change: Callable[..., Sequence[Value]], starts: Sequence[Value]) -> Sequence[Value]:
    """change(*change(...(*starts))), as a loop unless it happens once."""
    return change(*starts) if count == 1 else loop(count, lambda _, carried: (change(*carried), []), starts)[0]
