"""The observer's disturbance model and its gains.

There is one constant offset o for each measured output, which is what a loop needs to have no steady error:
x' = f(x, u) + on_state o and y = h(x, u) + on_outputs o. An output that is fed back has its offset in its own step.
The others have loads on the commands, and a bias on whatever those cannot explain.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ....codegen import Array
from .linear import Linear, kalman_gain
from .problem import Problem

MIN_EFFECT = 0.02  # of a load on the scaled outputs
MARGINAL = 1e-4  # how far inside the unit circle a pole counts as an integrator's
SETTLED_GAIN = 0.999  # the most of an innovation that a Kalman filter is asked to take
MAX_DRIFT = 0.25  # in one step, of the radius of a fed-back input


class Correction(NamedTuple):
    """(x, o) += gain @ (the measured less the predicted y[rows])."""

    rows: Array
    gain: Array


class Observer:
    """All is scaled. The offsets are those of the fed-back outputs, in the order of x, and then the sensed ones."""

    def __init__(self, problem: Problem, model: Linear) -> None:
        assert problem.signal.range
        self._problem = problem
        self._fed = fed = len(problem.fed_back)
        count, states, sensed = problem.command.size, len(model.a), len(problem.sensed)
        a, b, c, d = model.part(count, problem.sensed)
        self._hidden = hidden = Linear(a[fed:, fed:], b[fed:], c[:, fed:], d)
        steady = hidden.c @ np.linalg.solve((1 + MARGINAL) * np.eye(states - fed) - hidden.a, hidden.b) + d
        outputs, effects, commands = np.linalg.svd(steady)
        # What a model learns would make a load's effect, and so the gains, wrong.
        plain = problem.learns and hidden.growth < 1 - MARGINAL
        rank = 0 if plain else int(np.sum(effects > MIN_EFFECT))
        loads = np.pad(commands[:rank].T, ((0, 0), (0, sensed - rank)))
        biases = np.pad(outputs[:, rank:], ((0, 0), (rank, 0))) if rank else np.eye(sensed)

        self.on_state, self.on_outputs = np.zeros((states, fed + sensed)), np.zeros((len(model.c), fed + sensed))
        self.on_state[:fed, :fed] = np.eye(fed)
        self.on_state[fed:, fed:] = hidden.b @ loads
        self.on_outputs[problem.sensed, fed:] = d @ loads + biases
        widest = np.max(problem.signal.range.radius / problem.unit)
        self.bound = np.repeat([MAX_DRIFT, 2 * max(widest, 2)], [fed, sensed])
        self._to_state = 1 / model.c[problem.fed_back, np.arange(fed)]
        self._transition = np.block(
            [[hidden.a, self.on_state[fed:, fed:]], [np.eye(sensed, states - fed + sensed, states - fed)]]
        )
        self._readout = np.hstack([hidden.c, self.on_outputs[problem.sensed, fed:]])

    def _placed(self, gain: Array) -> Array:
        """Rows for the hidden states and the sensed offsets, among those of all of x and o."""
        zeros, count = np.zeros((self._fed, gain.shape[1])), len(self._hidden.a)
        return np.vstack([zeros, gain[:count], zeros, gain[count:]])

    def corrections(self, offset_gain: float, measurement_gain: float) -> tuple[Correction, Correction]:
        """From the outputs that are fed back, and then from the sensed ones."""
        problem, (states, offsets) = self._problem, self.on_state.shape
        direct = np.vstack([measurement_gain * np.eye(states, self._fed), offset_gain * np.eye(offsets, self._fed)])
        filtered = (
            self._placed(self._kalman_gain(offset_gain, measurement_gain)) if len(problem.sensed) else direct[:, :0]
        )
        return Correction(problem.fed_back, direct * self._to_state), Correction(problem.sensed, filtered)

    def _kalman_gain(self, offset_gain: float, measurement_gain: float) -> Array:
        """The filter expects passing loads, and a drift of the offsets that is `offset_gain` of their size.

        They are so large that it takes `measurement_gain` of the innovation that it would leave if there were none.
        With no loads, that fraction is `offset_gain`.
        """
        from scipy.optimize import brentq  # here, since every compile imports the blocks

        c, count = self._readout, len(self._hidden.a)
        noise = self._problem.noise[self._problem.sensed]
        variances = np.diag(np.maximum(noise / noise.max(), 0.1) ** 2)
        pushes = self._transition[:count, count:]
        rate = -np.log1p(-min(measurement_gain if pushes.any() else offset_gain, SETTLED_GAIN))

        def gain(drift: Array) -> Array:
            return kalman_gain(self._transition, c, drift + 1e-12 * np.diag(np.arange(len(drift)) < count), variances)

        def taken(gain: Array) -> float:
            return float(-np.linalg.slogdet(np.eye(len(c)) - c @ gain)[1] / len(c))

        best = gain(0 * self._transition)
        if rate:
            drift, wanted = offset_gain**2 * np.eye(len(self._transition)), taken(best) + rate
            drift[:count, :count] = pushes @ pushes.T

            def excess(size: float) -> float:
                return float(taken(gain(10**size * drift)) - wanted)

            low, high = -12, 10
            size = high if excess(high) < 0 else low if excess(low) > 0 else brentq(excess, low, high, xtol=1e-3)
            best = gain(10**size * drift)
        return np.where(np.abs(best) > 1e-8, best, 0)

    @property
    def start(self) -> Array:
        """What puts (x, o) at rest, given the sensed innovation and the command less the one that holds x."""
        _, b, c, d = self._hidden
        count = len(b)
        rows = np.vstack([self._transition[:count] - np.eye(count, len(self._transition)), self._readout])
        wanted = np.block([[np.zeros((count, len(c))), -b], [np.eye(len(c)), np.zeros_like(d)]])
        return self._placed(np.linalg.lstsq(rows, wanted, rcond=1e-9)[0])
