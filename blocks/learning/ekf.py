"""An extended Kalman filter on a network's weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...codegen import Array, Covariance, InputError, Measurement, Value, concatenate, lift, named, split, switch, where
from .base import Learner
from .sample import Sample, Steps
from .trainable import Learnable

MIN_USEFUL_BLOCK = 4
MAX_DRIFT = 0.02
MAX_STEP = 4.0  # prior deviations; a longer one can throw a neuron into saturation, where it never learns again
MAX_BLOCK = 1024  # at the largest drift, a variance then stays under 1.5 between two checks of its row
DESCENT_RATE, STABLE_RATE = 0.7, 1.5  # the fraction of an error that a gradient step removes: typically, and at most

Shape = tuple[int, int]  # a layer's neurons, and the weights of each with its bias


@dataclass(frozen=True, kw_only=True)
class Ekf(Learner):
    """drift: how far each weight is expected to wander at each update, as a fraction of its prior deviation.
    ram: the bytes that learning may take, which decides how many correlations are kept.

    On a linear model with no drift, this is recursive least squares.
    """

    method: str = field(default="ekf", init=False)
    drift: float = 1e-3
    ram: int = 43_008

    def __post_init__(self) -> None:
        check_drift(self.drift)

    @property
    def description(self) -> str:
        return "EKF"

    def frozen_layers(self, shapes: Sequence[Shape], outputs: int) -> int:
        """As many learn as fit the RAM, from the last one back."""
        fitting = (k for k in range(len(shapes) - 1) if self._fitting(shapes[k:], outputs, MIN_USEFUL_BLOCK))
        return 0 if self.layers else next(fitting, len(shapes) - 1)

    def needs_evidence(self, network: Learnable) -> bool:
        """Recursive least squares averages its noise away."""
        return self.drift > 0 or not network.is_linear

    def _fitting(self, shapes: Sequence[Shape], outputs: int, smallest: int) -> Measurement | None:
        """The filter with the largest blocks that fits."""
        filters = (Measurement(blocks, (0,) * outputs, self.drift**2) for blocks in _blockings(shapes, smallest))
        return next((f for f in filters if _bytes(f) <= self.ram and max(f.blocks) <= MAX_BLOCK), None)

    def steps(self, sample: Sample) -> Steps:
        weights = sample.network.weights
        outputs = sample.target.size
        settings = self._fitting([(len(state), state.shape[1]) for state in weights], outputs, 1)
        if settings is None:
            diagonal = Measurement((1,) * sum(state.size for state in weights), (0,) * outputs, self.drift**2)
            raise InputError(
                f"learning needs at least {_bytes(diagonal):,} bytes of RAM, and may take {self.ram:,}. Raise "
                "--learn-ram, or choose smaller layers with --learn-layers."
            )
        if not sample.network.is_linear:
            settings = replace(settings, longest_step=MAX_STEP)
        covariance = Covariance(settings)
        # Scaling both a row and its innovation by the Huber weight is the same as raising that sample's noise.
        huber_weight, residual = sample.huber_weight, sample.clipped_residual
        with named("jacobian"):
            if sample.evidence:
                huber_weight, residual = (
                    where(sample.evidence.excited, value, 0.0) for value in (huber_weight, residual)
                )
            pieces = [piece for unit in np.diag(1 / sample.noise) for piece in sample.gradients(huber_weight * unit)]
            jacobian, innovations = concatenate(pieces), residual / sample.noise
        with named("kalman update"):
            correction, factors = covariance.updated(jacobian, innovations)
            steps = split(correction, weights)
        with named("offset descent"):
            descent = _descent(sample, sample.evidence.offset_fraction) if sample.evidence else ()
        return Steps(steps, {covariance.factors: factors}, descent)


def _descent(sample: Sample, fraction: Value) -> list[Value]:
    """At one input, the filter would explain noise by gradients that it cannot see. This is a gradient step instead.

    It moves the last layers, as few as reach every output at the highest stable rate.
    """
    starts = np.cumsum([0, *(state.size for state in sample.network.weights[:-1])]).tolist()
    options = {first: _descent_gains(sample, start) for first, start in enumerate(starts)}
    first = max(reversed(options), key=lambda first: options[first][0])
    steps = sample.gradients(sample.clipped_residual * fraction * options[first][1])
    zeros = [lift(np.zeros(step.size)) for step in steps]
    return zeros[:first] + switch(fraction > 0.0, [lambda: zeros[first:], lambda: steps[first:]])  # which saves cycles


def _descent_gains(sample: Sample, first_weight: int) -> tuple[tuple[int, float], Array]:
    """With the weights from this one on: how many outputs move and the rate that is stable; and each output's gain."""
    gains = sample.gains(first_weight)
    scaled = sample.typical_jacobians[:, :, first_weight:] * np.sqrt(gains)[:, None]
    max_eigenvalue = np.linalg.eigvalsh(scaled @ scaled.swapaxes(1, 2)).max()
    rate = DESCENT_RATE / max(1, DESCENT_RATE * max_eigenvalue / STABLE_RATE)
    return (int(np.count_nonzero(gains)), rate), rate * gains


def check_drift(drift: float) -> None:
    if not 0 <= drift <= MAX_DRIFT:
        raise InputError(f"a drift of {drift:g} is out of range. Use a fraction between 0 and {MAX_DRIFT}.")


def _bytes(settings: Measurement) -> int:
    """Besides its factors, each weight has a master, a candidate, working copies, its derivatives, and temporaries."""
    return 4 * (settings.offsets["end"] + settings.size * (9 + settings.rows) + len(settings.blocks))


def _blockings(shapes: Sequence[Shape], smallest: int) -> Iterator[tuple[int, ...]]:
    """From the full filter, through one block for each layer and for each neuron, to parts of neurons."""
    yield (sum(rows * width for rows, width in shapes),)
    yield tuple(rows * width for rows, width in shapes)
    for max_size in (2**k for k in range(10, smallest.bit_length() - 2, -1)):
        pieces = [
            [len(part) for part in np.array_split(range(width), -(-width // max_size))] * rows for rows, width in shapes
        ]
        yield tuple(size for sizes in pieces for size in sizes)
