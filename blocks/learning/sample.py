"""What a learner is given for one sample, and what it gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ... import codegen as tt
from ...codegen import Array, Value
from .evidence import Evidence
from .trainable import Learnable

TYPICAL_POINTS = 256
MIN_SENSITIVITY = 0.2  # of the most sensitive output's, each as a fraction of its range


@dataclass(frozen=True)
class Sample:
    """Residuals are the target less the prediction, in physical units."""

    network: Learnable
    target: Value
    noise: Array
    huber_weight: Value  # one, or for an outlier the fraction of its residual that is believable
    clipped_residual: Value
    evidence: Evidence | None  # None where every step is adopted

    def gradients(self, cotangent: Value) -> list[Value]:
        """Of cotangent . outputs, for each layer, with respect to its weights in units of their prior deviation."""
        network = self.network
        return network.changes(tt.gradients(network.predicted, cotangent, network.weights))

    @cached_property
    def typical_jacobians(self) -> Array:
        """Of the factory network, all over its range, shaped [point, output, weight]."""
        box = self.network.box
        points = np.random.default_rng(0).uniform(*box, (TYPICAL_POINTS, len(box.low)))
        jacobian = tt.stack([tt.concatenate(self.gradients(tt.lift(unit))) for unit in np.eye(self.target.size)])
        return tt.evaluator(self.network.given, jacobian)(points)

    def gains(self, first_weight: int = 0) -> Array:
        """For each output, the inverse of its gradient's mean square, which frees a rate of units and of size.

        An output that the weights hardly move gets less, since correcting it would throw the others far off.
        """
        squares = np.mean(np.sum(self.typical_jacobians[:, :, first_weight:] ** 2, axis=2), axis=0)
        widths = np.maximum(self.network.output_range.radius, self.noise)
        floor = (MIN_SENSITIVITY * widths) ** 2 * np.max(squares / widths**2)
        return np.asarray(1 / np.where(squares > 0, np.maximum(squares, floor), np.inf))


@dataclass(frozen=True)
class Steps:
    """Each layer's step is in units of its prior deviation."""

    layers: Sequence[Value]
    memory: dict[Value, Value]  # the next value of any state that the learner keeps
    against_offset: Sequence[Value] = ()  # the offset's fraction of a gradient step, unless `layers` are gradient steps
