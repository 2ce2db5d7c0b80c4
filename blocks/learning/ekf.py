"""An extended Kalman filter on a network's weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...codegen import Array, Covariance, InputError, Measurement, Value, concatenate, lift, named, split, switch, where
from .base import Learner
from .sample import Lesson, Steps
from .trainable import Learnable

SMALLEST_USEFUL_BLOCK = 4
LARGEST_DRIFT = 0.02
MAX_STEP = 4.0  # prior deviations; a longer one can throw a neuron into saturation, where it never learns again
LARGEST_BLOCK = 1024  # at the largest drift, a variance then stays under 1.5 between two checks of its row
DESCENT_RATE, STABLE_RATE = 0.7, 1.5  # the share of an error that a gradient step removes: typically, and at most

Shape = tuple[int, int]  # a layer's neurons, and the weights of each with its bias


@dataclass(frozen=True, kw_only=True)
class Ekf(Learner):
    """drift: how far each weight is expected to wander at each update, as a share of its prior deviation.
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
        fitting = (k for k in range(len(shapes) - 1) if self._fitting(shapes[k:], outputs, SMALLEST_USEFUL_BLOCK))
        return 0 if self.layers else next(fitting, len(shapes) - 1)

    def needs_evidence(self, network: Learnable) -> bool:
        """Recursive least squares averages its noise away."""
        return self.drift > 0 or not network.is_linear

    def _fitting(self, shapes: Sequence[Shape], outputs: int, smallest: int) -> Measurement | None:
        """The filter with the largest blocks that fits."""
        filters = (Measurement(blocks, (0,) * outputs, self.drift**2) for blocks in _blockings(shapes, smallest))
        return next((f for f in filters if _bytes(f) <= self.ram and max(f.blocks) <= LARGEST_BLOCK), None)

    def steps(self, lesson: Lesson) -> Steps:
        weights, outputs = lesson.network.weights, lesson.target.size
        settings = self._fitting([(len(state), state.shape[1]) for state in weights], outputs, 1)
        if settings is None:
            least = Measurement((1,) * sum(state.size for state in weights), (0,) * outputs, self.drift**2)
            raise InputError(
                f"learning needs at least {_bytes(least):,} bytes of RAM, and may take {self.ram:,}. Raise "
                "--learn-ram, or choose smaller layers with --learn-layers."
            )
        if not lesson.network.is_linear:
            settings = replace(settings, longest_step=MAX_STEP)
        covariance = Covariance(settings)
        # Scaling both a row and its innovation by the trust is the same as raising that sample's noise.
        trust, error = lesson.trust, lesson.trusted_error
        with named("jacobian"):
            if lesson.evidence:
                trust, error = (where(lesson.evidence.excited, value, 0.0) for value in (trust, error))
            pieces = [piece for unit in np.diag(1 / lesson.noise) for piece in lesson.gradients(trust * unit)]
            jacobian, innovations = concatenate(pieces), error / lesson.noise
        with named("kalman update"):
            correction, factors = covariance.updated(jacobian, innovations)
            steps = split(correction, weights)
        with named("offset descent"):
            descent = _descent(lesson, lesson.evidence.offset_share) if lesson.evidence else ()
        return Steps(steps, {covariance.factors: factors}, descent)


def _descent(lesson: Lesson, share: Value) -> list[Value]:
    """At one input, the filter would explain noise by slopes that it cannot see. This is a gradient step instead.

    It moves the last layers, as few as reach every output at the highest stable rate.
    """
    starts = np.cumsum([0, *(state.size for state in lesson.network.weights[:-1])]).tolist()
    options = {first: _descent_gains(lesson, start) for first, start in enumerate(starts)}
    first = max(reversed(options), key=lambda first: options[first][0])
    steps = lesson.gradients(lesson.trusted_error * share * options[first][1])
    still = [lift(np.zeros(step.size)) for step in steps]
    return still[:first] + switch(share > 0.0, [lambda: still[first:], lambda: steps[first:]])  # which saves cycles


def _descent_gains(lesson: Lesson, first_weight: int) -> tuple[tuple[int, float], Array]:
    """With the weights from this one on: how many outputs move and the rate that is stable; and each output's gain."""
    gains = lesson.gains(first_weight)
    scaled = lesson.typical_jacobians[:, :, first_weight:] * np.sqrt(gains)[:, None]
    steepest = np.linalg.eigvalsh(scaled @ scaled.swapaxes(1, 2)).max()
    rate = DESCENT_RATE / max(1, DESCENT_RATE * steepest / STABLE_RATE)
    return (int(np.count_nonzero(gains)), rate), rate * gains


def check_drift(drift: float) -> None:
    if not 0 <= drift <= LARGEST_DRIFT:
        raise InputError(f"a drift of {drift:g} is out of range. Use a share between 0 and {LARGEST_DRIFT}.")


def _bytes(settings: Measurement) -> int:
    """Besides its factors, each weight has a master, a candidate, working copies, its derivatives, and temporaries."""
    return 4 * (settings.offsets["end"] + settings.size * (9 + settings.rows) + len(settings.blocks))


def _blockings(shapes: Sequence[Shape], smallest: int) -> Iterator[tuple[int, ...]]:
    """From the full filter, through one block for each layer and for each neuron, to parts of neurons."""
    yield (sum(rows * width for rows, width in shapes),)
    yield tuple(rows * width for rows, width in shapes)
    for most in (2**k for k in range(10, smallest.bit_length() - 2, -1)):
        pieces = [
            [len(part) for part in np.array_split(range(width), -(-width // most))] * rows for rows, width in shapes
        ]
        yield tuple(size for sizes in pieces for size in sizes)
