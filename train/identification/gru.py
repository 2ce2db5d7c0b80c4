"""A gated recurrent unit with a linear readout."""

import numpy as np
import torch

from .dataset import Dataset
from .model import Cell, Model
from .torch_dynamics import from_cell
from .torch_layers import dense

_MAX_MEMORY = 50  # samples, of a new unit


class GruCell(Cell):
    """PyTorch's GRUCell equations, written out because its fused form cannot be differentiated per sample."""

    def __init__(self, inputs: int, outputs: int, units: int, random: np.random.Generator) -> None:
        super().__init__()
        # The update gates start with memories from short to long, and the units in their linear range.
        bias = np.concatenate([np.zeros(units), np.log(np.geomspace(0.5, _MAX_MEMORY, units)), np.zeros(units)])
        self.from_inputs = dense(random.normal(0, 0.3 / inputs**0.5, (inputs, 3 * units)), bias)
        self.from_state = dense(random.normal(0, 0.5 / units**0.5, (units, 3 * units)))
        self.readout = dense(random.normal(0, 0.3, (units + inputs, outputs)), np.zeros(outputs))
        self.units = units

    def start(self, inputs: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
        return inputs.new_zeros((len(inputs), self.units))

    def forward(self, state: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        driven = self.from_inputs(inputs)
        recurrent = self.from_state(state)
        units = self.units
        gates = torch.sigmoid(driven[:, : 2 * units] + recurrent[:, : 2 * units])
        candidate = torch.tanh(driven[:, 2 * units :] + gates[:, :units] * recurrent[:, 2 * units :])
        return candidate + gates[:, units:] * (state - candidate), self.readout(torch.cat([state, inputs], dim=1))


def gru(data: Dataset, units: int, random: np.random.Generator) -> Model:
    cell = GruCell(len(data.inputs), len(data.outputs), units, random)
    spreads = {name: 10.0 if name.startswith("readout") else 1.0 for name, _ in cell.named_parameters()}
    return from_cell(cell, spreads, np.outer([-1.0, 1.0], np.ones(units)), data)
