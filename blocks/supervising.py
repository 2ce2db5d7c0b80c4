"""A plain guard between any controller and its actuators, which shares no state with it."""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from .. import codegen as tt
from ..codegen import InputError, Program, Value
from ..codegen.programs import variable
from .arguments import figures, range_of

LOWEST_VALID = 2.0**-10  # of a sensor's range, above its low end
LONGEST_PATIENCE = 10_000


class Trip(IntEnum):
    """Why a supervisor cut the commands."""

    NONE = 0
    STUCK = 1
    LOST = 2
    OVER_LIMIT = 3


def supervisor(outputs: Value, commands: Value, *, limit: ArrayLike, stuck_after: int | None = 10) -> Program:
    """`step` takes the outputs and the commands, and gives the commands to apply and a `Trip`.

    It trips when an output is over `limit`, is missing or at the low end of its range, or has repeated its reading
    `stuck_after` times. Every command is then at the low end of its range until the state is initialised again.
    A missing command is also held there, for that sample. No call is refused.
    """
    (low, high), off = range_of(outputs, "outputs"), range_of(commands, "commands").low
    lowest, limits = low + LOWEST_VALID * (high - low), figures(limit, outputs.shape, "the limit")
    if np.any((limits <= lowest) | (limits >= high)):
        raise InputError(f"the limit must lie inside the range of '{outputs.node.data.name}', or it cannot be seen.")
    if stuck_after is not None and not 1 <= stuck_after <= LONGEST_PATIENCE:
        raise InputError(f"stuck_after must be from 1 to {LONGEST_PATIENCE:,} samples, or None for no such check.")
    measured, wanted = (Value(variable(replace(v.node.data, optional=True)), v.shape) for v in (outputs, commands))

    with tt.named("supervisor"):
        # A missing sample is NaN or the lowest code, and either way is not greater than anything.
        valid = measured > lowest
        readings = tt.where(valid, measured, low)
        causes, updates = tt.where(valid, 0, Trip.LOST), {}
        if stuck_after is not None:
            last = tt.state("last readings", outputs.shape, initial=low, low=low, high=high)
            repeats = tt.state("repeats", outputs.shape, low=0, high=stuck_after)
            updates = {last: readings, repeats: tt.where(readings == last, tt.minimum(repeats + 1, stuck_after), 0)}
            causes = tt.maximum(causes, tt.where(updates[repeats] == stuck_after, Trip.STUCK, 0))
        causes = tt.where(readings > limits, Trip.OVER_LIMIT, causes)
        first = tt.state("first trip", low=0, high=max(Trip))
        trip = updates[first] = tt.where(first > 0, first, tt.max(causes))
        allowed = tt.where(trip > 0, off, tt.where(wanted > off, wanted, off))
    return tt.program([measured, wanted], {f"allowed {commands.node.data.name}": allowed, "trip": trip}, updates)
