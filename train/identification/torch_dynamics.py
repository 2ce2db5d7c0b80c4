"""Training any PyTorch cell with the same optimiser as the built-in networks."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch.func import functional_call, vjp, vmap
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..optimisation.sensitivity import propagate
from .cross_validation import STAGE_ITERATIONS, Fold, Stage, relax
from .dataset import Array, Dataset
from .model import Cell, Model, Run, assemble, kalman_gain, linearise
from .segments import Segments
from .simulation_error import train

_LEAD_IN_DECAY = 1e-2
# Short segments are cheap, and settle the shape before long ones are tried.
_FIRST_ITERATIONS, _LEAD_IN_ITERATIONS = 8, 35
_MIN_EFFORT = 1 / 3
_CHUNK_ELEMENTS = 2_000_000  # of the Jacobian at a time: each call has a large overhead


class TorchDynamics:
    """Jacobians by automatic differentiation, to every parameter of the cell that requires a gradient."""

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

    def step(self, weights: Array, states: Array, inputs: Array) -> Array:
        return _step(self.module(weights), states, inputs)

    def run(self, model: Model, segments: Segments, states: Array, unclipped: Array) -> None:
        cell, gain, inputs = self.module(model.weights), model.gain, segments.inputs(model.taps)
        size = gain.shape[1]
        for time, result in enumerate(unclipped):
            result[:] = _step(cell, states[time], inputs[time])
            result[:, :size] += (segments.primed[time, :, None] * (segments.measured[time] - result[:, size:])) @ gain
            result[:, :size].clip(*model.state_limits, out=states[time + 1])

    def differentiate(self, model: Model, segments: Segments, run: Run, jacobian: Array) -> None:
        length, batch, width = run.unclipped.shape
        size, count, weights = run.states.shape[2], len(model.parameters), len(model.weights)
        inputs, innovations = segments.inputs(model.taps), model.innovations(segments, run)
        passed = model.within_limits(run)
        sensitivity = np.zeros((batch, size, count))
        chunk = max(1, _CHUNK_ELEMENTS // (batch * width * count))
        for times in (slice(first, first + chunk) for first in range(0, length, chunk)):
            # What follows the dynamics is linear in their result: the observer and the clips.
            mix = np.tile(np.eye(width), (*passed[times].shape[:2], 1, 1))
            mix[..., :size, size:] = -(segments.primed[times, :, None, None] * model.gain.T)
            mix *= passed[times, :, :, None]
            states, taken, mixes = (a.reshape(-1, *a.shape[2:]) for a in (run.states[times], inputs[times], mix))
            direct = np.empty((len(states), width, count))
            by_state, direct[..., :weights] = self._pull_back(model.weights, states, taken, mixes)
            by_gain = mix[..., None, :size] * innovations[times, :, None, :, None]
            direct[..., weights:] = by_gain.reshape(len(direct), width, -1)
            totals = direct.reshape(-1, batch, width, count)
            sensitivity = propagate(by_state.reshape(-1, batch, width, size), totals, sensitivity)
            tracked = segments.tracked[times]
            jacobian[segments.tracked_slots[times][tracked]] = totals[:, :, size:][tracked][..., model.free]

    def _pull_back(self, weights: Array, states: Array, inputs: Array, mix: Array) -> tuple[Array, Array]:
        """For each sample, its `mix` matrix times the step's Jacobians to the state and to the weights."""
        pieces = torch.split(torch.from_numpy(weights), [value.numel() for value in self._trained.values()])
        named = {name: piece.view_as(value) for (name, value), piece in zip(self._trained.items(), pieces, strict=True)}

        def of_one_sample(state: torch.Tensor, sample: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
            def step(parameters: dict[str, torch.Tensor], state: torch.Tensor) -> torch.Tensor:
                return torch.cat(functional_call(self._cell, parameters, (state[None], sample[None])), dim=1)[0]

            by_name, by_state = vmap(vjp(step, named, state)[1])(rows)
            return by_state, torch.cat([part.reshape(len(rows), -1) for part in by_name.values()], dim=1)

        by_state, by_weight = vmap(of_one_sample)(*map(torch.from_numpy, (states, inputs, mix)))
        return by_state.detach().numpy(), by_weight.detach().numpy()

    def module(self, weights: Array) -> Cell:
        cell = deepcopy(self._cell)
        vector_to_parameters(torch.tensor(weights), [value for value in cell.parameters() if value.requires_grad])
        return cell


@torch.inference_mode()
def _step(cell: Cell, states: Array, inputs: Array) -> Array:
    return torch.cat(cell(torch.from_numpy(states), torch.from_numpy(inputs)), dim=1).numpy()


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
    yield from relax(model, fold.usual, decays, cell_iterations(STAGE_ITERATIONS, effort))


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
