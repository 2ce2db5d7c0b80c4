"""The first loop of envelope protection: an observer whose error teaches the model's network."""

from __future__ import annotations

import math

from .... import codegen as tt
from ....codegen import Value
from ...memory import incremented, learner_state
from .model import ModelNetwork, leaky_update, normalised, nudge

LARGEST_ROW = 8.0  # in the network's units: the bound on a miss, and on what the history stack holds
LEAK = 0.02  # kappa, of the e-modification
SETTLING = 4.0  # time constants, before the filters have forgotten how they started
EDGE = 0.01  # of half a range
REPLAYED = 4  # recorded points that each update goes over
REPLAY_RATE = 1 / REPLAYED  # it converges below 2 / REPLAYED, however alike the points are
SPACING = 0.1  # between one recorded point's causes and the next's


class Observer:
    """With K = A + bandwidth I, the observer's error obeys e' = (plant - network) - bandwidth e.

    So `miss`, which is bandwidth e, is a filtered measure of what the network has yet to learn. The outputs' misses
    go through the same filter, so that one update serves every row.
    """

    def __init__(self, network: ModelNetwork, sample_time: float, bandwidth: float, history: int) -> None:
        self._network, self._sample_time, self._history = network, sample_time, history
        self._share = 1 - math.exp(-bandwidth * sample_time)  # of an error, that one sample removes
        model, n, largest = network.model, network.model.states, LARGEST_ROW * network.size
        self._settled = math.ceil(SETTLING / self._share)
        self._age = tt.state("(age)", low=0, high=self._settled)
        self.last_miss = tt.state("(miss)", model.rows, low=-largest, high=largest)
        low, high = model.box.at(slice(n)).widened(1.5)
        ahead, started = tt.state("(estimate)", n, low=low, high=high), tt.minimum(self._age, 1)

        # The trapezoidal rule: `ahead` holds the last sample's half of the step, and this sample adds its own.
        rows, states = network(model.point[model.causes]), model.point[:n]
        half_step = sample_time / 2 * rows[:n]
        error = tt.where(started, states - ahead - half_step, 0.0)
        misses = [self._share / sample_time * error]
        if model.rows > n:
            misses.append(self._filtered(self.last_miss[n:], model.point[n:-1] - rows[n:]))
        self.miss = tt.clip(tt.concatenate(misses), -largest, largest)
        # A sensor at the end of its range is not to be learned from, nor is what it leaves in the filters.
        sensed = model.box.at(slice(model.rows))
        clearance = tt.min(1 - abs((model.point[:-1] - sensed.middle) / sensed.radius))
        self.updates = {
            self._age: tt.minimum(self._age + 1, tt.clip(clearance * (self._settled / EDGE), 1, self._settled)),
            ahead: states - (1 - self._share) * error + half_step,
            self.last_miss: self.miss,
        }
        if history:
            self._raw = tt.concatenate([network.present, model.point[n:-1]])
            self._smooth = tt.state("(smoothed)", self._raw.size)
            self.updates[self._smooth] = tt.where(started, self._filtered(self._smooth, self._raw), self._raw)

    def _filtered(self, last: Value, now: Value) -> Value:
        return last + self._share * (now - last)

    def lesson(self, rate: float) -> dict[Value, Value]:
        """The updates that follow a step: the Lyapunov law, and with a history the same law on recorded points."""
        layer, trusted = self._network.layer, self._age > self._settled - 0.5
        # The gain falls where the features are large, which keeps the sampled law stable all over the ranges.
        gain = trusted * (rate * self._share) * tt.minimum(normalised(self._network.present), 1.0)
        push = gain * self.last_miss / self._network.size
        pushes, features, updates = push[None], self._network.present[None], dict[Value, Value]()
        if self._history:
            recalled, updates = self._recalled(self._latest(trusted))
            count = features.size
            replayed = tt.map_rows(lambda point: (point[count:-1] - layer(point[:count])) * point[-1], recalled)
            pushes, features = tt.concatenate([pushes, replayed]), tt.concatenate([features, recalled[:, :count]])
        return updates | {layer.weights: leaky_update(layer, nudge(pushes, features), LEAK * tt.sum(abs(push)))}

    def _latest(self, trusted: Value) -> Value:
        """Features, the rows that the plant gave for them, and the gain to learn them with.

        A rate cannot be measured without filtering. The rows are linear in the features, so filtering both alike keeps
        the pair exact.
        """
        network, count = self._network, self._network.present.size
        moved = self._share / (1 - self._share) * (self._raw - self._smooth)  # in the step that has just run
        midway = self._smooth - moved / 2
        rows = tt.concatenate([moved[: network.model.states] / self._sample_time, midway[count:]]) / network.size
        gain = trusted * REPLAY_RATE * normalised(midway[:count])
        return tt.concatenate([midway[:count], rows, gain.reshape(1)])

    def _recalled(self, latest: Value) -> tuple[Value, dict[Value, Value]]:
        """This call's share of the history stack, and the updates that keep the stack.

        The newest slot follows the plant, and is left behind once it is far enough from the one before. So a quiet
        plant forgets nothing, and one that has changed writes over its old points as it moves.
        """
        causes, turns = latest[: len(self._network.model.causes)], self._history // REPLAYED
        most = max(LARGEST_ROW, 2 * self._network.model.box.magnitude.max())
        stack = learner_state("(history)", self._history * latest.size, -most, most)
        anchor = learner_state("(last recorded)", causes.size, -most, most)
        slot = learner_state("(slot)", 1, 0, self._history - 1)
        turn = learner_state("(turn)", 1, 0, max(turns - 1, 1))
        far = (tt.sum(abs(causes - anchor)) > SPACING) * (latest[-1] > 0)
        updates = {
            stack: tt.with_row(stack.reshape(self._history, -1), slot[0], latest),
            anchor: tt.where(far, causes, anchor),
            slot: tt.where(far, incremented(slot, self._history), slot),
            turn: incremented(turn, turns),
        }
        return tt.row(stack.reshape(turns, REPLAYED, -1), turn[0]), updates
