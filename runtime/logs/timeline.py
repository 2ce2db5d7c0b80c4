"""When a signal was sampled: its usual step, its gaps, and whether the step changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from .clocks import Array, Clock

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]

LONGEST_STRETCH = 10  # no signal is interpolated to more than this many times its rate, unless another is that fast
_GAP = 1.501  # in usual steps; a logger's rounding may make one step in two half as long again
_BLOCK = 32  # steps, over which the usual one is found
_FEWEST_REFRESHES = 30
_REGULAR = 0.8  # the share of steps near the usual one, in a log that has one


@dataclass(frozen=True, eq=False)
class Timeline:
    """`breaks[k]` is true where sample k does not follow on from sample k - 1. Time runs backward only there."""

    clock: Clock
    samples: Indices  # positions in the log
    times: Array
    breaks: Mask
    step: float  # the mean; or, if it changes, the one at which most of the time is spent
    is_even: bool  # the step does not change, but for jitter
    is_regular: bool  # most steps are like those around them
    has_every_row: bool  # so an empty cell is a sample that was lost
    repeats: Indices  # positions of rows that are taken as evenly spaced, though their stamps repeat


def read_timeline(clock: Clock, present: Mask | None, source: str, origin: float = 0.0) -> Timeline:
    """The timeline of the `present` cells, counted from `origin`; with None, that of whole rows."""
    samples = np.flatnonzero(np.isfinite(clock.stamps) & (True if present is None else present))
    times = clock.stamps[samples] + (clock.origin - origin)
    steps = np.diff(times)
    if np.count_nonzero(steps > 0) <= np.count_nonzero(steps < 0):
        raise InputError(
            f"The time column '{clock.name}' of '{source}' does not rise. Sort the rows oldest first, "
            "name another column with --time, or pass --time none if the rows are evenly spaced."
        )
    if (steps < 0).any():
        kept = ~_stray(times)
        samples, times = samples[kept], times[kept]
        steps = np.diff(times)
    gaps, is_regular = _gaps(steps)
    if present is None:
        gaps |= np.diff(samples) > 1
    within = steps[~gaps] if steps[~gaps].any() else np.abs(steps)
    is_even = _keeps_its_rate(within)
    step = float(within.mean()) if is_even else _time_weighted_median(within)
    breaks = np.append(False, gaps)

    repeated = (steps == 0) & ~gaps
    repeats = samples[:0]
    if repeated.any() and present is None and is_even:
        repeats = samples[1:][repeated]
        times = np.append(0, np.cumsum(np.where(gaps, np.maximum(steps, 2 * step), step)))
    elif repeated.any():  # the last value at a stamp stands
        kept = np.append(~repeated, True)
        stretch = np.cumsum(breaks)[kept]
        samples, times, breaks = samples[kept], times[kept], np.diff(stretch, prepend=stretch[0]) > 0
    return Timeline(clock, samples, times, breaks, step, is_even, is_regular, present is None, repeats)


def refresh_period(output: Array, inputs: Sequence[Array]) -> tuple[int, int]:
    """A logger may repeat a slow sensor's last reading. Returns the rows between fresh readings, and the first one."""
    period, changes = _period_of_changes(output)
    if period < 2 or len(changes) < _FEWEST_REFRESHES:
        return 1, 0
    # A fast plant with no noise also changes only when its input does.
    if any(own % period == 0 and 2 * len(moves) > len(changes) for own, moves in map(_period_of_changes, inputs)):
        return 1, 0
    return period, int(changes[0] % period)


def _period_of_changes(values: Array) -> tuple[int, Indices]:
    changes = np.flatnonzero(np.abs(np.diff(values)) > 0) + 1
    return int(np.gcd.reduce(np.diff(changes))), changes


def complete_rows(values: Array) -> Mask:
    return np.asarray(np.isfinite(values).all(axis=1))


def _stray(times: Array) -> Mask:
    """Single stamps that are out of order between two that are in order."""
    before, stamp, after = times[:-2], times[1:-1], times[2:]
    return np.pad((before < after) & ((stamp < before) | (stamp > after)), 1)


def _gaps(steps: Array) -> tuple[Mask, bool]:
    """Which steps are gaps, and whether the sampling is regular."""
    rising = steps > 0
    forward = steps[rising]
    if forward.max() < _GAP * forward.min():
        return steps < 0, True
    usual = _usual_steps(forward)
    ratios = forward / usual
    is_regular = bool(np.mean(np.abs(ratios - 1) < 0.49) > _REGULAR)
    low, high = (1.0, 1.0) if is_regular else np.quantile(ratios, [0.25, 0.75])
    long = ratios > max(_GAP, 1.001 * high + 4 * (high - low))

    # A late stamp is followed by a short step, or an early one preceded by it. A lost sample is not.
    at = np.flatnonzero(rising)[long]
    padded = np.pad(steps, 1, constant_values=np.inf)
    neighbour = np.minimum(padded[at], padded[at + 2])
    jitter = (neighbour > 0) & (steps[at] + neighbour < (_GAP + 1) * usual[long])
    gaps = (steps < 0) | (steps > LONGEST_STRETCH * high * _time_weighted_median(usual) * (1 + 1e-6))
    gaps[at[~jitter]] = True
    return gaps, is_regular


def _usual_steps(steps: Array) -> Array:
    """The median step around each step. Where the rate changes, the slower one counts."""
    whole = len(steps) // _BLOCK
    medians = np.append(np.median(steps[: whole * _BLOCK].reshape(whole, _BLOCK), axis=1), np.median(steps[-_BLOCK:]))
    padded = np.pad(medians, 1, mode="edge")
    return np.repeat(np.max([padded[:-2], medians, padded[2:]], axis=0), _BLOCK)[: len(steps)]


def _keeps_its_rate(steps: Array) -> bool:
    """Whether every stretch takes as long as the mean step says, give or take jitter and the stamps' resolution."""
    mean = steps.mean()
    if np.ptp(steps) < 0.01 * mean:
        return True
    jitter = min(float(np.median(np.abs(np.diff(steps)))), 0.1 * mean)
    lag = np.append(0, np.cumsum(steps - mean))
    rounding = 1.5 * np.quantile(steps, 0.99) or steps.max()
    return all(
        np.abs(lag[window:] - lag[:-window]).max() < rounding + window * (0.01 * mean + jitter)
        for window in (_BLOCK, 4 * _BLOCK)
        if window < len(lag)
    )


def _time_weighted_median(steps: Array) -> float:
    ordered = np.sort(steps)
    elapsed = np.cumsum(ordered)
    return float(ordered[np.searchsorted(elapsed, elapsed[-1] / 2)])
