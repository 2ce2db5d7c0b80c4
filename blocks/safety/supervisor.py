"""A plain guard between any controller and its actuators, which shares no state with it."""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ... import codegen as tt
from ...codegen import InputError, Program, Value
from ..arguments import broadcast_setting, range_of

LOWEST_VALID = 2.0**-10  # of a sensor's range, above its low end
MAX_PATIENCE = 10_000
MEMORY = 32  # samples in the running means of a sensor's noise and trend
NOISY_STEPS = 2.5  # quantisation alone gives second differences of up to two steps
# So many repeats are too unlikely for a sensor that had this fraction of noisy samples.
FEW_REPEATS, MANY_REPEATS, VERY_NOISY, NOISY = 10, 32, 0.9, 0.5
LARGE_MOVE, FULL = 0.2, 0.98  # of the commands' range
MISSED_RISE = 0.025  # of a sensor's range


class Trip(IntEnum):
    """Why a supervisor cut the commands."""

    NONE = 0
    STUCK = 1
    LOST = 2
    OVER_LIMIT = 3


def supervisor(
    outputs: Value,
    commands: Value,
    *,
    limit: ArrayLike,
    stuck_after: int | Literal["auto"] | None = "auto",
    respond_within: int = 100,
) -> Program:
    """`step` takes the outputs and the commands, and gives the commands to apply and a `Trip`.

    It trips when an output is over `limit`, is missing or at the low end of its range, or is stuck. Every command is
    then at the low end of its range until the state is initialised again. A missing command is also held there, for
    that sample. No call is refused.

    A sensor is stuck when its noise stops, or it ignores a large move of the commands for `respond_within` samples.
    Given a number, `stuck_after` is in place of those rules: so many repeats of a reading.
    """
    low, high = range_of(outputs, "outputs")
    off, full = range_of(commands, "commands")
    lowest = low + LOWEST_VALID * (high - low)
    limits = broadcast_setting(limit, outputs.shape, "the limit")
    if np.any((limits <= lowest) | (limits >= high)):
        raise InputError(f"the limit must lie inside the range of '{outputs.signal.name}', or it cannot be seen.")
    counts = range(1, MAX_PATIENCE + 1)
    if stuck_after not in ("auto", None) and stuck_after not in counts:
        raise InputError(f"stuck_after must be 'auto', 1 to {MAX_PATIENCE:,} samples, or None for no such check.")
    if respond_within not in counts:
        raise InputError(f"respond_within is {respond_within!r}. Use from 1 to {MAX_PATIENCE:,} samples.")
    measured, wanted = (tt.declare(replace(v.signal, optional=True)) for v in (outputs, commands))

    with tt.named("supervisor"):
        # A missing sample is NaN or the lowest code, and either way is not greater than anything.
        valid = measured > lowest
        readings = tt.where(valid, measured, low)
        wanted_or_off = tt.where(wanted > off, wanted, off)
        causes = tt.where(valid, 0, Trip.LOST)
        updates = {}
        if stuck_after is not None:
            last = tt.state("last readings", outputs.shape, initial=low, low=low, high=high)
            max_repeats = MAX_PATIENCE if stuck_after == "auto" else stuck_after
            repeats = tt.state("repeats", outputs.shape, low=0, high=max_repeats)
            updates = {last: readings, repeats: tt.where(readings == last, tt.minimum(repeats + 1, max_repeats), 0)}
            if stuck_after == "auto":
                started = last > lowest
                step = tt.where(started, (readings - last) / (high - low), 0)
                effort = tt.mean((wanted_or_off - off) / (full - off))
                silent, noise_updates = _fell_silent(step, started * (readings != last), updates[repeats])
                deaf, response_updates = _ignores_commands(step, updates[repeats], started, effort, respond_within)
                stuck = tt.maximum(silent, deaf)
                updates |= noise_updates | response_updates
            else:
                stuck = updates[repeats] == stuck_after
            causes = tt.maximum(causes, tt.where(stuck, Trip.STUCK, 0))
        causes = tt.where(readings > limits, Trip.OVER_LIMIT, causes)
        first = tt.state("first trip", low=0, high=max(Trip))
        trip = updates[first] = tt.where(first > 0, first, tt.max(causes))
        allowed = tt.where(trip > 0, off, wanted_or_off)
    return tt.program([measured, wanted], {f"allowed {commands.signal.name}": allowed, "trip": trip}, updates)


