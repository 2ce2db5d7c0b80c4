"""Sequential tests that tell a change of the plant from noise, so that noise moves no weight that `step` uses.

Positions run from -1 to 1 over the range of each input, and residuals are fractions of each output's range.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ... import codegen as tt
from ...codegen import Array, Value
from ..memory import learner_state

NOVEL_DISTANCE = 0.16  # 8% of an input's range, which jitter of 1% does not reach
JUMP_DISTANCE = 0.4  # from the recent positions, beyond which two samples share no residual worth removing

CENTRE_SAMPLES, GRADIENT_SAMPLES = 8, 32
GRADIENT_AGREEMENT = 0.4  # 3.2 deviations of a mean of random signs; a false alarm only starts a contest

WINNING_LEAD = 22.0  # in log-likelihood, which noise reaches less than once in e^22 samples
HANDICAP = 0.005  # for each sample, so that a tie is never a win
CONTEST_SAMPLES = 8

OFFSET_SAMPLES = np.array([[4.0], [32.0], [256.0]])
OFFSET_DEVIATIONS = 6.0
OFFSET_TAPER = 0.25  # of the threshold: the excess that earns a whole step

FIRST_SCATTER, FIRST_SAMPLES, SCATTER_SAMPLES = 1 / 128, 4, 64
MAX_SCATTER_RISE = 3.0  # of one sample over the estimate
MAX_CORRELATION = 4.0
MIN_SCATTER = 0.25  # of the stated noise
MAX_SCORE = 4.0  # deviations, so that an outlier proves nothing


@dataclass(frozen=True)
class Guard:
    """How cautious the tests are. The integers count samples."""

    burst: int = 4  # that count as excited at each novel position
    patience: int = 64  # without excitation, after which the plant is at rest
    streak: int = 256  # after a win, whose steps are adopted at once
    whitening: float = 0.8  # the pole of the correlated noise that a contest allows for


class Evidence:
    """What one call's sample says.

    excited: whether the inputs are telling something new.
    at_rest: whether they have long told nothing.
    offset_fraction: how much of a gradient step the mean of the residual justifies.
    updates: the next value of the tests' memory.
    """

    def __init__(self, position: Value, residual: Value, noise: Array, guard: Guard) -> None:
        """`residual` is that of the weights in use."""
        self.updates: dict[Value, Value] = {}
        self._guard = guard
        self._min_scatter = MIN_SCATTER * noise
        self._residual = _within_range(residual)
        self._last_residual = self._previous("(last residual)", self._residual)
        self._motion = position - self._running_mean("(centre)", position, 1, CENTRE_SAMPLES)[0]
        change = self._residual - self._last_residual
        scatter, long_run_scatter = self._noise(change)

        correlated = tt.where(scatter > 2 * self._min_scatter, self._follows_motion(change), 0)
        informative = tt.maximum(self._is_novel(position), tt.max(correlated))
        counter = learner_state("(idle samples)", 1, 0, guard.patience, guard.patience)
        idle = tt.where(informative, 0, tt.minimum(counter + 1, guard.patience))
        self.updates[counter] = idle
        self.excited, self.at_rest = idle < guard.burst, idle == guard.patience
        fractions = self._offset_fractions(long_run_scatter)
        self.offset_fraction = tt.where(self.excited, tt.max(fractions[-1]), tt.max(fractions))

    def rival_wins(self, residual: Value) -> Value:
        """Whether other weights, which leave this residual, have been shown to predict some output better.

        This is Page's cumulative sum of the log-likelihood ratio, on samples that neither has learned from.
        """
        residual = _within_range(residual)
        # Along a smooth path a learner also follows correlated noise. Whitening denies it the credit for that.
        pole = tt.where(tt.max(abs(self._motion)) > JUMP_DISTANCE, 0.0, self._guard.whitening)
        ours = self._residual - pole * self._last_residual
        theirs = residual - pole * self._previous("(rival's last residual)", residual)
        size = self._running_mean("(rival's mean error)", abs(theirs), 2, CONTEST_SAMPLES, FIRST_SCATTER)[1]
        precision = 1 / tt.maximum(np.sqrt(np.pi / 2) * size, self._min_scatter)
        ours, theirs = (tt.clip(error * precision, -MAX_SCORE, MAX_SCORE) for error in (ours, theirs))
        log_ratio = (ours * ours - theirs * theirs) / 2

        lead = learner_state("(lead)", residual.size, 0, WINNING_LEAD)
        total = tt.maximum(lead + tt.where(self.excited, log_ratio - HANDICAP, 0.0), 0.0)
        won = tt.max(total) > WINNING_LEAD
        self.updates[lead] = tt.where(tt.maximum(won, self.at_rest), 0.0, tt.minimum(total, WINNING_LEAD))

        streak = learner_state("(streak)", 1, 0, self._guard.streak)
        remaining = tt.where(won, self._guard.streak, tt.maximum(streak - 1, 0))
        self.updates[streak] = remaining
        return tt.minimum(remaining, self.excited)

    def _noise(self, change: Value) -> tuple[Value, Value]:
        """Its deviation from sample to sample, and that of the white noise whose means would vary as much as its own.

        An offset enters neither. For first-order noise the second is about its variance over the first.
        """
        level = learner_state("(mean residual)", change.size, -1, 1)
        floor = np.tile(self._min_scatter, 2)
        memory = learner_state("(scatter)", 2 * change.size, floor, 1, np.maximum(FIRST_SCATTER, floor))
        count = learner_state("(scatter's samples)", 1, FIRST_SAMPLES, SCATTER_SAMPLES, FIRST_SAMPLES)
        sizes = np.sqrt(np.pi / 2) * abs(tt.concatenate([change / np.sqrt(2), self._residual - level]))
        latest = tt.minimum(sizes, MAX_SCATTER_RISE * memory)
        first = count == FIRST_SAMPLES  # it has no difference, and sets the level
        weight = tt.where(first, 0.0, 1 / count)
        self.updates[level] = tt.where(first, self._residual, level + 2 * weight * (self._residual - level))
        self.updates[memory] = tt.clip(memory + weight * (latest - memory), floor, 1.0)
        self.updates[count] = tt.minimum(count + 1, SCATTER_SAMPLES)
        scatter, spread = memory.reshape(2, -1)[0], memory.reshape(2, -1)[1]
        return scatter, tt.clip(spread * tt.minimum(spread / scatter, MAX_CORRELATION), scatter, 1.0)

    def _is_novel(self, position: Value) -> Value:
        anchor = learner_state("(anchor)", position.size, -1, 1)
        novel = tt.max(abs(position - anchor)) > NOVEL_DISTANCE
        self.updates[anchor] = tt.where(novel, position, anchor)
        return novel

    def _follows_motion(self, change: Value) -> Value:
        """For each output, whether the inputs' motion, however small, predicts which way its residual changes."""
        rising = change > 0.0
        uphill = tt.where(rising[:, None], self._motion, -self._motion)
        gradient = self._running_mean("(slopes)", uphill, 2, GRADIENT_SAMPLES)[0]
        agrees = tt.where((gradient @ self._motion > 0.0) == rising, 1.0, -1.0)
        return self._running_mean("(agreement)", agrees, 1, GRADIENT_SAMPLES)[1] > GRADIENT_AGREEMENT

    def _offset_fractions(self, scatter: Value) -> Value:
        """Shaped [time scale, output]. A mean that needs long to show is removed as slowly."""
        score = tt.clip(self._residual / scatter, -MAX_SCORE, MAX_SCORE)
        scores = tt.broadcast_to(score, (len(OFFSET_SAMPLES), score.size))
        means = self._running_mean("(offsets)", scores, MAX_SCORE, OFFSET_SAMPLES)[1]
        thresholds = OFFSET_DEVIATIONS / np.sqrt(2 * OFFSET_SAMPLES - 1)
        rates: Array = OFFSET_SAMPLES[0] / OFFSET_SAMPLES
        return tt.clip((abs(means) / thresholds - 1) / OFFSET_TAPER, 0.0, 1.0) * rates

    def _previous(self, name: str, residual: Value) -> Value:
        previous = learner_state(name, residual.size, -1, 1)
        self.updates[previous] = residual
        return previous

    def _running_mean(
        self, name: str, value: Value, bound: float, samples: Array | int, initial: float = 0.0
    ) -> tuple[Value, Value]:
        """Before this sample, and with it."""
        memory = learner_state(name, value.size, -bound, bound, initial)
        before = memory.reshape(*value.shape)
        after = before + (value - before) / samples
        self.updates[memory] = after
        return before, after


def _within_range(residual: Value) -> Value:
    return tt.clip(residual, -1.0, 1.0)
