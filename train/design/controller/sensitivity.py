"""The derivatives of a flight by a law's weights, carried forward in time."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from ....blocks.control.incremental import MAX_EXCESS, SCHEDULED_RANGE, IncrementalLaw
from ....codegen import Array
from .episodes import Episodes, Sample, trusted_commands
from .parameters import MAX_CARRY, by_weights, gains_at, packed, units_at
from .region import Region

SINGLE = np.float32  # enough for a direction, and twice as fast
EXPLODING = 30.0  # times the largest that the median episode's derivatives have been


class Sensitivity:
    """Derivatives are [element, episode, weight].

    rows: the outputs that are wanted. held: for how many samples the plant's slopes are taken as constant.
    """

    def __init__(self, law: IncrementalLaw, region: Region, episodes: Episodes, rows: Array, held: int) -> None:
        self._law, self._region, self._episodes, self._rows, self._held = law, region, episodes, rows, held
        shape = len(episodes), len(packed(law))
        n, m = region.dynamics.states, region.dynamics.commands
        self._point, self._excess = np.zeros((n + m, *shape), SINGLE), np.zeros((m, *shape), SINGLE)
        self._signals = np.zeros((law.terms.matrix.shape[1], *shape), SINGLE)
        self._sent = [self._excess] * (law.terms.goals.delay + 1)
        self._constant = csr_array(region.dynamics.constant_rows[:, : n + m], dtype=SINGLE)
        self._usual = 1e-30

    def through(self, flight: Sample, memory: Array) -> Array:
        """The next samples, with the memory before each. Gives [time, episode, output or move, weight]."""
        law, dynamics, episodes = self._law, self._region.dynamics, self._episodes
        terms, n, m = law.terms, dynamics.states, dynamics.commands
        last, excess, lags = np.split(memory, [m, 2 * m], axis=-1)
        signals = np.concatenate([flight.measured, last, flight.set_points, flight.point[..., n + m :], lags], axis=-1)
        move, direct, by_signal = self._law_slopes(signals)

        def masks(condition: Array) -> Array:
            return np.asarray(condition.mT[..., None], SINGLE)

        cut = move + excess - (flight.commands - last)
        inside, slow = masks(np.abs(flight.commands) < 1), masks(np.abs(move + excess) < terms.goals.max_move)
        carried = masks(law.carry * (np.abs(law.carry * cut) < MAX_EXCESS))
        by_carry = carried[..., 0] * cut.mT * (1 - law.carry / MAX_CARRY)
        low, high = trusted_commands(self._region)
        felt = flight.point[..., n : n + m]
        effect = masks(((low < felt) & (felt < high)) * episodes.gain[:, None])
        middles = np.minimum(np.arange(0, len(felt), self._held) + self._held // 2, len(felt) - 1)
        slopes = dynamics.varying_rows(flight.point[middles])[..., : n + m].astype(SINGLE)
        read = np.flatnonzero(slopes.any(axis=(0, 1, 2)))
        slopes = slopes.take(read, axis=-1)

        # The lags of set points and disturbances do not depend on the weights.
        fed = np.flatnonzero(terms.lag_kinds < 2)
        later, follow = episodes.later[:, None], (terms.rates[:, None] * terms.matrix[m:])[fed].astype(SINGLE)
        outputs, first_lag = len(terms.spans[0]), signals.shape[-1] - len(terms.rates)
        commands, fed_lags = slice(outputs, outputs + m), slice(first_lag, first_lag + len(fed))
        point, signals, shape = self._point, self._signals, self._signals.shape[1:]
        rows = np.empty((len(last), len(self._rows) + m, *shape), SINGLE)
        for time, row in enumerate(rows):
            change = (by_signal[time] @ signals.swapaxes(0, 1) + direct[time]).swapaxes(0, 1) + self._excess
            sent = inside[time] * (signals[commands] + slow[time] * change)
            row[:-m], row[-m:] = signals[self._rows], sent - signals[commands]
            self._excess = carried[time] * (change - row[-m:])
            self._excess[..., law.gains.size] += by_carry[time]
            signals[fed_lags] += (follow @ signals.reshape(len(signals), -1)).reshape(-1, *shape)
            self._sent.append(sent)
            point[n:] = effect[time] * np.where(later, self._sent.pop(0), self._sent[0])
            result = (self._constant @ point.reshape(n + m, -1)).reshape(-1, *shape)
            result[dynamics.varying] = (slopes[time // self._held] @ point[read].swapaxes(0, 1)).swapaxes(0, 1)
            point[:n], signals[:outputs], signals[commands] = result[:n], result[n:], sent
            if time % 4 == 3:
                self._tame(np.abs(signals[: outputs + m]).max(axis=(0, 2)))
        return np.nan_to_num(rows, copy=False, posinf=0, neginf=0).swapaxes(1, 2)

    def _law_slopes(self, signals: Array) -> tuple[Array, Array, Array]:
        """The law's move, and its derivatives by the weights and by the signals."""
        law, terms = self._law, self._law.terms
        values, conditions = signals @ terms.matrix.T, signals[..., terms.conditions]
        gains = gains_at(law, conditions)
        by_gains = np.eye(len(law.gains))[..., None] * values[..., None, None, :]
        by_signal = gains @ terms.matrix
        if len(law.layer):
            moves = np.einsum("umt,...t->...mu", law.unit_gains, values[..., terms.scheduled])
            slopes = (moves * (1 - units_at(law, conditions)[1] ** 2)[..., None, :]) @ law.layer[:, :-1]
            by_signal[..., terms.conditions] += slopes * (np.abs(conditions) < SCHEDULED_RANGE)[..., None, :]
        direct = by_weights(law, conditions[..., None, :], by_gains)
        return np.einsum("...mt,...t->...m", gains, values), direct.astype(SINGLE), by_signal.astype(SINGLE)

    def _tame(self, sizes: Array) -> None:
        """In an episode that is being lost, they grow so large that they hold for no step that is worth taking."""
        self._usual = max(self._usual, float(np.median(sizes)))
        if sizes.max() > EXPLODING * self._usual > 1e-20:
            shrink = np.minimum(1, EXPLODING * self._usual / sizes).astype(SINGLE)[:, None]
            for part in self._point, self._signals, self._excess, *self._sent:
                part *= shrink
