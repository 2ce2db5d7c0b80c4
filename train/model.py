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

from .dataset import Array, Indices
from .segments import Segments

Step = Callable[[int, Array], Array]


class Dynamics(Protocol):
    """A step returns the proposed state and the output side by side, for a batch of states."""

    @property
    def chunk_elements(self) -> int:
        """How much of the Jacobian to compute at a time, which bounds the memory."""

    def start(self, inputs: Array, measured: Array) -> Array:
        """A guess at the state from one sample."""

    def stepper(self, weights: Array, inputs: Array) -> Step:
        """The step as a function of time and state, given the delayed inputs at all times."""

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
        low, high = self.state_limits
        size = len(low)
        step = self.dynamics.stepper(self.weights, segments.data.delayed_inputs(segments.rows, self.taps))
        states = np.empty((len(measured) + 1, measured.shape[1], size))
        unclipped = np.empty((*measured.shape[:2], size + measured.shape[2]))
        first = self.dynamics.start(segments.data.inputs.values[segments.rows[0]], measured[0])
        state = states[0] = np.clip(first, low, high)
        priming = int(segments.primed.sum(axis=0).max())
        for time in range(len(measured)):
            result = step(time, state)
            if time < priming:
                result[:, :size] += (segments.primed[time, :, None] * (measured[time] - result[:, size:])) @ gain
            unclipped[time] = result
            state = np.minimum(np.maximum(result[:, :size], low), high, out=states[time + 1])
        return Run(states[:-1], unclipped, np.clip(unclipped[..., size:], *self.output_limits))


def assemble(
    dynamics: Dynamics, weights: Array, spread: Array, gain: Array, taps: Indices, limits: tuple[Array, Array]
) -> Model:
    """A model anchored where it starts. `limits` holds those of the state and those of the output."""
    parameters = np.concatenate([weights, gain.ravel()])
    gain_spread = np.broadcast_to(np.maximum(np.abs(gain).max(axis=0), 0.1), gain.shape)
    return Model(dynamics, taps, *limits, parameters, parameters, np.concatenate([spread, gain_spread.ravel()]))


def linearise(dynamics: Dynamics, weights: Array, state: Array, inputs: Array, outputs: int) -> tuple[Array, Array]:
    """The Jacobians of the next state and of the output to the state, at one point."""
    width = len(state) + outputs
    unused = np.empty((1, width, len(weights)))
    (jacobian,) = dynamics.pull_back(weights, state[None], inputs[None], np.eye(width)[None], unused)
    return jacobian[: len(state)], jacobian[len(state) :]


def kalman_gain(transition: Array, readout: Array, process_noise: Array, sensor_noise: Array) -> Array:
    """The predictor gain, outputs by states. A bounded recursion also copes with states that cannot be observed."""
    covariance = process_noise
    for _ in range(100):
        innovation = readout @ covariance @ readout.T + sensor_noise
        gain = np.linalg.lstsq(innovation, readout @ covariance @ transition.T)[0].astype(np.float64)
        closed = transition - gain.T @ readout
        covariance = closed @ covariance @ closed.T + gain.T @ sensor_noise @ gain + process_noise
    return gain
