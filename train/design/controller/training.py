"""A law's absolute error in episodes on the whole model, and its derivatives by the weights."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .... import codegen as tt
from ....blocks.control.incremental import MAX_EXCESS, SCHEDULED_RANGE, IncrementalLaw, Memory
from ....codegen import Array
from .checks import NewLaw
from .descent import Quadratic
from .episodes import START, Episodes, Sample, flown, fly, trusted_commands
from .parameters import MAX_CARRY, by_weights, gains_at, packed, units_at
from .region import Region

MOVE_PRICE = 0.05
TAIL = 4.0  # what an error at the end counts for, since it would go on
CHUNK = 1 << 20  # elements of the Jacobian at a time
DECAY = 1e-4


class Running:
    """An incremental law as a `Law`, from rest. It keeps the memory that each sample began with."""

    def __init__(self, law: IncrementalLaw, episodes: Episodes, region: Region) -> None:
        terms, n, m = law.terms, region.dynamics.states, len(law.gains)
        p, _, t, k = map(len, terms.spans)
        edges = np.cumsum([0, p, t, k, m, m, len(terms.rates)])
        given = tt.input("given", int(edges[-1]), low=-1e9, high=1e9)
        outputs, set_points, disturbances, *memory = (given[a:b] for a, b in pairwise(edges))
        self._advance = tt.evaluator([given], tt.join(law.advance(outputs, set_points, disturbances, Memory(*memory))))
        commands, held = np.split(episodes.start[:, n:], [m], axis=1)
        signals = np.hstack([episodes.outputs, commands, episodes.outputs[:, terms.goals.tracked], held])
        self.memory, self._commands = [np.hstack([commands, 0 * commands, signals[:, terms.origins]])], m

    def __call__(self, outputs: Array, set_points: Array, disturbances: Array) -> Array:
        self.memory.append(self._advance(np.concatenate([outputs, set_points, disturbances, self.memory[-1]], axis=1)))
        return self.memory[-1][:, : self._commands]


def running(law: IncrementalLaw) -> NewLaw:
    return lambda region, episodes: Running(law, episodes, region)


class Residuals(NamedTuple):
    """The cost is the sum of weights * sqrt(values^2 + rounding^2). Arrays are [time, episode, element]."""

    values: Array
    weights: Array
    rounding: Array

    @property
    def costs(self) -> Array:
        return np.asarray(np.sum(self.weights * (np.hypot(self.values, self.rounding) - self.rounding), axis=(0, 2)))


class Scoring:
    """The errors, the moves, and how far each output is past its limits."""

    def __init__(self, region: Region, episodes: Episodes, length: int) -> None:
        self.region, self.episodes, self.length = region, episodes, length
        goals = region.dynamics.goals
        self.progress = np.ones((length, 1, 1))
        if goals.response:
            elapsed = np.maximum(np.arange(length) - START, 0)[:, None, None] * 2.146 / goals.response
            self.progress = 1 - (1 + elapsed) * np.exp(-elapsed)  # two equal lags, at 63% after the response time
        self._limited = np.flatnonzero(np.isfinite(goals.outputs).any(axis=0))
        self.rows = np.r_[goals.tracked, self._limited]
        typical = region.reach.max()
        size = np.where(episodes.size > 0, np.maximum(episodes.size, 0.1 * typical), 0.15 * typical)[:, None]
        tail = 1 + (TAIL - 1) * np.linspace(0, 1, length)[:, None, None] ** 3
        counts = [len(goals.tracked), len(self._limited), region.dynamics.commands]
        prices = np.concatenate(
            [np.tile(price, (length, 1, count)) for price, count in zip([1.0, 30.0, MOVE_PRICE], counts, strict=True)],
            -1,
        )
        prices[..., : counts[0]] *= tail
        self.weights = prices * size**-0.7 * np.where(episodes.later, 0.7, 1)[:, None] / len(episodes)
        self.rounding = np.hstack([np.tile(0.01 * size, len(self.rows)), np.full((len(size), counts[2]), 0.03)])

    def residuals(self, flight: Sample) -> Residuals:
        goals, n = self.region.dynamics.goals, self.region.dynamics.states
        first = flight.set_points[0]
        errors = flight.outputs[..., goals.tracked] - first - self.progress * (flight.set_points - first)
        past = (flight.outputs - np.clip(flight.outputs, *goals.scaled_limits))[..., self._limited]
        moves = np.diff(flight.commands, axis=0, prepend=self.episodes.start[None, :, n : n + flight.commands.shape[2]])
        values = np.nan_to_num(np.concatenate([errors, past, moves], axis=-1), nan=1e6, posinf=1e6, neginf=-1e6)
        return Residuals(np.clip(values, -1e6, 1e6), self.weights, self.rounding)


class AbsoluteError:
    """The noise is the same in every flight."""

    def __init__(self, scoring: Scoring, seed: int) -> None:
        self._scoring, self._seed = scoring, seed
        self._latest: tuple[bytes, Sample, Array] | None = None

    def _flight(self, law: IncrementalLaw) -> tuple[Sample, Array]:
        key, scoring = packed(law).tobytes(), self._scoring
        if not self._latest or self._latest[0] != key:
            running = Running(law, scoring.episodes, scoring.region)
            samples = fly(scoring.region, scoring.episodes, running, np.random.default_rng(self._seed))
            self._latest = key, flown(samples, scoring.length), np.array(running.memory)
        return self._latest[1:]

    def __call__(self, law: IncrementalLaw) -> float:
        cost = self._scoring.residuals(self._flight(law)[0]).costs.sum()
        return float(cost * (1 + _decay(law) @ packed(law) ** 2))

    def around(self, law: IncrementalLaw) -> Quadratic:
        """As iteratively reweighted least squares has it."""
        flight, memory = self._flight(law)
        residuals = self._scoring.residuals(flight)
        roots = np.sqrt(residuals.weights / np.hypot(residuals.values, residuals.rounding) / 2)
        limits = slice(len(law.terms.goals.tracked), len(self._scoring.rows))
        roots[..., limits] *= residuals.values[..., limits] != 0
        weights, decay = packed(law), _decay(law) * residuals.costs.sum()
        descent, curvature = -decay * weights, np.diag(decay)
        sensitivity = Sensitivity(law, self._scoring)
        stride = max(1, CHUNK // (residuals.values[0].size * len(weights)))
        for first in range(0, len(roots), stride):
            times = slice(first, first + stride)
            rows = sensitivity.through(
                Sample(*(column[times] for column in flight)), memory[first : first + stride + 1]
            )
            rows = (rows * roots[times, ..., None]).reshape(-1, len(weights))
            descent -= (roots * residuals.values)[times].ravel() @ rows
            curvature += rows.T @ rows
        return Quadratic(np.nan_to_num(descent), np.nan_to_num(curvature))


def _decay(law: IncrementalLaw) -> Array:
    """The network's units stay smooth, and the carry moderate."""
    return DECAY * np.hstack([np.zeros(law.gains.size), 1, np.zeros(law.unit_gains.size), np.ones(law.layer.size)])


