"""Gray-box models: your differential equations in PyTorch, with networks for the terms that you do not know."""

import runpy
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch

from ...codegen import InputError
from .dataset import Array, Dataset
from .model import Cell, Model
from .torch_dynamics import from_cell
from .torch_layers import Clip, Scaling

_SHARPNESS = 0.35
_OVERSHOOT = 0.1  # of a state's span, within a step


class Equations(torch.nn.Module):
    """Subclass this and write `forward`. Tensors have one row per sample and are in physical units.

    Every parameter that requires a gradient is fitted. The equations are integrated by Runge-Kutta of order four,
    `substeps` times per sample, and each state saturates to its range in `states`.
    """

    states: Mapping[str, tuple[float, float]]
    substeps = 1

    def forward(self, state: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """The rate of change of the state, per second."""
        raise NotImplementedError

    def measure(self, state: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """The outputs, in the leading columns. By default they are the first states."""
        return state

    def guess_state(self, inputs: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
        """Where priming starts from. By default, the measured outputs and then the middle of each other range."""
        others = [(low + high) / 2 for low, high in self.states.values()][measured.shape[1] :]
        return torch.cat([measured, *(torch.full_like(measured[:, :1], middle) for middle in others)], dim=1)


class Unknown(torch.nn.Module):
    """An unknown function: a tanh layer beside a linear bypass. It starts at zero.

    `ranges` gives the usual range of each argument, `results` the number of columns that it gives, and `size` their
    rough size.
    """

    def __init__(
        self, ranges: Sequence[tuple[float, float]], units: int = 8, size: float = 1.0, results: int = 1
    ) -> None:
        super().__init__()
        self.arguments = Scaling.of_range(_checked_ranges(ranges, "the arguments of an Unknown"))
        self.bypass = torch.nn.Linear(len(ranges), results)
        self.hidden = torch.nn.Linear(len(ranges), units)
        self.readout = torch.nn.Linear(units, results, bias=False)
        self.size = size
        self.reset(np.random.default_rng(0))

    @torch.no_grad()
    def reset(self, random: np.random.Generator) -> None:
        """Each unit bends in its own part of the ranges, the more sharply the more there are (Nguyen and Widrow)."""
        for parameter in (*self.bypass.parameters(), self.readout.weight):
            parameter.zero_()
        units, arguments = self.hidden.weight.shape
        directions = random.standard_normal((units, arguments))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) * np.sign(directions[:, :1])
        centres = 2 * (np.arange(units) + random.uniform(0.25, 0.75, units)) / units - 1
        sharpness = max(1.0, _SHARPNESS * units ** (1 / arguments))
        self.hidden.weight.copy_(torch.from_numpy(sharpness * directions))
        self.hidden.bias.copy_(torch.from_numpy(-sharpness * centres))

    def forward(self, arguments: torch.Tensor) -> torch.Tensor:
        scaled = self.arguments.standardise(arguments)
        result: torch.Tensor = self.size * (self.bypass(scaled) + self.readout(torch.tanh(self.hidden(scaled))))
        return result


class GrayBoxCell(Cell):
    def __init__(self, equations: Equations, data: Dataset, sample_time: float) -> None:
        super().__init__()
        self.equations = equations
        ranges = _checked_ranges(list(equations.states.values()), "the states")
        self.state = Scaling.of_range(ranges)
        # In a corner of the ranges, a runaway such as a reaction's could overflow within one step.
        self.clip = Clip(ranges + _OVERSHOOT * np.outer([-1, 1], np.ptp(ranges, axis=0)))
        self.inputs = Scaling(data.inputs.mean, data.inputs.deviation)
        self.outputs = Scaling(data.outputs.mean, data.outputs.deviation)
        self.output_count = len(data.outputs)
        self.duration = sample_time / equations.substeps

    def start(self, inputs: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
        guess = self.equations.guess_state(self.inputs.physical(inputs), self.outputs.physical(measured))
        return self.state.standardise(guess)

    def forward(self, state: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.state.physical(state)
        u = self.inputs.physical(inputs)
        h = self.duration
        output = self.outputs.standardise(self.equations.measure(x, u)[:, : self.output_count])
        for _ in range(self.equations.substeps):
            first = self.equations(x, u)
            second = self.equations(self.clip(x + h / 2 * first), u)
            third = self.equations(self.clip(x + h / 2 * second), u)
            fourth = self.equations(self.clip(x + h * third), u)
            x = self.clip(x + h / 6 * (first + 2 * (second + third) + fourth))
        return self.state.standardise(x), output


def gray_box(equations: Equations, data: Dataset, random: np.random.Generator) -> Model:
    if data.sample_time is None:
        raise InputError("Equations in time need a sample time, and the log has no time column. Give --sample-time.")
    if not getattr(equations, "states", None):
        raise InputError("The equations have no states. Set 'states' to a mapping from each name to (low, high).")
    cell = GrayBoxCell(deepcopy(equations), data, data.sample_time).double()
    _try_out(cell, data)
    spreads: dict[str, float] = {}
    for name, module in cell.named_modules():
        if isinstance(module, Unknown):
            module.reset(random)
            spreads |= {f"{name}.hidden.weight": 1.0, f"{name}.hidden.bias": 1.0, f"{name}.readout.weight": 0.3}
    return from_cell(cell, spreads, np.outer([-1.0, 1.0], np.ones(len(equations.states))), data)


def load_equations(path: str | Path) -> Equations:
    """Run a Python file, and make an instance of the one subclass of `Equations` that it defines."""
    try:
        names = runpy.run_path(str(path), run_name="equations")
        classes = {value for value in names.values() if isinstance(value, type) and issubclass(value, Equations)}
        own = [value for value in classes if value.__module__ == "equations"]
        if len(own) == 1:
            return own[0]()
    except Exception as error:  # the user's code
        raise InputError(f"Running '{path}' failed with {type(error).__name__}: {error}. Correct the file.") from error
    raise InputError(f"'{path}' defines {len(own)} subclasses of trimtab.train.Equations. It must define exactly one.")


def _checked_ranges(ranges: Sequence[tuple[float, float]], what: str) -> Array:
    array = np.array(ranges, dtype=np.float64)
    if array.shape[1:] != (2,) or not (np.isfinite(array).all() and (array[:, 0] < array[:, 1]).all()):
        raise InputError(f"The ranges of {what} are {ranges}. Give each as a finite (low, high) with low below high.")
    return array.T


def _try_out(cell: GrayBoxCell, data: Dataset) -> None:
    """Turn mistakes in the equations into a message before training starts."""
    count = len(cell.equations.states)
    batch = 7
    shapes = f"The state has shape (samples, {count}), the inputs (samples, {len(data.inputs)})."
    inputs, measured = torch.from_numpy(data.inputs.values[:batch]), torch.from_numpy(data.outputs.values[:batch])
    try:
        state = cell.start(inputs, measured).clamp(-1, 1)
        rates = cell.equations(cell.state.physical(state), cell.inputs.physical(inputs))
        if rates.shape != (batch, count):
            raise ValueError(f"forward gave shape {tuple(rates.shape)} for {batch} samples, and not the state's shape")
        results = torch.cat(cell(state, inputs), dim=1)
        torch.func.vmap(lambda x, u: cell(x[None], u[None]))(state, inputs)
    except Exception as error:  # the user's code
        raise InputError(
            f"The equations failed with {type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}. "
            f"{shapes} Build results with torch.cat and torch.where, not by assignment or with if."
        ) from error
    if not results.isfinite().all():
        raise InputError("The equations give NaN or infinity on the first rows. Clamp what goes into roots and logs.")
    if not any(parameter.requires_grad for parameter in cell.parameters()):
        raise InputError("The equations have nothing to fit. Add a torch.nn.Parameter or an Unknown.")
