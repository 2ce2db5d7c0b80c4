"""NARX and neural state-space models. Both are one tanh layer beside a linear bypass, wired differently."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from .dataset import Array
from .model import Cell, Model, Run
from .network_loops import differentiate_network, run_network
from .segments import Mask, Segments
from .simulation_error import natural_spread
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

    def layers(self, weights: Array) -> Layers:
        rows = self.wiring.states + self.taps + 1
        results = self.wiring.results
        bypass, hidden, readout = np.split(weights, [rows * results, rows * (results + self.units)])
        return Layers(bypass.reshape(rows, results), hidden.reshape(rows, self.units), readout.reshape(-1, results))

    def start(self, inputs: Array, measured: Array) -> Array:
        return np.hstack([inputs, measured]) @ self.first_state

    def step(self, weights: Array, states: Array, inputs: Array) -> Array:
        features = np.hstack([states, inputs, np.ones((len(states), 1))])
        activations = np.tanh(features @ self.layers(weights).hidden)
        return np.asarray(np.hstack([features, activations]) @ self._joined(weights))

    def run(self, model: Model, segments: Segments, states: Array, unclipped: Array) -> None:
        matrices = self.layers(model.weights).hidden, self._joined(model.weights), model.gain, model.state_limits.copy()
        run_network(*matrices, segments.inputs(model.taps), segments.measured, segments.primed, states, unclipped)

    def differentiate(self, model: Model, segments: Segments, run: Run, jacobian: Array) -> None:
        differentiate_network(
            tuple(self.layers(model.weights)),
            self._wiring_matrices,
            model.gain,
            np.where(model.free, np.cumsum(model.free) - 1, model.free.sum()).astype(np.uint32),
            run.states,
            segments.inputs(model.taps),
            model.innovations(segments, run),
            segments.primed,
            model.within_limits(run),
            segments.tracked_slots,
            jacobian,
        )

    def module(self, weights: Array) -> Cell:
        return _NetworkCell(self, self.layers(weights))

    @cached_property
    def _wiring_matrices(self) -> tuple[Array, Array]:
        size = self.wiring.states
        identity = torch.eye(size + self.wiring.results, dtype=torch.float64)
        matrix = torch.cat(self.wiring(identity[:, :size], identity[:, size:]), dim=1).numpy()
        return matrix[:size], matrix[size:]

    def _joined(self, weights: Array) -> Array:
        """From the features and the activations to the proposed state and the output."""
        bypass, _, readout = self.layers(weights)
        carry, spread = self._wiring_matrices
        joined = np.vstack([bypass, readout]) @ spread
        joined[: len(carry)] += carry
        return joined


def network_of(model: Model) -> Network:
    assert isinstance(model.dynamics, Network)
    return model.dynamics


def add_units(model: Model, units: int, prior: Prior, segments: Segments, random: np.random.Generator) -> Model:
    """The same model with random tanh units whose readout is zero."""
    rows = len(network_of(model).layers(model.weights).bypass)
    deviation = prior.sharpness * np.vstack([np.full((rows - 1, units), (rows - 1) ** -0.5), np.ones(units)])
    hidden = deviation * random.standard_normal((rows, units))
    return with_units(model, hidden, prior.hidden_freedom * deviation, prior.readout_freedom, segments)


def with_units(model: Model, hidden: Array, hidden_spread: Array, readout_freedom: float, segments: Segments) -> Model:
    """The same model with these further units, silent as yet. They do not see an integrator's state.

    Decay holds the hidden weights near their start, not near zero, so strong decay does not kill a unit.
    """
    old = network_of(model)
    network = replace(old, units=old.units + hidden.shape[1])
    seen = seen_features(model)[:, None]
    silent = np.zeros((hidden.shape[1], old.wiring.results))

    def extended(values: Array, hidden: Array, readout: Array) -> Array:
        weights, gain = np.split(values, [len(model.weights)])
        layers = old.layers(weights)
        return np.concatenate(
            [layers.bypass, np.hstack([layers.hidden, seen * hidden]), layers.readout, readout, gain], axis=None
        )

    wider = replace(
        model,
        dynamics=network,
        parameters=extended(model.parameters, hidden, silent),
        anchor=extended(model.anchor, hidden, silent),
        spread=extended(np.zeros_like(model.spread), 0 * hidden, silent + 1),
    )
    # One spread of the readout should move the free run by about the outputs' own size, however slow the plant.
    readout_spread = np.sum(network.layers(natural_spread(wider, segments)).readout[old.units :] ** -2, axis=0) ** -0.5
    return replace(wider, spread=extended(model.spread, hidden_spread, silent + readout_freedom * readout_spread))


def seen_features(model: Model) -> Mask:
    """Which of the states, the delayed inputs and the bias the dynamics depend on: all but those that integrate."""
    return network_of(model).layers(model.spread[: len(model.weights)]).bypass[:, 0] > 0


def weights_per_unit(linear: Model) -> int:
    return sum(network_of(linear).layers(linear.weights).bypass.shape)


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