class Sensitivity:
    """The derivatives of a flight by the weights, carried forward in time. Each is [element, episode, weight]."""

    def __init__(self, law: IncrementalLaw, scoring: Scoring) -> None:
        self._law, self._scoring, self._dynamics = law, scoring, scoring.region.dynamics
        shape = len(scoring.episodes), len(packed(law))
        n, m = self._dynamics.states, self._dynamics.commands
        self._point, self._signals = np.zeros((n + m, *shape)), np.zeros((law.terms.matrix.shape[1], *shape))
        self._excess = np.zeros((m, *shape))
        self._sent = [self._excess] * (law.terms.goals.delay + 1)
        self._constant = csr_array(self._dynamics.constant_rows[:, : n + m])

    def through(self, flight: Sample, memory: Array) -> Array:
        """The next samples, with the memory before each and after the last. Gives [time, episode, residual, weight]."""
        law, dynamics, episodes = self._law, self._dynamics, self._scoring.episodes
        terms, n, m = law.terms, dynamics.states, dynamics.commands
        last, excess, lags = np.split(memory[:-1], [m, 2 * m], axis=-1)
        signals = np.concatenate([flight.measured, last, flight.set_points, flight.point[..., n + m :], lags], axis=-1)
        values, conditions = signals @ terms.matrix.T, signals[..., terms.conditions]
        gains = gains_at(law, conditions)
        wanted = np.einsum("...mt,...t->...m", gains, values) + excess
        direct = by_weights(law, conditions[..., None, :], np.eye(m)[..., None] * values[..., None, None, :])
        by_signal = gains @ terms.matrix
        if len(law.layer):
            moves = np.einsum("umt,...t->...mu", law.unit_gains, values[..., terms.scheduled])
            slopes = (moves * (1 - units_at(law, conditions)[1] ** 2)[..., None, :]) @ law.layer[:, :-1]
            by_signal[..., terms.conditions] += slopes * (np.abs(conditions) < SCHEDULED_RANGE)[..., None, :]

        def masks(condition: Array) -> Array:
            return np.asarray(condition.mT[..., None], float)

        cut = wanted - (flight.commands - last)
        inside, slow = masks(np.abs(flight.commands) < 1), masks(np.abs(wanted) < terms.goals.max_move)
        carried = law.carry * masks(np.abs(law.carry * cut) < MAX_EXCESS)
        by_carry = carried[..., 0] * cut.mT * (1 - law.carry / MAX_CARRY)
        low, high = trusted_commands(self._scoring.region)
        felt = flight.point[..., n : n + m]
        effect = masks(((low < felt) & (felt < high)) * episodes.gain[:, None])
        slopes = dynamics.varying_rows(flight.point)[..., : n + m]
        read = np.flatnonzero(slopes.any(axis=(0, 1, 2)))
        slopes = np.ascontiguousarray(slopes[..., read])

        later, follow = episodes.later[:, None], csr_array(terms.rates[:, None] * terms.matrix[m:])
        outputs, commands, first_lag = (
            len(terms.spans[0]),
            slice(terms.spans[1][0], terms.spans[1][-1] + 1),
            -len(terms.rates),
        )
        point, signals, shape = self._point, self._signals, self._signals.shape[1:]
        rows = np.empty((len(last), len(self._scoring.rows) + m, *shape))
        for time, row in enumerate(rows):
            change = (by_signal[time] @ signals.swapaxes(0, 1) + direct[time]).swapaxes(0, 1) + self._excess
            sent = inside[time] * (signals[commands] + slow[time] * change)
            row[:-m], row[-m:] = signals[self._scoring.rows], sent - signals[commands]
            self._excess = carried[time] * (change - row[-m:])
            self._excess[..., law.gains.size] += by_carry[time]
            signals[first_lag:] += (follow @ signals.reshape(len(signals), -1)).reshape(-1, *shape)
            self._sent.append(sent)
            point[n:] = effect[time] * np.where(later, self._sent.pop(0), self._sent[0])
            result = (self._constant @ point.reshape(n + m, -1)).reshape(-1, *shape)
            result[dynamics.varying] = (slopes[time] @ point[read].swapaxes(0, 1)).swapaxes(0, 1)
            point[:n], signals[:outputs], signals[commands] = result[:n], result[n:], sent
        return rows.swapaxes(1, 2)
