"""Follows gradients over an entry's inputs: to the extremes of its values, and to where it is most sensitive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..ir import operations as op
from ..ir.curves import CURVE
from ..ir.entries import Entry, Signal, variable
from ..ir.graph import Array, Interval, Node
from ..ir.interpreter import Evaluator
from ..passes.autodiff import pull_back

MAX_JACOBIAN = 2**21  # elements


def computing(entry: Entry, nodes: Iterable[Node]) -> Entry:
    """The entry with these as its only results."""
    outputs = {Signal("", (node.size,), "output"): node for node in nodes}
    return replace(entry, outputs=outputs, updates={}, outlier=None)


def differentiable(entry: Entry) -> set[Node]:
    smooth: set[Node] = set()
    for node in entry.nodes:
        if not node.loops and (not node.operands or node.operation.pullback) and smooth.issuperset(node.operands):
            smooth.add(node)
    return smooth


class Gradient:
    """Evaluates sum(seed * objective) and its gradient over the entry's inputs, with a seed for each lane."""

    def __init__(self, entry: Entry, objective: Node, state: Mapping[Node, Array]) -> None:
        seed = variable(Signal("seed", (objective.size,), "input"))
        results = computing(entry, [objective, *pull_back(objective, seed, entry.inputs)])
        self._evaluate = Evaluator(replace(results, inputs=(*entry.inputs, seed)))
        self._state = state

    def __call__(self, points: Array, seeds: Array) -> tuple[Array, Array]:
        results = np.nan_to_num(self._evaluate(np.hstack([points, seeds]), self._state)[0])
        return (results[:, : seeds.shape[1]] * seeds).sum(axis=1), results[:, seeds.shape[1] :]


def ascended(objective: Callable[[Array], tuple[Array, Array]], starts: Array, box: Interval, strides: Array) -> Array:
    """The best point that each lane reaches by Adam's method. `objective` gives each lane's value and gradient.

    `strides` are fractions of the ranges, shaped [step, lane].
    """
    here = starts
    best = starts.copy()
    greatest = np.full(len(starts), -np.inf)
    mean, square = np.zeros(starts.shape), np.zeros(starts.shape)
    for step, stride in enumerate(strides, 1):
        value, gradient = objective(here)
        better = value > greatest
        best[better], greatest[better] = here[better], value[better]
        gradient = gradient * box.radius
        gradient /= np.abs(gradient).max(axis=1, keepdims=True) + 1e-300
        mean += max(0.3, 1 / step) * (gradient - mean)
        square += max(0.05, 1 / step) * (gradient**2 - square)
        here = np.clip(here + stride[:, None] * box.radius * mean / (np.sqrt(square) + 1e-12), *box)
    return best


def sensitive_points(entry: Entry, box: Interval, state: Mapping[Node, Array], rng: np.random.Generator) -> Array:
    """Likely operating points: where the first layers' inputs are zero, and where their activations' arguments are.

    A network was trained around the first, and is steepest at the second. In many dimensions no sample is near either.
    """
    affine: set[Node] = set()
    for node in entry.nodes:
        linear = op.is_linear(node) or node.operation is op.LEARNED_DENSE
        if not node.loops and (not node.operands or (linear and affine.issuperset(node.operands))):
            affine.add(node)
    layers = [node for node in entry.nodes if node in affine and node.operation in (op.DENSE, op.LEARNED_DENSE)]
    bends = [node for node in entry.nodes if node.operation in (CURVE, op.MAXIMUM, op.MINIMUM)]
    groups = [[node.operands[0] for node in nodes if node.operands[0] in affine] for nodes in (layers, bends)]
    starts = np.vstack([box.middle, np.clip(0, *box), box.middle + box.radius * rng.uniform(-1, 1, (6, len(box.low)))])
    found = [_nearest_zero(entry, nodes, box, starts, state) for nodes in groups]
    return np.unique(np.vstack([starts[:2], *found]).round(12), axis=0).clip(*box)


def _nearest_zero(
    entry: Entry, nodes: Sequence[Node], box: Interval, starts: Array, state: Mapping[Node, Array]
) -> Array:
    """Projected least squares on affine values, from each start."""
    if not nodes or len(box.low) * sum(node.size for node in (*entry.inputs, *nodes)) > MAX_JACOBIAN:
        return starts[:0]
    probes = box.middle + np.vstack([0 * box.radius, np.diag(box.radius)])
    values = Evaluator(computing(entry, dict.fromkeys(nodes)))(probes, state)[0]
    jacobian = values[1:] - values[0]
    inverse = np.linalg.pinv(jacobian, rcond=1e-6)
    here = (starts - box.middle) / np.where(box.radius > 0, box.radius, 1)
    for _ in range(20):
        here = np.clip(here - (values[0] + here @ jacobian) @ inverse, -1, 1)
    return np.asarray(box.middle + box.radius * here)
