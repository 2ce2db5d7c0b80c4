"""NARX and neural state-space models. Both are one tanh layer beside a linear bypass, wired differently.

The search trains hundreds of these, so their step and its Jacobians are written out in NumPy.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from .dataset import Array
from .model import Cell, Model, Step
from .segments import Segments
from .simulation_error import influence
from .torch_layers import dense


class Prior(NamedTuple):
    """How new units start, and how far weight decay lets them move."""

    sharpness: float  # the spread of a unit's sum, for standardised features
    hidden_freedom: float  # in sharpnesses
    readout_freedom: float  # in changes that move the outputs by their own size


SHARP = Prior(1.5, 0.5, 2.0)  # for kinks, friction and overflow
SMOOTH = Prior(0.7, 1.0, 10.0)  # for gentle curves, which it also extrapolates better


class Wiring(torch.nn.Module):
    """A fixed linear map from the state and the network's result to the proposed state and the output."""

    states: int
    results: int


class NarxWiring(Wiring):
    """The state is the last output and its latest differences, and the network gives the next difference.

    That holds what a delay line of outputs holds, but a slow plant keeps its precision in fixed point.
    """

    def __init__(self, order: int, typical_change: Array) -> None:
        super().__init__()
        self.results = len(typical_change)
        self.states = order * self.results
        self.typical_change = torch.nn.Buffer(torch.tensor(typical_change))

    def forward(self, state: torch.Tensor, change: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = state[:, : self.results] + self.typical_change * change
        line = [output, change, state[:, self.results : -self.results]]
        return torch.cat(line[: self.states // self.results], dim=1), output


class StateSpaceWiring(Wiring):
    """The network gives the change of each state, and the output."""

    def __init__(self, states: int, outputs: int) -> None:
        super().__init__()
        self.states, self.results = states, states + outputs

    def forward(self, state: torch.Tensor, result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return state + result[:, : self.states], result[:, self.states :]


class Layers(NamedTuple):
    """`bypass` and `hidden` have a row for each state, each delayed input and the bias."""

    bypass: Array
    hidden: Array
    readout: Array


@dataclass(frozen=True, eq=False)
class Network:
    wiring: Wiring
    taps: int
    units: int
    first_state: Array  # from one sample's inputs and outputs
    chunk_elements = 200_000  # stays in cache

    def layers(self, weights: Array) -> Layers:
        rows = self.wiring.states + self.taps + 1
        results = self.wiring.results
        bypass, hidden, readout = np.split(weights, [rows * results, rows * (results + self.units)])
        return Layers(bypass.reshape(rows, results), hidden.reshape(rows, self.units), readout.reshape(-1, results))

    def start(self, inputs: Array, measured: Array) -> Array:
        return np.hstack([inputs, measured]) @ self.first_state

    def stepper(self, weights: Array, inputs: Array) -> Step:
        bypass, hidden, readout = self.layers(weights)
        carry, spread = self._wiring_matrices
        size, width = carry.shape
        joined = np.hstack([bypass @ spread, hidden])
        readout = readout @ spread
        joined[:size, :width] += carry
        to_units = joined[:, width:].T.copy()
        to_result = np.vstack([joined[:, :width], readout]).T.copy()
        # One column for each segment: its state, its inputs, a one and its activations.
        values = np.ones((to_result.shape[1], inputs.shape[1]))
        own_state, own_inputs = values[:size].T, values[size : len(joined) - 1].T
        features, activations = values[: len(joined)], values[len(joined) :]

        def step(time: int, state: Array, result: Array) -> None:
            own_state[...], own_inputs[...] = state, inputs[time]
            if self.units:
                np.tanh(to_units.dot(features), activations)
            to_result.dot(values, result.T)

        return step

    def pull_back(self, weights: Array, states: Array, inputs: Array, mix: Array, by_weight: Array) -> Array:
        bypass, hidden, readout = self.layers(weights)
        carry, spread = self._wiring_matrices
        samples, width, _ = mix.shape
        size = len(carry)
        features = np.hstack([states, inputs, np.ones((samples, 1))])
        activations = np.tanh(features @ hidden)
        mix = mix.reshape(-1, width)
        by_result = mix @ spread.T
        by_unit = (by_result @ readout.T) * np.repeat(1 - activations**2, width, axis=0)
        # Each weight's derivative is that of the sum it feeds, times the value it multiplies.
        feeds, multiplies = self._connections
        np.matmul(np.hstack([by_result, by_unit]), feeds, out=by_weight.reshape(len(mix), -1, copy=False))
        by_weight *= (np.hstack([features, activations]) @ multiplies)[:, None]
        by_state: Array = mix @ carry.T + by_result @ bypass[:size].T + by_unit @ hidden[:size].T
        return by_state.reshape(samples, width, size)

    def module(self, weights: Array) -> Cell:
        return _NetworkCell(self, self.layers(weights))

    @cached_property
    def _wiring_matrices(self) -> tuple[Array, Array]:
        size = self.wiring.states
        identity = torch.eye(size + self.wiring.results, dtype=torch.float64)
        matrix = torch.cat(self.wiring(identity[:, :size], identity[:, size:]), dim=1).numpy()
        return matrix[:size], matrix[size:]

    @cached_property
    def _connections(self) -> tuple[Array, Array]:
        """One-hot matrices that give each weight its sum and its value; multiplying by them beats indexing."""
        rows = self.wiring.states + self.taps + 1
        results = self.wiring.results
        features, activations = range(rows), range(rows, rows + self.units)
        sums, units = range(results), range(results, results + self.units)
        values, fed = zip(*product(features, sums), *product(features, units), *product(activations, sums), strict=True)
        return np.eye(units.stop)[:, list(fed)], np.eye(activations.stop)[:, list(values)]


def add_units(linear: Model, units: int, prior: Prior, segments: Segments, random: np.random.Generator) -> Model:
    """The same model with a tanh layer whose readout is zero.

    Decay holds the hidden weights near their random start, not near zero, so strong decay does not kill a unit.
    """
    assert isinstance(linear.dynamics, Network)
    network = replace(linear.dynamics, units=units)
    rows, results = linear.dynamics.layers(linear.weights).bypass.shape
    hidden_spread = prior.sharpness * np.vstack([np.full((rows - 1, units), (rows - 1) ** -0.5), np.ones(units)])
    hidden = hidden_spread * random.standard_normal((rows, units))

    def insert(old: Array, hidden: Array, readout: Array) -> Array:
        return np.insert(old, len(linear.weights), np.concatenate([hidden.ravel(), readout.ravel()]))

    silent = np.zeros((units, results))
    model = replace(linear, dynamics=network, parameters=insert(linear.parameters, hidden, silent), work=0.0)
    # One spread of the readout should move the free run by about the outputs' own size, however slow the plant.
    readout_spread = network.layers(influence(model, segments)).readout.sum(axis=0) ** -0.5
    return replace(
        model,
        anchor=insert(linear.anchor, hidden, silent),
        spread=insert(
            linear.spread, prior.hidden_freedom * hidden_spread, silent + prior.readout_freedom * readout_spread
        ),
    )


def weights_per_unit(linear: Model) -> int:
    assert isinstance(linear.dynamics, Network)
    return sum(linear.dynamics.layers(linear.weights).bypass.shape)


class _NetworkCell(Cell):
    def __init__(self, network: Network, layers: Layers) -> None:
        super().__init__()
        self.wiring = network.wiring
        self.first_state = dense(network.first_state)
        self.bypass = dense(layers.bypass[:-1], layers.bypass[-1])
        self.hidden = dense(layers.hidden[:-1], layers.hidden[-1]) if network.units else None
        self.readout = dense(layers.readout) if network.units else None

    def start(self, inputs: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
        return self.first_state.forward(torch.cat([inputs, measured], dim=1))

    def forward(self, state: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = torch.cat([state, inputs], dim=1)
        result = self.bypass(features)
        if self.hidden is not None and self.readout is not None:
            result = result + self.readout(torch.tanh(self.hidden(features)))
        proposed, output = self.wiring(state, result)
        return proposed, output
