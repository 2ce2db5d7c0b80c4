"""A network as its learner sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...codegen import AdaptiveLayer, Calibration, Interval, Value, bounds, gradients, variables_of


@dataclass(frozen=True, eq=False)
class Learnable:
    inputs: Sequence[Value]
    predicted: Value  # the outputs, side by side
    output_range: Interval  # how far learning may move them
    layers: Sequence[AdaptiveLayer]
    weights: Sequence[Value]  # the layers' own, or stand-ins for them
    calibration: Calibration | None = None  # serves for memory that declares no range

    @property
    def given(self) -> list[Value]:
        """The inputs and the memory that a prediction is made from."""
        return [*self.inputs, *(value for value in variables_of([self.predicted]) if value.signal.role == "state")]

    @property
    def box(self) -> Interval:
        """The range of what it is given."""
        return Interval(*np.hstack(bounds(self.given, self.calibration)))

    @property
    def is_linear(self) -> bool:
        """Whether the outputs are linear in the weights."""
        return set(self.weights).isdisjoint(variables_of(gradients(self.predicted, 1.0, self.weights)))

    def changes(self, steps: Sequence[Value]) -> list[Value]:
        """Of each layer's weights, from its step in units of its prior deviation."""
        return [step.reshape(-1) * layer.prior_std for step, layer in zip(steps, self.layers, strict=True)]
