"""Samples whose shape makes them suspect: they leave the signal's course abruptly, and come back as abruptly."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .clocks import Array
from .timeline import Mask

Scalar = TypeVar("Scalar", bound=np.generic)

_WINDOW = 7  # the running median passes steps, and removes runs of up to three samples
_NOISE_FACTOR = 6  # times the median second difference, which is ten standard deviations of white noise
_SMALLEST_SPIKE = 0.02  # of the signal's span
_LARGEST_BEND = 0.1  # of the span; a signal that is rougher than this is not guessed from its neighbours
_MOST_SUSPECTS = 0.1  # of the samples; any more are the signal itself
_SAMPLE_SIZE = 100_000


class Runs:
    """The unbroken runs of true cells in a mask."""

    def __init__(self, mask: Mask) -> None:
        self._size = len(mask)
        self.cells = np.flatnonzero(mask)
        self._starts = np.flatnonzero(np.diff(self.cells, prepend=-2) > 1)
        self.firsts = self.cells[self._starts]
        self.lengths = np.diff(self._starts, append=len(self.cells))

    def __len__(self) -> int:
        return len(self.firsts)

    def reduce(self, operation: np.ufunc, of_cells: Array) -> Array:
        return np.asarray(operation.reduceat(of_cells, self._starts))

    def where(self, chosen: Mask) -> Mask:
        """The mask with only the chosen runs."""
        mask = np.zeros(self._size, dtype=bool)
        mask[self.cells] = np.repeat(chosen, self.lengths)
        return mask


def suspects(values: Array, is_input: bool) -> Mask:
    """The spikes and error codes of one signal. Empty cells are passed over."""
    filled = np.isfinite(values)
    found = np.zeros(len(values), dtype=bool)
    signal = values[filled]
    if len(signal) > 2 * _WINDOW:
        baseline = running_median(signal)
        codes = _error_codes(signal, baseline, spans=20 if is_input else 1)
        if codes.any():
            signal = patched(signal, codes)
            baseline = running_median(signal)
        found[filled] = codes | _spikes(signal, baseline, is_input)
    return found


def patched(values: Array, suspect: Mask) -> Array:
    """The signal with its suspects interpolated over."""
    if not suspect.any():
        return values
    sound = np.flatnonzero(np.isfinite(values) & ~suspect)
    result = values.copy()
    result[suspect] = np.interp(np.flatnonzero(suspect), sound, values[sound])
    return result


def without(values: Array, wild: Mask, breaks: Mask) -> Array:
    """Where the signal runs straight through a few wild samples, that line stands in for them. The rest become NaN.

    Splitting the record at each would lose the memory of a slow plant.
    """
    result = np.where(wild, np.nan, values)
    runs = Runs(wild)
    ends = runs.firsts + runs.lengths
    around = np.column_stack([runs.firsts - 2, runs.firsts - 1, ends, ends + 1])
    before, across, after = np.diff(result.take(around, mode="clip")).T
    slope = across / (runs.lengths + 1)
    bend = runs.lengths * np.maximum(np.abs(before - slope), np.abs(after - slope))
    span = np.nanmax(result) - np.nanmin(result)
    roughness = np.median(np.abs(thinned(np.diff(result[np.isfinite(result)], 2))))
    allowed = np.clip(_NOISE_FACTOR * roughness, _SMALLEST_SPIKE * span, _LARGEST_BEND * span)
    stretch = np.cumsum(breaks).take(around, mode="clip")
    straight = runs.where((bend <= allowed) & (runs.lengths <= _WINDOW // 2) & (stretch[:, 0] == stretch[:, -1]))
    return patched(result, straight)


def running_median(signal: Array) -> Array:
    return np.asarray(ndimage.median_filter(signal, _WINDOW, mode="mirror"))


def thinned(values: NDArray[Scalar]) -> NDArray[Scalar]:
    """Enough of a long signal for its statistics, picked so that no period in it biases them."""
    if len(values) <= _SAMPLE_SIZE:
        return values
    return values[np.random.default_rng(0).integers(len(values), size=_SAMPLE_SIZE)]


def _error_codes(signal: Array, baseline: Array, spans: float) -> Mask:
    """Runs of one value that lies this many spans beyond all the others."""
    codes = np.zeros(len(signal), dtype=bool)
    middle = np.median(thinned(baseline))
    for extreme in sorted((baseline.min(), baseline.max()), key=lambda value: -abs(value - middle)):
        rest = baseline[baseline != extreme]
        if len(rest) > 0.75 * len(signal):
            low, high = rest.min(), rest.max()
            if 0 < spans * (high - low) < max(low - extreme, extreme - high):
                codes |= signal == extreme
                baseline = rest
    return codes


def _spikes(signal: Array, baseline: Array, is_input: bool) -> Mask:
    """An input may do anything within its range, so only what lies a whole span beyond that is suspect."""
    low, high = np.quantile(thinned(signal), [_MOST_SUSPECTS, 1 - _MOST_SUSPECTS])
    low, high = min(low, baseline.min()), max(high, baseline.max())
    if is_input and low == high and len(pulses := signal[signal != low]):  # it rests, but for pulses
        typical = np.quantile(pulses, 0.5, method="nearest")
        low, high = min(low, typical), max(high, typical)
    span = high - low
    spikes: Mask = (signal < low - span) | (signal > high + span)
    if span == 0 or (is_input and not spikes.any()):
        return np.zeros(len(signal), dtype=bool)

    height = np.abs(signal - baseline)
    moves = np.abs(np.diff(baseline))
    quantum = np.min(moves, where=moves > 0, initial=span)
    noise = _NOISE_FACTOR * np.median(np.abs(thinned(np.diff(signal, 2))))
    # Small spikes that keep coming belong to the signal.
    habit = 3 * np.quantile(thinned(height * (height < span / 4)), 0.99)
    floor = float(max(noise, habit, _SMALLEST_SPIKE * span))
    spikes &= height > 3 * quantum
    # Beside a value so far out, a move is no sign of a transient if the signal makes such moves anyway.
    usual_pace = spikes * 1.5 * max(moves.max(), noise / 3)
    if not is_input and height.max() > floor:
        spikes |= (height > max(floor, 3 * quantum)) & (2 * height > ndimage.maximum_filter1d(height, _WINDOW))
    if spikes.mean() > _MOST_SUSPECTS:
        return np.zeros(len(signal), dtype=bool)
    # One that turns out to be real counts against its neighbours.
    while spikes.any() and ((isolated := _isolated(signal, spikes, floor, usual_pace)) != spikes).any():
        spikes = isolated
    return spikes


def _isolated(signal: Array, spikes: Mask, floor: float, usual_pace: Array) -> Mask:
    """A real transient has a tail, or neighbours that move nearly as fast."""
    smooth = patched(signal, spikes)
    runs = Runs(spikes)
    firsts = runs.firsts[:, None]
    lasts = firsts + runs.lengths[:, None] - 1
    peak = runs.reduce(np.maximum, np.abs(signal[spikes] - smooth[spikes]))
    before = smooth.take(firsts + np.arange(-5, 0), mode="clip")
    after = smooth.take(lasts + np.arange(1, 6), mode="clip")
    pace = np.abs(np.diff(np.hstack([before, after]))).max(axis=1)
    tail = np.abs(after[:, 0] - np.median(smooth.take(lasts + np.arange(-2, 5), mode="clip"), axis=1))
    is_abrupt = (peak > 3 * pace) | (pace < runs.reduce(np.minimum, usual_pace[spikes]))
    return runs.where(is_abrupt & (tail < np.maximum(floor, 0.05 * peak)))
