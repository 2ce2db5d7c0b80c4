"""An extended Kalman filter on a network's weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..codegen import InputError, Program, named
from ..codegen import operations as op
from ..codegen.calibrate import Calibration, calibrate
from ..codegen.derive import pull_back
from ..codegen.graph import Interval, Node
from ..codegen.kalman import WeightFilter, kalman_update
from ..codegen.programs import Entry, Signal, variable
from .learnable import learnable_layers, make_learnable

DEFAULT_NOISE = 0.002  # of the width of each output's range
SMALLEST_USEFUL_BLOCK = 4


@dataclass(frozen=True)
class Ekf:
    """noise: the standard deviation of the targets' error, in physical units, for all outputs or for each.
    drift: how far each weight is expected to wander at each update, as a share of its prior deviation.
    layers: the names of the layers that learn; by default, as many as fit, from the last one back.
    ram: the bytes that learning may take, which decides how many correlations are kept.
    """

    noise: Sequence[float] | float | None = None
    drift: float = 2e-4
    layers: Sequence[str] = ()
    ram: int = 32_768


def with_ekf(program: Program, settings: Ekf | None = None, calibration: Calibration | None = None) -> Program:
    """Adds `learn`, which moves the weights that `step` uses toward a target for its outputs."""
    settings = settings or Ekf()
    if not 0 <= settings.drift <= 0.1:
        raise InputError(f"a drift of {settings.drift:g} is out of range. Use a share between 0 and 0.1.")
    count = sum(signal.size for signal in program.step.outputs)
    layers, blocks = _fitting(learnable_layers(program, settings.layers), count, settings)
    network = make_learnable(program, calibration or calibrate(program), layers)
    step, weights = network.step, network.weights

    reach = Interval(*np.hstack([signal.range for signal in step.outputs if signal.range]))
    noise = np.ravel(2 * DEFAULT_NOISE * reach.radius if settings.noise is None else settings.noise)
    if len(noise) not in (1, count) or not np.all((noise > 0) & np.isfinite(noise)):
        raise InputError(f"the noise must be positive: one figure, or one for each of the {count} outputs.")
    noise = np.broadcast_to(noise, count)
    target = variable(Signal("(target)", (count,), "input", reach))
    weight_filter = WeightFilter(blocks, settings.drift**2)
    initial = weight_filter.initial_factors()
    factors = variable(Signal("(covariance)", initial.shape, "covariance", initial=initial))

    with named("update"):
        predicted = op.concat(list(step.outputs.values()))
        rows = [op.concat(pull_back(predicted, op.constant(unit), weights)) for unit in np.diag(1 / noise)]
        jacobian = op.concat([_scaled(row, network.deviations) for row in rows])
        innovations = op.affine(op.add(target, op.affine(predicted, -1)), 1 / noise)
        correction, following = kalman_update(weight_filter, factors, jacobian, innovations)
        updates = {factors: following}
        for state, span in zip(weights, op.spans(weights), strict=True):
            moved = op.affine(op.take(correction, np.arange(span.start, span.stop)), network.deviations[span])
            updates[state] = op.add(state, moved)
    # Learning works from the master weights, not from the rounded copy that `step` reads.
    learn = Entry(step.inputs, {}, updates, target).rewritten(
        lambda _, node: op.spelled_out(node) if node.operation is op.LEARNED_DENSE else node
    )
    return replace(program, entries={**program.entries, "step": step, "learn": learn})


def _scaled(row: Node, deviations: np.ndarray) -> Node:
    """Piece by piece, so that each is computed straight into its place in the Jacobian."""
    pieces = row.operands if row.operation is op.CONCAT else [row]
    return op.concat([op.affine(piece, deviations[span]) for piece, span in zip(pieces, op.spans(pieces), strict=True)])


def _fitting(layers: list[Node], outputs: int, settings: Ekf) -> tuple[list[Node], tuple[int, ...]]:
    """As many layers as fit the RAM, with the largest blocks of covariance that then do."""
    for first in range(1 if settings.layers else len(layers)):
        last_resort = bool(settings.layers) or first == len(layers) - 1
        for blocks in _blockings(layers[first:], 1 if last_resort else SMALLEST_USEFUL_BLOCK):
            # Besides its triangle, each weight has a variance, a master and two working copies, and temporaries.
            needed = 4 * (WeightFilter(blocks, 0).triangle + sum(blocks) * (8 + outputs) + len(blocks))
            if needed <= settings.ram:
                return layers[first:], blocks
    raise InputError(
        f"learning needs at least {needed:,} bytes of RAM, and may take {settings.ram:,}. Raise --learn-ram, or "
        "choose smaller layers with --learn-layers."
    )


def _blockings(layers: Sequence[Node], smallest: int) -> Iterator[tuple[int, ...]]:
    """From the full filter, through one block for each layer and for each neuron, to parts of neurons."""
    shapes = [(layer.size, layer.operands[0].size + 1) for layer in layers]
    yield (sum(rows * width for rows, width in shapes),)
    yield tuple(rows * width for rows, width in shapes)
    for most in (2**k for k in range(10, smallest.bit_length() - 2, -1)):
        pieces = [
            [len(part) for part in np.array_split(range(width), -(-width // most))] * rows for rows, width in shapes
        ]
        yield tuple(size for sizes in pieces for size in sizes)
