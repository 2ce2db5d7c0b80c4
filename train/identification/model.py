"""The form that every fitted model shares, in standardised units:

    proposed state, output = dynamics(state, delayed inputs)
    next state = clip(proposed state + gain (measured - output))

The correction by the observer's gain applies only while priming. The clip is why a model cannot diverge.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from .dataset import Array, Dataset, Indices
from .segments import Segments

Step = Callable[[int, Array, Array], object]


class Dynamics(Protocol):
    """A step gives the proposed state and the output side by side, for a batch of states."""

    @property
    def chunk_elements(self) -> int:
        """How much of the Jacobian to compute at a time, which bounds the memory."""

    def start(self, inputs: Array, measured: Array) -> Array:
        """A guess at the state from one sample."""

    def stepper(self, weights: Array, inputs: Array) -> Step:
        """The step as a function of time, state and where its result goes, given the delayed inputs at all times."""

    def pull_back(self, weights: Array, states: Array, inputs: Array, mix: Array, by_weight: Array) -> Array:
        """For each sample, its `mix` matrix times the step's Jacobian to the state. Fills `by_weight` likewise."""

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

    Weight decay pulls each parameter towards `anchor`, in units of `spread`, which is infinite for a free one.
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

    def run(self, segments: Segments) -> Run:
        measured, gain = segments.measured, self.gain
        (length, batch, outputs), size = measured.shape, gain.shape[1]
        # The loop's time is all overhead, which is least on arrays of one shape whose columns are contiguous.
        low, high = (np.asfortranarray(np.tile(side, (batch, 1))) for side in self.state_limits)
        step = self.dynamics.stepper(self.weights, segments.data.delayed_inputs(segments.rows, self.taps))
        states, unclipped = (np.empty((length + 1, width, batch)).mT for width in (size, size + outputs))
        first = self.dynamics.start(segments.data.inputs.values[segments.rows[0]], measured[0])
        state = states[0] = np.clip(first, low, high)
        priming = int(segments.primed.sum(axis=0).max())
        rows = zip(range(length), unclipped, unclipped[..., :size], states[1:], strict=False)
        for time, result, proposed, next_state in rows:
            step(time, state, result)
            if time < priming:
                proposed[...] += (segments.primed[time, :, None] * (measured[time] - result[:, size:])).dot(gain)
            state = np.minimum(np.maximum(proposed, low, out=next_state), high, out=next_state)
        return Run(states[:-1], unclipped[:-1], np.clip(unclipped[:-1, :, size:], *self.output_limits))


def assemble(
    dynamics: Dynamics, weights: Array, spread: Array, gain: Array, taps: Indices, limits: tuple[Array, Array]
) -> Model:
    """A model anchored where it starts. `limits` holds those of the state and those of the output."""
    parameters = np.concatenate([weights, gain.ravel()])
    gain_spread = np.broadcast_to(np.maximum(np.abs(gain).max(axis=0), 0.1), gain.shape)
    return Model(dynamics, taps, *limits, parameters, parameters, np.concatenate([spread, gain_spread.ravel()]))


def linearise(model: Model, data: Dataset) -> tuple[Array, Array]:
    """The Jacobians of the next state and of the output to the state, at the mean of the data."""
    outputs, size = model.gain.shape
    state = model.dynamics.start(np.zeros((1, len(data.inputs))), np.zeros((1, outputs)))
    inputs = np.zeros((1, len(model.taps)))
    unused = np.empty((1, size + outputs, len(model.weights)))
    (jacobian,) = model.dynamics.pull_back(model.weights, state, inputs, np.eye(size + outputs)[None], unused)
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
