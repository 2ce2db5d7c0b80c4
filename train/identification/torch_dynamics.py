"""Training any PyTorch cell with the same optimiser as the built-in networks."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch.func import functional_call, vjp, vmap
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from .cross_validation import STAGE_ITERATIONS, Fold, Stage, relax
from .dataset import Array, Dataset
from .model import Cell, Model, Step, assemble, kalman_gain, linearise
from .simulation_error import train

_LEAD_IN_DECAY = 1e-2
# Short segments are cheap, and settle the shape before long ones are tried.
_FIRST_ITERATIONS, _LEAD_IN_ITERATIONS = 8, 35
_MIN_EFFORT = 1 / 3


class TorchDynamics:
    """Jacobians by automatic differentiation, to every parameter of the cell that requires a gradient."""

    chunk_elements = 2_000_000  # each call has a large overhead

    def __init__(self, cell: Cell) -> None:
        self._cell = deepcopy(cell).double()
        self._trained = {name: value for name, value in self._cell.named_parameters() if value.requires_grad}

    @property
    def initial_weights(self) -> Array:
        return parameters_to_vector(self._trained.values()).detach().numpy().copy()

    def per_weight(self, values: dict[str, float]) -> Array:
        """Spreads a value given per named parameter over its weights; unnamed ones get infinity."""
        return np.concatenate([np.full(p.numel(), values.get(name, np.inf)) for name, p in self._trained.items()])

    def start(self, inputs: Array, measured: Array) -> Array:
        with torch.inference_mode():
            return self._cell.start(torch.from_numpy(inputs), torch.from_numpy(measured)).numpy()

    def stepper(self, weights: Array, inputs: Array) -> Step:
        cell = self.module(weights)

        @torch.inference_mode()
        def step(time: int, state: Array, result: Array) -> None:
            result[:] = torch.cat(cell(torch.from_numpy(state), torch.from_numpy(inputs[time])), dim=1).numpy()

        return step

    def pull_back(self, weights: Array, states: Array, inputs: Array, mix: Array, by_weight: Array) -> Array:
        pieces = torch.split(torch.from_numpy(weights), [value.numel() for value in self._trained.values()])
        named = {name: piece.view_as(value) for (name, value), piece in zip(self._trained.items(), pieces, strict=True)}

        def of_one_sample(state: torch.Tensor, sample: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
            def step(parameters: dict[str, torch.Tensor], state: torch.Tensor) -> torch.Tensor:
                return torch.cat(functional_call(self._cell, parameters, (state[None], sample[None])), dim=1)[0]

            by_name, by_state = vmap(vjp(step, named, state)[1])(rows)
            return by_state, torch.cat([part.reshape(len(rows), -1) for part in by_name.values()], dim=1)

        by_state, jacobian = vmap(of_one_sample)(*map(torch.from_numpy, (states, inputs, mix)))
        by_weight[:] = jacobian.detach().numpy()
        return np.asarray(by_state.detach().numpy())

    def module(self, weights: Array) -> Cell:
        cell = deepcopy(self._cell)
        vector_to_parameters(torch.tensor(weights), [value for value in cell.parameters() if value.requires_grad])
        return cell


def from_cell(cell: Cell, spreads: dict[str, float], state_limits: Array, data: Dataset) -> Model:
    """An untrained model. Weight decay acts only on the parameters named in `spreads`."""
    dynamics = TorchDynamics(cell)
    taps = np.array([(0, channel) for channel in range(len(data.inputs))])
    gain = np.zeros((len(data.outputs), state_limits.shape[1]))
    limits = state_limits, data.outputs.standardise(data.outputs.limits)
    return assemble(dynamics, dynamics.initial_weights, dynamics.per_weight(spreads), gain, taps, limits)


def train_cell(model: Model, fold: Fold, decays: Sequence[float], effort: float) -> Iterator[Stage]:
    """The path of an untrained cell. Its observer is designed afresh while the dynamics are still taking shape."""
    # Each step in time costs far more in PyTorch, so the long horizon of a slow plant is left out.
    for iterations in _FIRST_ITERATIONS, cell_iterations(_LEAD_IN_ITERATIONS, effort):
        model = train(_with_new_observer(model, fold.training.data), fold.lead_in[0], _LEAD_IN_DECAY, iterations)
    segments = fold.lead_in[-1] if len(fold.lead_in) > 1 else fold.training
    yield from relax(model, segments, decays, cell_iterations(STAGE_ITERATIONS, effort))


def cell_iterations(usual: int, effort: float) -> int:
    """A cell has no other structures to try, so effort sets how long it trains."""
    return round(usual * max(effort, _MIN_EFFORT))


def _with_new_observer(model: Model, data: Dataset) -> Model:
    outputs, states = model.gain.shape
    transition, readout = linearise(model, data)
    gain = np.nan_to_num(kalman_gain(transition, readout, 0.1 * np.eye(states), np.eye(outputs)))
    count = len(model.weights)
    limits = model.state_limits, model.output_limits
    fresh = assemble(model.dynamics, model.anchor[:count], model.spread[:count], gain, model.taps, limits)
    return replace(fresh, parameters=np.concatenate([model.weights, gain.ravel()]))