def _fell_silent(step: Value, changed: Value, repeats: Value) -> tuple[Value, dict[Value, Value]]:
    """Whether a sensor whose noise spanned several of its steps has stopped changing. Steps are fractions of range."""
    last_step = tt.state("last steps", step.shape, low=-1, high=1)
    resolution = tt.state("resolutions", step.shape, initial=1, low=0, high=1)
    noisy_fraction = tt.state("noisy fractions", step.shape, initial=0.4, low=0, high=1)

    # The smallest step of late. It creeps up, since a sensor may be finer in one part of its range than in another.
    crept = tt.minimum(resolution * (1 + 1 / MEMORY), 1)
    next_resolution = tt.where(changed, tt.minimum(abs(step), crept), resolution)
    noisy = abs(step - last_step) > NOISY_STEPS * next_resolution
    next_fraction = noisy_fraction + (noisy - noisy_fraction) / MEMORY
    few, many = (
        (repeats == count) * (next_fraction > fraction * (1 - 1 / MEMORY) ** count)
        for count, fraction in ((FEW_REPEATS, VERY_NOISY), (MANY_REPEATS, NOISY))
    )
    return tt.maximum(few, many), {last_step: step, resolution: next_resolution, noisy_fraction: next_fraction}


def _ignores_commands(
    step: Value, repeats: Value, started: Value, effort: Value, respond_within: int
) -> tuple[Value, dict[Value, Value]]:
    """Whether a reading has stood still for too long under an effort, from 0 to 1, that should have moved it."""
    mean_effort = tt.state("mean effort", low=0, high=1)
    low, high = (tt.state(f"{side} resting efforts", step.shape, low=0, high=1) for side in ("lowest", "highest"))
    trend = tt.state("trends", step.shape, low=-1, high=1)
    longest = 3 * MAX_PATIENCE
    waited = tt.state("waits", step.shape, low=0, high=longest)
    upward = tt.state("pushed up", step.shape, low=0, high=1)
    learned = tt.state("patience", step.shape, low=0, high=longest)  # zero until the reading first changes

    # The efforts that explain this reading: that of the sample when it appeared, and the mean up to then.
    next_mean = tt.where(tt.max(started), mean_effort + (effort - mean_effort) / MEMORY, effort)
    unchanged = repeats > 0
    next_low = tt.where(unchanged, low, tt.minimum(effort, next_mean))
    next_high = tt.where(unchanged, high, tt.maximum(effort, next_mean))
    raised, lowered = effort - next_high > LARGE_MOVE, next_low - effort > LARGE_MOVE
    saturated = effort > FULL
    pushed_up = tt.maximum(raised, saturated)
    # Dither and switching come back to those efforts or pass them, which starts the wait afresh.
    pushed = unchanged * tt.where(upward, pushed_up, lowered)
    next_waited = tt.where(pushed, tt.minimum(waited + 1, longest), 0)

    # A start from cold is given longer, and shows how slow the plant is.
    known = learned > 0
    patience = tt.where(known, learned, tt.where(tt.maximum(raised, lowered), respond_within, 3 * respond_within))
    first_change = started * (1 - unchanged) * (1 - known)
    next_learned = tt.where(first_change, tt.clip(2 * waited, respond_within, longest), learned)

    # A rise under full effort does not stop dead.
    next_trend = trend + (step - trend) / MEMORY
    missed_rise = next_trend * tt.minimum(next_waited, MEMORY)
    stalled = saturated * (next_waited >= FEW_REPEATS) * (missed_rise > MISSED_RISE)
    updates = {mean_effort: next_mean, low: next_low, high: next_high, trend: next_trend, upward: pushed_up}
    return tt.maximum(next_waited >= patience, stalled), updates | {waited: next_waited, learned: next_learned}
