"""A network is fitted to the solver's commands, and then to its flights, where a small error can lose the plant."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ....codegen import Array
from ...optimisation.levenberg_marquardt import damped_step, marquardt
from .check import Flights, Judge
from .episodes import Law
from .network import Network, Rows

DECAY = 2e-7  # on the squared weights, for each row
STARTS, FIRST_STEPS, LATER_STEPS = 4, 15, 30
ATTEMPTS = 5
HARDEST, DIRECTIONS, NUDGE = 32, 48, 1e-5  # episodes and directions of the weights, for each step through the loop
LOOP_STEPS, PATIENCE = 30, 4
STRAYED = 0.3  # of a scaled output, from the controller's flight: what follows teaches nothing
MAX_FAILING = 0.25  # of the episodes; a network that fails more needs more units
AIM = 0.7  # of each tolerance, so that fresh episodes pass too


def _step(
    cost: float, descent: Array, curvature: Array, damping: float, cost_after: Callable[[Array], float]
) -> tuple[Array, float, float]:
    scale = curvature.diagonal() + 0.01 * curvature.diagonal().mean() + 1e-12
    steps, costs, dampings = damped_step(
        np.array([cost]),
        descent[None],
        curvature[None],
        scale[None],
        np.array([damping]),
        lambda steps, _: np.array([cost_after(steps[0])]),
        ATTEMPTS,
        marquardt,
    )
    return steps[0], float(costs[0]), float(dampings[0])


def fitted_to_commands(start: Network, units: int, rows: Rows, commands: Array, random: np.random.Generator) -> Network:
    """The best of several ways to widen a network."""
    widened = [start.widened(units, random) for _ in range(STARTS if units > start.units else 1)]
    best, _ = min((_regressed(network, rows, commands, FIRST_STEPS) for network in widened), key=lambda fit: fit[1])
    return _regressed(best, rows, commands, LATER_STEPS)[0]


def _regressed(network: Network, rows: Rows, commands: Array, steps: int) -> tuple[Network, float]:
    at_low, at_high = commands <= rows.low + 1e-3, commands >= rows.high - 1e-3
    decay, weights, damping = DECAY * len(commands), network.weights, 0.01

    def errors(weights: Array) -> Array:
        """Where the solver's command is at a limit, any beyond it will do."""
        error = network.with_weights(weights).unlimited(rows) - commands
        return np.where(np.where(error > 0, at_high, at_low), 0, error)

    def cost_of(weights: Array) -> float:
        return float(np.sum(errors(weights) ** 2) + decay * weights @ weights)

    cost = cost_of(weights)
    for _ in range(steps if len(weights) else 0):
        error = errors(weights)
        jacobian = network.with_weights(weights).jacobian(rows.features)[error != 0]
        descent = -error[error != 0] @ jacobian - decay * weights
        curvature = jacobian.T @ jacobian + decay * np.eye(len(weights))
        step, cost, damping = _step(cost, descent, curvature, damping, lambda step, at=weights: cost_of(at + step))  # type: ignore[misc]
        if not step.any():
            break
        weights = weights + step
    return network.with_weights(weights), cost


class LoopTraining:
    """Levenberg-Marquardt on the differences from the controller's flights, in which the worst episodes count most."""

    def __init__(self, judge: Judge, teacher: Flights, law_of: Callable[[Network], Law]) -> None:
        self._judge, self._teacher, self._law_of = judge, teacher, law_of
        self._scale = judge.scale(teacher) * judge.tolerance.cost

    def _residuals(self, flights: Flights, teacher: Flights, scale: Array) -> Array:
        """[episode, sample, term], in tolerances."""
        judge, length = self._judge, flights.outputs.shape[1]
        steady = judge.steady_error(flights, teacher)
        terms = [
            (flights.residuals - teacher.residuals) / np.sqrt(scale)[:, None, None],
            np.maximum(judge.violation(flights, teacher), 0) / judge.tolerance.limits / 2,
            np.pad(steady, ((0, 0), (length - steady.shape[1], 0), (0, 0))) / judge.tolerance.steady_error / 2,
        ]
        return np.concatenate(terms, axis=-1)

    def _until_strayed(self, flights: Flights, teacher: Flights) -> Array:
        strayed = np.abs(flights.outputs - teacher.outputs).max(axis=-1) > STRAYED
        return np.asarray(np.cumsum(strayed, axis=1) == 0)[..., None]

    def _assess(self, network: Network) -> tuple[Array, Array]:
        """Each episode's sum of squares, and its worst excess in tolerances."""
        flights = self._judge.flown(self._teacher, self._law_of(network))
        squares = np.sum(self._residuals(flights, self._teacher, self._scale) ** 2, axis=(1, 2))
        return squares, np.max(self._judge.excesses(flights, self._teacher) / self._judge.tolerance, axis=1)

    def improved(self, network: Network, random: np.random.Generator) -> tuple[Network, float]:
        """The network with the least worst excess that was met on the way, and that excess."""
        squares, excesses = self._assess(network)
        promising = len(network.weights) and np.mean(excesses > 1) <= MAX_FAILING
        best, costs, damping = (network, float(excesses.max())), [_cost(squares)], 0.01
        tried: list[tuple[Network, Array, Array]] = []
        for _ in range(LOOP_STEPS if promising else 0):
            if best[1] <= AIM or (len(costs) > PATIENCE and costs[-1] > 0.8 * costs[-1 - PATIENCE]):
                break
            count = len(network.weights)
            directions = np.linalg.qr(random.normal(size=(count, min(count, DIRECTIONS))))[0].T

            def cost_after(step: Array, at: Network = network, directions: Array = directions) -> float:
                moved = at.with_weights(at.weights + step @ directions)
                tried[:] = [(moved, *self._assess(moved))]
                return _cost(tried[0][1])

            step, cost, damping = _step(costs[-1], *self._quadratic(network, directions, squares), damping, cost_after)
            costs.append(cost)
            if step.any():
                network, squares, excesses = tried[0]
                best = min(best, (network, float(excesses.max())), key=lambda each: each[1])
            damping = min(damping, 1)
        return best

    def _quadratic(self, network: Network, directions: Array, squares: Array) -> tuple[Array, Array]:
        """The descent and the curvature along the directions, by finite differences on the hardest episodes."""
        hardest = np.argsort(-squares)[:HARDEST]
        lanes = np.tile(hardest, len(directions) + 1)
        weights = network.weights + NUDGE * np.vstack([0 * network.weights, directions])
        teacher = self._teacher.at(lanes)
        flights = self._judge.flown(teacher, self._law_of(network.with_weights(np.repeat(weights, len(hardest), 0))))
        first = np.arange(len(hardest))
        counted = self._until_strayed(flights.at(first), teacher.at(first))
        residuals = self._residuals(flights, teacher, self._scale[lanes])
        residuals = residuals.reshape(len(weights), len(hardest), *residuals.shape[1:]) * counted
        kept = np.sum(residuals[0] ** 2, axis=(1, 2))
        residuals = (residuals * np.sqrt(_emphasis(kept))[:, None, None]).reshape(len(weights), -1)
        slopes = (residuals[1:] - residuals[0]) / NUDGE
        return -slopes @ residuals[0], slopes @ slopes.T


def _cost(squares: Array) -> float:
    """Small sums count by their square, and those of lost episodes by their logarithm."""
    return float(np.sum(np.log1p(squares**2)))


def _emphasis(squares: Array) -> Array:
    """The derivative of that."""
    return np.asarray(2 * squares / (1 + squares**2))
