"""A file of set points and disturbances, as a row for each sample of a controller."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...blocks import PlantModel
from ...codegen import Array, InputError
from ...runtime.logs.clocks import clocks_of
from ...runtime.logs.log import ColumnKey, Log, list_rows, plain_name

MAX_SAMPLES = 2_000_000


def read_schedule(
    log: Log,
    plant: PlantModel,
    names: Sequence[str],
    outputs: Sequence[ColumnKey] = (),
    inputs: Sequence[ColumnKey] = (),
    time: ColumnKey | None = None,
) -> tuple[Array, list[str]]:
    """The rows, and notes on the clock. Each value holds until the next, and with no clock a row is a sample.

    names: the tracked outputs, and then any disturbances. outputs, inputs: their columns, if named otherwise.
    """
    tracked = [name for name in names if name in plant.outputs.labels]
    others = names[len(tracked) :]
    for option, given, wanted in ("outputs", outputs, tracked), ("inputs", inputs, others):
        if given and len(given) != len(wanted):
            raise InputError(f"--{option} takes a column for each of: {', '.join(wanted) or 'nothing here'}.")
    keys = [*(outputs or [_set_point_column(log, name) for name in tracked]), *(inputs or others)]
    units = dict(zip(plant.outputs.labels, plant.outputs.units, strict=True))
    units |= zip(plant.disturbances.labels, plant.disturbances.units, strict=True)
    log.check_units(keys, [units[name] for name in names])
    columns = [log.usable(key) for key in keys]
    clocks = clocks_of(log, columns, time)

    changes = []
    for column, clock in zip(columns, clocks, strict=True):
        values = log.column(column)
        rows = np.flatnonzero(np.isfinite(values))
        in_rows = not clock.name or clock.scale == "counter"
        when = np.arange(len(log), dtype=float) if in_rows else (clock.stamps + clock.origin) / plant.sample_time
        if len(wrong := rows[~(np.diff(when[rows], prepend=-np.inf) >= 0)]):
            where = f"'{clock.name}' of '{log.source}'"
            raise InputError(f"{where} is empty or runs backward at {list_rows(log.rows[wrong])}. Correct it there.")
        changes.append((when[rows], values[rows]))
    first, last = min(when[0] for when, _ in changes), max(when[-1] for when, _ in changes)
    for column, (when, _) in zip(columns, changes, strict=True):
        if when[0] > first:
            raise InputError(f"'{log.names[column]}' of '{log.source}' has no value at the start. Give it one.")
    if not 1 <= round(last - first) < MAX_SAMPLES:
        raise InputError(
            f"'{log.source}' lasts {last - first:,.6g} samples of {plant.sample_time:g} s, and a flight takes 1 to "
            f"{MAX_SAMPLES:,}. It ends at the last row, so check that row's time and its unit."
        )
    grid = np.arange(round(last - first) + 1)
    held = [values[np.searchsorted(np.round(when - first), grid, "right") - 1] for when, values in changes]
    notes = [f"'{c.name}' of '{log.source}' is read as seconds." for c in set(clocks) if c.name and c.scale == "ticks"]
    return np.column_stack(held), [*notes, *(note for clock in set(clocks) for note in clock.notes)]


def _set_point_column(log: Log, output: str) -> str:
    """A flight's own file has both."""
    labelled = f"{output} set point"
    return labelled if plain_name(labelled) in map(plain_name, log.names) else output
