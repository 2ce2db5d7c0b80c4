"""The form that every fitted model shares, in standardised units:

    proposed state, output = dynamics(state, delayed inputs)
    next state = clip(proposed state + gain (measured - output))

The correction by the observer's gain applies only while priming. The clip is why a model cannot diverge.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from .dataset import Array, Dataset, Indices
from .segments import Mask, Segments

_NUDGE = 1e-6


class Dynamics(Protocol):
    """A step gives the proposed state and the output side by side, for a batch of states."""

    def start(self, inputs: Array, measured: Array) -> Array:
        """A guess at the state from one sample."""

    def step(self, weights: Array, states: Array, inputs: Array) -> Array: ...

    def run(self, model: "Model", segments: Segments, states: Array, unclipped: Array) -> None:
        """Fills `unclipped`, and `states` from its first row on."""

    def differentiate(self, model: "Model", segments: Segments, run: "Run", jacobian: Array) -> None:
        """Fills the derivatives of the outputs, [tracked row, output, free parameter]."""

    def module(self, weights: Array) -> "Cell":
        """The same step in PyTorch, for export."""


class Cell(torch.nn.Module):
    """One step in PyTorch: `forward(state, inputs)` gives the proposed state and the output."""

    def start(self, inputs: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Run(NamedTuple):
    states: Array
    unclipped: Array  # proposed state and output at each step
    outputs: Array


@dataclass(frozen=True, eq=False)
class Model:
    """`parameters` holds the weights of the dynamics, then the observer's gain.

    Weight decay pulls each parameter towards `anchor`, in units of `spread`, which is infinite for one that it
    leaves alone. A spread of zero holds a parameter fixed.
    """

    dynamics: Dynamics
    taps: Indices  # (delay, input) for each column of the delayed inputs
    state_limits: Array
    output_limits: Array
    parameters: Array
    anchor: Array
    spread: Array
    work: float = 0.0  # spent on training it so far, in about seconds of one core

    @property
    def gain(self) -> Array:
        states, outputs = self.state_limits.shape[1], self.output_limits.shape[1]
        return self.parameters[-states * outputs :].reshape(outputs, states)

    @property
    def weights(self) -> Array:
        return self.parameters[: -self.gain.size]

    @property
    def free(self) -> Mask:
        return self.spread > 0

    def run(self, segments: Segments) -> Run:
        (length, batch, outputs), size = segments.measured.shape, self.gain.shape[1]
        states, unclipped = np.empty((length + 1, batch, size)), np.empty((length, batch, size + outputs))
        first = self.dynamics.start(segments.data.inputs.values[segments.rows[0]], segments.measured[0])
        states[0] = np.clip(first, *self.state_limits)
        self.dynamics.run(self, segments, states, unclipped)
        return Run(states[:-1], unclipped, np.clip(unclipped[..., size:], *self.output_limits))

    def within_limits(self, run: Run) -> Mask:
        low, high = np.hstack([self.state_limits, self.output_limits])
        return np.asarray((run.unclipped > low) & (run.unclipped < high))

    def innovations(self, segments: Segments, run: Run) -> Array:
        return np.asarray(segments.primed[..., None] * (segments.measured - run.unclipped[..., -len(self.gain) :]))


def assemble(
    dynamics: Dynamics, weights: Array, spread: Array, gain: Array, taps: Indices, limits: tuple[Array, Array]
) -> Model:
    """A model anchored where it starts. `limits` holds those of the state and those of the output."""
    parameters = np.concatenate([weights, gain.ravel()])
    gain_spread = np.broadcast_to(np.maximum(np.abs(gain).max(axis=0), 0.1), gain.shape)
    return Model(dynamics, taps, *limits, parameters, parameters, np.concatenate([spread, gain_spread.ravel()]))


def slopes(model: Model, states: Array, inputs: Array) -> Array:
    """The Jacobians of the next state and the output to the state, [sample, row, state]."""
    samples, size = states.shape
    nudged = states[:, None, None] + _NUDGE * np.array([np.eye(size), -np.eye(size)])
    results = model.dynamics.step(model.weights, nudged.reshape(-1, size), np.repeat(inputs, 2 * size, axis=0))
    above, below = results.reshape(samples, 2, size, -1).swapaxes(0, 1)
    return np.asarray((above - below).mT / (2 * _NUDGE))


def linearise(model: Model, data: Dataset) -> tuple[Array, Array]:
    """The Jacobians of the next state and of the output to the state, at the mean of the data."""
    outputs, size = model.gain.shape
    state = model.dynamics.start(np.zeros((1, len(data.inputs))), np.zeros((1, outputs)))
    (jacobian,) = slopes(model, state, np.zeros((1, len(model.taps))))
    return jacobian[:size], jacobian[size:]


def poles(model: Model, data: Dataset) -> NDArray[np.complex128]:
    return np.linalg.eigvals(np.nan_to_num(linearise(model, data)[0])).astype(np.complex128)


def kalman_gain(transition: Array, readout: Array, process_noise: Array, sensor_noise: Array) -> Array:
    """The predictor gain, outputs by states. A bounded recursion also copes with states that cannot be observed."""
    covariance = process_noise
    for _ in range(100):
        innovation = readout @ covariance @ readout.T + sensor_noise
        gain = np.linalg.lstsq(innovation, readout @ covariance @ transition.T)[0].astype(np.float64)
        closed = transition - gain.T @ readout
        covariance = closed @ covariance @ closed.T + gain.T @ sensor_noise @ gain + process_noise
    return gain
