"""What the cost is made of: a run's errors, less the part that their own past predicts where the observer is on.

Under feedback a load or coloured noise moves the input, so a fit that leaves it in the error is biased. An
autoregressive filter on each output's error stands for all such disturbances, and keeps them out of the plant's model.
"""

from dataclasses import dataclass

import numpy as np

from .dataset import Array, Indices
from .jit import compiled, inlined
from .segments import Segments

_LAGS = 6
_MEAN_GAINS = np.array([1 / 4, 1 / 10, 1 / 30])  # running means give the filter a long memory for few coefficients
_TERMS = _LAGS + len(_MEAN_GAINS)


@dataclass(frozen=True, eq=False)
class Residuals:
    segments: Segments
    values: Array  # [scored row, output]
    coefficients: Array | None = None  # of the filter, [output, term]
    basis: Array | None = None  # orthonormal, of the past errors that the filter weighs, [output, scored row, term]

    def filtered(self, changes: Array) -> Array:
        """What changes of the errors, [tracked row, output, change], do to the residuals, with the filter refitted."""
        if self.coefficients is None or self.basis is None:
            return changes
        result = np.empty((len(self.values), *changes.shape[1:]))
        _whiten(changes, self.coefficients, self.segments.tracked_slots, self.segments.scored_slots, result)
        by_output = result.swapaxes(0, 1)
        by_output -= self.basis @ (self.basis.mT @ by_output)
        return result


def residuals(outputs: Array, segments: Segments) -> Residuals:
    if segments.runs_free:
        return Residuals(segments, (segments.measured - outputs)[segments.scored])
    return whitened(outputs, segments)


def whitened(outputs: Array, segments: Segments) -> Residuals:
    errors = np.nan_to_num(segments.measured - outputs, nan=1e6)
    past = np.empty((errors.shape[2], int(segments.scored.sum()), _TERMS))
    _fill_past(errors, segments.tracked_slots, segments.scored_slots, past)
    present = errors[segments.scored].T[..., None]
    variances, axes = np.linalg.eigh(past.mT @ past)
    scaled_axes = axes / np.sqrt(np.maximum(variances, 1e-12 * variances[:, -1:]) + 1e-30)[:, None]
    basis = past @ scaled_axes
    coefficients = scaled_axes @ (basis.mT @ present)
    return Residuals(segments, (present - past @ coefficients)[..., 0].T, coefficients[..., 0], basis)


@inlined
def _remember(memory: Array, latest: Array) -> None:
    """`memory` is [term, column]."""
    for term in range(_LAGS - 1, 0, -1):
        for column in range(len(latest)):
            memory[term, column] = memory[term - 1, column]
    for column in range(len(latest)):
        memory[0, column] = latest[column]
    for term in range(_LAGS, _TERMS):
        for column in range(len(latest)):
            memory[term, column] += _MEAN_GAINS[term - _LAGS] * (latest[column] - memory[term, column])


@compiled
def _fill_past(errors: Array, tracked: Indices, scored: Indices, past: Array) -> None:
    for segment in range(tracked.shape[1]):
        memory = np.zeros((_TERMS, len(past)))
        for time in range(len(tracked)):
            slot = scored[time, segment]
            if slot >= 0:
                for output in range(len(past)):
                    for term in range(_TERMS):
                        past[output, slot, term] = memory[term, output]
            if tracked[time, segment] >= 0:
                _remember(memory, errors[time, segment])


@compiled
def _whiten(changes: Array, coefficients: Array, tracked: Indices, scored: Indices, result: Array) -> None:
    _, outputs, count = changes.shape
    for segment in range(tracked.shape[1]):
        for output in range(outputs):
            memory = np.zeros((_TERMS, count))
            for time in range(len(tracked)):
                row, slot = tracked[time, segment], scored[time, segment]
                if slot >= 0:
                    for column in range(count):
                        result[slot, output, column] = changes[row, output, column]
                    for term in range(_TERMS):
                        coefficient = coefficients[output, term]
                        for column in range(count):
                            result[slot, output, column] -= coefficient * memory[term, column]
                if row >= 0:
                    _remember(memory, changes[row, output])
