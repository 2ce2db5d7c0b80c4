"""One Levenberg-Marquardt step, for a batch of independent problems."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from ...codegen import Array

Solver = Callable[[Array], Array]
# The next damping, from the damping, whether the step was accepted, its gain ratio, and the attempt's number.
DampingRule = Callable[[Array, Array, Array, int], Array]


def damped_step(
    cost: Array,
    descent: Array,
    curvature: Array,
    scale: Array,
    damping: Array,
    cost_after: Callable[[Array, list[Solver]], Array],
    attempts: Array | int,
    rule: DampingRule,
) -> tuple[Array, Array, Array]:
    """Raises each problem's damping until its step lowers its cost. Gives the steps, the costs and the next damping.

    The first axis is the problem's. A step s is modelled to change the cost by s' curvature s - 2 descent' s.
    scale: the diagonal that the damping multiplies.
    cost_after: of the steps. It is also given a solver of each damped system.
    attempts: a problem that has had so many is not worth another call. Where all fail, the step is zero.
    """
    steps = np.zeros_like(descent)
    searching = np.ones(len(cost), bool)
    for attempt in range(np.max(attempts)):
        diagonals = damping[:, None] * scale
        solvers = [_solver(matrix + np.diag(diagonal)) for matrix, diagonal in zip(curvature, diagonals, strict=True)]
        solved = [solve(direction) for solve, direction in zip(solvers, descent, strict=True)]
        trial = np.where(searching[:, None], solved, steps)
        trial_cost = cost_after(trial, solvers)
        accepted = searching & (trial_cost < cost)
        with np.errstate(all="ignore"):
            gain_ratio = (cost - trial_cost) / np.vecdot(trial, descent + diagonals * trial)
            damping = np.where(searching, rule(damping, accepted, gain_ratio, attempt), damping)
        searching &= ~accepted
        steps, cost = np.where(accepted[:, None], trial, steps), np.where(accepted, trial_cost, cost)
        if not np.any(searching & (attempt + 1 < attempts)):
            break
    return steps, cost, damping


def nielsen(damping: Array, accepted: Array, gain_ratio: Array, attempt: int) -> Array:
    """The better the model foretold the gain, the less damping the next step needs."""
    relief = np.maximum(0.1, 1 - (2 * gain_ratio - 1) ** 3)
    return np.asarray(np.maximum(damping * np.where(accepted, relief, 3.0 * 2**attempt), 1e-14))


def marquardt(damping: Array, accepted: Array, *_: object) -> Array:
    """Fixed factors, for a curvature that is only an estimate."""
    return np.asarray(np.clip(damping * np.where(accepted, 0.3, 10), 1e-6, 1e4))


def _solver(matrix: Array) -> Solver:
    """A matrix that rounding has left indefinite gives no step, which is answered with more damping."""
    try:
        return partial(cho_solve, cho_factor(matrix, check_finite=False), check_finite=False)
    except LinAlgError:
        return np.zeros_like
