"""Signals on a grid: commands are held, measurements are interpolated, and neither crosses a gap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter1d

from .clocks import Array
from .timeline import Indices, Mask

SMOOTHED_FROM = 1.5  # a measurement that is this much faster than the grid could alias
_SHIFTS = 8
_ROUNDING = 1e-3  # of a step


@dataclass(frozen=True, eq=False)
class Instants:
    """Rising times, about `step` apart. `breaks[k]` is true where k does not follow on from k - 1."""

    times: Array
    breaks: Mask
    step: float

    @cached_property
    def stretch(self) -> Indices:
        """The number of the unbroken stretch that each instant is in."""
        return np.cumsum(self.breaks) - int(self.breaks[0])

    @cached_property
    def firsts(self) -> Indices:
        return np.append(0, np.flatnonzero(self.breaks[1:]) + 1)

    @cached_property
    def lasts(self) -> Indices:
        return np.append(self.firsts[1:] - 1, len(self.times) - 1)

    def without(self, missing: Mask) -> "Instants":
        """Each missing instant leaves a gap."""
        if not missing.any():
            return self
        stretch = np.cumsum(self.breaks | missing)[~missing]
        return replace(self, times=self.times[~missing], breaks=np.diff(stretch, prepend=stretch[:1]) > 0)

    def seen_from(self, step: float) -> "Instants":
        """A hole of under half a step of a slower grid is no gap in that grid."""
        return replace(self, breaks=self.breaks & (np.diff(self.times, prepend=-np.inf) > step / 2))

    def every(self, stride: int) -> "Instants":
        if stride == 1:
            return self
        kept = (np.arange(len(self.times)) - self.firsts[self.stretch]) % stride == 0
        return Instants(self.times[kept], self.breaks[kept], stride * self.step)

    def count_at(self, step: float) -> Indices:
        """How many instants of this step fit each stretch."""
        return (1 + _ROUNDING + (self.times[self.lasts] - self.times[self.firsts]) / step).astype(np.int64)

    def spaced(self, step: float) -> "Instants":
        """The same stretches, at exactly this step."""
        counts = self.count_at(step)
        position = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        breaks = position == 0
        breaks[0] = False
        return Instants(np.repeat(self.times[self.firsts], counts) + step * position, breaks, step)


def held(own: Instants, values: Array, grid: Instants) -> tuple[Array, Mask]:
    """The mean of a held command over each step of the grid, NaN in its gaps; and where the grid passes a gap.

    The mean keeps the area of a change that falls between two instants, and stops a fast command from aliasing.
    """
    slack = _ROUNDING * min(own.step, grid.step)
    latest = np.searchsorted(own.times, grid.times + slack, side="right") - 1
    stretch = own.stretch[latest]
    covered = (latest >= 0) & (grid.times < own.times[own.lasts[stretch]] + own.step - slack)

    ends = np.append(grid.times[1:], np.inf)
    ends[grid.lasts] = grid.times[grid.lasts] + grid.step
    changes = np.flatnonzero((np.diff(values) != 0) & ~own.breaks[1:]) + 1
    interval = np.searchsorted(grid.times, own.times[changes], side="right") - 1
    inside = (interval >= 0) & (changes > latest[interval]) & (own.times[changes] < ends[interval] - slack)
    changes, interval = changes[inside], interval[inside]
    areas = (values[changes] - values[changes - 1]) * (ends[interval] - own.times[changes])
    means = values[latest] + np.bincount(interval, areas, len(ends)) / (ends - grid.times)
    return np.where(covered, means, np.nan), np.diff(stretch, prepend=stretch[0]) != 0


def interpolated(own: Instants, values: Array, grid: Instants) -> tuple[Array, Mask]:
    """A measurement at the grid's instants, NaN in its gaps; and where the grid passes a gap."""
    reach = 0.49 * min(own.step, grid.step)  # how far a stretch is extended at its ends
    latest = np.searchsorted(own.times, grid.times, side="right") - 1
    stretch = np.maximum(np.searchsorted(own.times[own.firsts] - reach, grid.times, side="right") - 1, 0)
    first, last = own.firsts[stretch], own.lasts[stretch]
    covered = (last > first) & (grid.times >= own.times[first] - reach) & (grid.times <= own.times[last] + reach)
    left = np.clip(latest[covered], first[covered], last[covered] - 1)
    weight = (grid.times[covered] - own.times[left]) / (own.times[left + 1] - own.times[left])
    result = np.full(len(covered), np.nan)
    result[covered] = values[left] + weight * (values[left + 1] - values[left])
    return result, np.diff(stretch, prepend=stretch[0]) != 0


def smoothed(
    resample: Callable[[Instants, Array, Instants], tuple[Array, Mask]], own: Instants, values: Array, grid: Instants
) -> tuple[Array, Mask]:
    """The mean of `resample` over one step, centred on each instant. It removes what would alias to a slow drift.

    Inputs and outputs must pass the same filter, or the outputs would seem to move before their cause.
    """
    if resample is interpolated and (width := grid.step / own.step / _SHIFTS) > 2:
        values = values.copy()
        for first, last in zip(own.firsts, own.lasts, strict=True):
            values[first : last + 1] = uniform_filter1d(values[first : last + 1], 2 * int(width / 2) + 1)
    shifts = grid.step * ((np.arange(_SHIFTS) + 0.5) / _SHIFTS - 0.5)
    total = sum(resample(own, values, replace(grid, times=grid.times + shift))[0] for shift in shifts)
    return np.asarray(total) / _SHIFTS, resample(own, values, grid)[1]
