"""Two tanks, one above the other: a pump fills the upper, each drains through a hole, and both can overflow.

trimtab fit LOG --inputs uEst --outputs yEst --sample-time 4 --equations tanks_equations.py -o tanks.onnx
"""

from typing import ClassVar

import torch

from trimtab.train import Equations, Unknown

BRIM = 10.0  # levels are in volts of the sensor


class Tanks(Equations):
    states: ClassVar = {"lower": (0.1, BRIM + 1), "upper": (0.1, BRIM)}

    def __init__(self) -> None:
        super().__init__()
        # Pump, upper drain, inflow below, lower drain, spill: tens of seconds to fill a tank by one volt.
        self.log_rates = torch.nn.Parameter(torch.log(torch.tensor([0.04, 0.05, 0.05, 0.05, 0.5])))
        self.pump_curve = Unknown([(0.0, 7.0)], units=3, size=0.02)
        self.lower_drain = Unknown([(2.0, BRIM)], units=3, size=0.02)
        self.sensor_error = Unknown([(2.0, BRIM)], units=6, size=0.5)

    def forward(self, state: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        pump, upper_drain, inflow, lower_drain, spill = torch.exp(self.log_rates)
        lower, upper = state[:, :1], state[:, 1:]
        root = torch.sqrt(state.clamp(min=0.1))
        filling = pump * inputs + self.pump_curve(inputs) - upper_drain * root[:, 1:]
        overflow = torch.relu(filling) * torch.sigmoid(3 * (upper - (BRIM - 1)))
        draining = lower_drain * root[:, :1] + self.lower_drain(lower)
        return torch.cat([inflow * root[:, 1:] - draining + spill * overflow, filling - overflow], dim=1)

    def measure(self, state: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        level: torch.Tensor = state[:, :1] + self.sensor_error(state[:, :1])
        return level

    def guess_state(self, inputs: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
        return torch.cat([measured, measured], dim=1)
