"""What a learner is given for one sample, and what it gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..codegen import Value, concatenate
from ..codegen import operations as op
from ..codegen.derive import pull_back
from ..codegen.entries import Entry, Signal
from ..codegen.graph import Array, Interval, Node
from ..codegen.reference import Evaluator
from .evidence import Evidence
from .learnable import Learnable

TYPICAL_POINTS = 256
WEAKEST_SLOPE = 0.2  # of the steepest output's, each as a share of its range


@dataclass(frozen=True)
class Lesson:
    """Errors are the target less the prediction, in physical units."""

    network: Learnable
    box: Interval  # of what the network is given
    target: Value
    noise: Array
    trust: Value  # one, or for a wild sample the share of its error that is believable
    trusted_error: Value
    evidence: Evidence | None  # None where every step is adopted

    def gradients(self, push: Value) -> list[Value]:
        """Of push . outputs, for each layer, with respect to its weights in units of their prior deviation."""
        network = self.network
        layers = zip(pull_back(network.predicted.node, push.node, network.weights), network.deviations, strict=True)
        return [Value(gradient, (gradient.size,)) * deviation for gradient, deviation in layers]

    @cached_property
    def typical_jacobians(self) -> Array:
        """Of the factory network, all over its range, shaped [point, output, weight]."""
        points = np.random.default_rng(0).uniform(*self.box, (TYPICAL_POINTS, len(self.box.low)))
        factory = {state: state.data.initial[None] for state in self.network.weights}
        rows = []
        for unit in np.eye(self.target.size):
            row = concatenate(self.gradients(Value(op.constant(unit), unit.shape))).node
            entry = Entry(tuple(self.network.given), {Signal("", (row.size,), "output"): row})
            rows.append(Evaluator(entry)(points, factory)[0])
        return np.stack(np.broadcast_arrays(*rows), axis=1)

    def gains(self, first_weight: int = 0) -> Array:
        """For each output, the inverse of its gradient's mean square, which frees a rate of units and of size.

        An output that the weights hardly move gets less, since correcting it would throw the others far off.
        """
        squares = np.mean(np.sum(self.typical_jacobians[:, :, first_weight:] ** 2, axis=2), axis=0)
        widths = np.maximum(self.network.reach.radius, self.noise)
        least = (WEAKEST_SLOPE * widths) ** 2 * np.max(squares / widths**2)
        return np.asarray(1 / np.where(squares > 0, np.maximum(squares, least), np.inf))


@dataclass(frozen=True)
class Steps:
    """Each layer's step is in units of its prior deviation."""

    layers: Sequence[Value]
    memory: dict[Node, Node]  # the next value of any state that the learner keeps
    against_offset: Sequence[Value] = ()  # the offset's share of a gradient step, unless `layers` are gradient steps
