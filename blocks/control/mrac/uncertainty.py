"""Learns on the device how a plant differs from its model, as the command that would explain the difference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .... import codegen as tt
from ....codegen import AdaptiveLayer, Entry, InputError, Interval, Value
from ...learning.base import learning_updates
from ...learning.ekf import Ekf, check_drift
from ...learning.trainable import Learnable
from ...memory import learner_state

MAX_EFFECT = 2.0  # of its modelled effect, that the actuator is believed to have
PRIOR_STD = 0.25  # of each weight before learning; the features are in units of half the actuator's travel
BOUND = 4.0  # values are scaled for a quarter of a weight's bound, and that must cover the loss of all effect


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """dead_zone: a smaller error, as a fraction of half the actuator's travel, causes no update.
    drift: how far a weight may wander in one sample, as a fraction of its prior deviation.
    smoothing: the pole of a low-pass filter on both sides of the regression.
    units: tanh units spread along the tracked state, for a difference that is not linear in it.
    least_effect: the least of its modelled effect that the actuator is believed to have.
    """

    dead_zone: float = 0.001
    drift: float = 0.002
    smoothing: float = 0.8
    units: int = 4
    least_effect: float = 0.25

    def __post_init__(self) -> None:
        check_drift(self.drift)
        if not 0.1 <= self.least_effect <= 1:
            raise InputError(f"least_effect is {self.least_effect:g}. Use from 0.1 to 1.")
        if not (0 < self.dead_zone < 1 and 0 <= self.smoothing < 1 and 1 <= self.units <= 32):
            raise InputError("adaptation needs a dead zone and a smoothing between 0 and 1, and 1 to 32 units.")


class Mismatch:
    """The plant at `position` moves as its model does at effect * position + offset(state).

    One layer on the state, the position and the tanh units gives both. Its weights start at zero.
    """

    def __init__(self, states: Interval, travel: Interval, settings: Adaptation) -> None:
        self._states, self._settings = states, settings
        self._middle, self._size = float(travel.middle[0]), float(travel.radius[0])
        count = len(states.low) + settings.units + 2
        self._layer = AdaptiveLayer("mismatch", np.zeros((1, count)), prior_std=PRIOR_STD, bound=BOUND)

    def estimate(self, state: Value) -> tuple[Value, Value]:
        """The effect and the offset."""
        with tt.named("mismatch"):
            centred, deflected = (
                self._layer(self._features(state, tt.lift([deflection]))) for deflection in (0.0, 1.0)
            )
            effect = tt.clip(1.0 + (deflected - centred), self._settings.least_effect, MAX_EFFECT)[0]
            return effect, self._size * centred[0] + (1.0 - effect) * self._middle

    def learning(self, inputs: Sequence[Value], state: Value, position: Value, unexplained: Value) -> Entry:
        """`unexplained` is the further command that would have made the model move as the plant did."""
        settings = self._settings
        with tt.named("residual"):
            scaled_residual = unexplained / self._size
            deflection = (position - self._middle) / self._size
            sample = tt.concatenate([self._features(state, deflection), tt.clip(scaled_residual, -2.0, 2.0).reshape(1)])
            # The filter keeps differenced noise from passing for signal. Any blend of true samples is a true sample.
            kept = learner_state("(smoothed)", sample.size, -2, 2)
            smoothed = kept + (1 - settings.smoothing) * (sample - kept)

        layer = self._layer
        output_range = Interval(np.array([-2.0]), np.array([2.0]))
        network = Learnable(inputs, layer(smoothed[:-1]), output_range, [layer], [layer.weights])
        with tt.named("dead zone"):
            residual = smoothed[-1:] - layer(smoothed[:-1])
            target = smoothed[-1:] - tt.clip(residual, -settings.dead_zone, settings.dead_zone)
        learner = Ekf(noise=2 * settings.dead_zone, drift=settings.drift)
        updates, outlier = learning_updates(network, target, learner, guard=None)
        return tt.entry(inputs, updates=updates | {kept: smoothed}, outlier=outlier)

    def _features(self, state: Value, deflection: Value) -> Value:
        """`deflection` is the actuator's position, from -1 to 1 over its travel."""
        scaled = (state - self._states.middle) / self._states.radius
        units = self._settings.units
        hidden = tt.tanh(units * (scaled[0] - np.linspace(-1, 1, units + 2)[1:-1])) / units
        return tt.concatenate([scaled, hidden, deflection])
