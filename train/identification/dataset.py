"""The signals that a model is fitted to: checked, put on one grid, cut at gaps and standardised."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from ...runtime.logs.alignment import SAME_RATE, Aligned, align
from ...runtime.logs.log import ColumnKey, Log
from ...runtime.logs.timeline import LONGEST_STRETCH

Array = NDArray[np.float64]
Indices = NDArray[np.int64]

SHORTEST_RECORD = 16
FEWEST_ROWS = 80
_MARGIN = 1.0  # spans of the data, on each side
_SHORTEST_PLATEAU = 8


@dataclass(frozen=True, eq=False)
class Signals:
    """The inputs or the outputs. `values` is standardised; the ranges are in physical units."""

    names: tuple[str, ...]
    units: tuple[str, ...]
    values: Array
    mean: Array
    deviation: Array
    seen: Array  # lowest and highest value in the data
    limits: Array  # where the model saturates

    def __len__(self) -> int:
        return len(self.names)

    def standardise(self, physical: Array) -> Array:
        return (physical - self.mean) / self.deviation

    def physical(self, standardised: Array) -> Array:
        return standardised * self.deviation + self.mean


@dataclass(frozen=True, eq=False)
class Dataset:
    inputs: Signals
    outputs: Signals
    records: tuple[slice, ...]  # the unbroken stretches
    sample_time: float | None
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.inputs.values)

    def record_of(self, row: int) -> slice:
        return self.records[int(np.searchsorted(self._starts, row, side="right")) - 1]

    def delayed_inputs(self, rows: Indices, taps: Indices) -> Array:
        """One column for each (delay, input) in `taps`. Before its record, an input is taken to have been steady."""
        earliest = self._starts[np.searchsorted(self._starts, rows, side="right") - 1]
        delayed = np.maximum(rows[..., None] - taps[:, 0], earliest[..., None])
        return np.asarray(self.inputs.values[delayed, taps[:, 1]])

    @cached_property
    def _starts(self) -> Indices:
        return np.array([record.start for record in self.records])


def gather(
    logs: Sequence[Log],
    inputs: Sequence[ColumnKey],
    outputs: Sequence[ColumnKey],
    time: ColumnKey | None = None,
    sample_time: float | None = None,
) -> Dataset:
    """Join the usable records of `logs`, at `sample_time` if that is given. Names and units come from the first log."""
    if not (logs and inputs and outputs):
        raise InputError("A fit needs a log, an input and an output. Name the columns with --inputs and --outputs.")
    if sample_time is not None and not 0 < sample_time < np.inf:
        raise InputError(f"The sample time is {sample_time:g}. Give a number of seconds above zero.")
    keys = [*inputs, *outputs]
    columns = [logs[0].index(key) for key in keys]
    names = tuple(logs[0].names[column] for column in columns)
    units = tuple(logs[0].units[column] for column in columns)
    for name, column in zip(names, columns, strict=True):
        if columns.count(column) > 1:
            raise InputError(f"Column '{name}' is listed twice among the inputs and outputs. List it once.")

    for log in logs:
        log.check_units(keys, units)
    tables = _at_one_rate(logs, inputs, outputs, time, sample_time)
    blocks: list[Array] = []
    notes: list[str] = []
    for log, table in zip(logs, tables, strict=True):
        usable, remarks = usable_records(table, log.source)
        blocks += usable
        notes += remarks

    sources = ", ".join(f"'{log.source}'" for log in logs)
    stops = np.cumsum([0, *map(len, blocks)]).tolist()
    if stops[-1] < FEWEST_ROWS:
        raise InputError(
            f"Too few rows: {sources} has {stops[-1]} usable rows of {', '.join(names)}, and a fit needs at least "
            f"{FEWEST_ROWS}. {' '.join([*notes, 'Record a longer log.'])}"
        )
    values = np.concatenate(blocks)
    for name, signal in zip(names, values.T, strict=True):
        if np.ptp(signal) == 0:
            raise InputError(
                f"Column '{name}' is constant: it is {signal[0]:g} in every usable row of {sources}, from row "
                f"{logs[0].rows[0]} to row {logs[-1].rows[-1]}. Leave it out, or record a log in which it varies."
            )

    split = len(inputs)
    measured = _signals(names[split:], units[split:], values[:, split:])
    for index, name in enumerate(measured.names):
        for side, level in enumerate(measured.seen[:, index]):
            if _saturates(values[:, split + index], level):
                measured.limits[side, index] = level
                notes.append(f"'{name}' saturates at {level:g}, so the model does too.")
    return Dataset(
        _signals(names[:split], units[:split], values[:, :split]),
        measured,
        tuple(map(slice, stops[:-1], stops[1:])),
        next((table.sample_time for table in tables if table.sample_time), None),
        tuple(notes),
    )


def usable_records(table: Aligned, source: str) -> tuple[list[Array], list[str]]:
    """The values of each unbroken stretch that is long enough, and notes on the rest."""
    records = table.records
    notes = [*table.notes, *(f"{gap}; the record is split there." for gap in table.gaps)]
    if dropped := sum(_length(record) for record in records if _length(record) < SHORTEST_RECORD):
        notes.append(f"{dropped} rows of '{source}' are left out, in stretches under {SHORTEST_RECORD} rows.")
    return [table.values[record] for record in records if _length(record) >= SHORTEST_RECORD], notes


def _at_one_rate(
    logs: Sequence[Log],
    inputs: Sequence[ColumnKey],
    outputs: Sequence[ColumnKey],
    time: ColumnKey | None,
    sample_time: float | None,
) -> list[Aligned]:
    """Logs that differ in sample time are brought to the slowest."""
    tables = [align(log, inputs, outputs, time, sample_time) for log in logs]
    steps = {log.source: table.sample_time for log, table in zip(logs, tables, strict=True) if table.sample_time}
    known = [table.sample_time for table in tables if table.sample_time]
    if not known or max(known) < (1 + SAME_RATE) * min(known):
        return tables
    if max(known) > LONGEST_STRETCH * min(known):
        listing = ", ".join(f"{step:g} s in '{source}'" for source, step in steps.items())
        raise InputError(
            f"The logs have very different sample times: {listing}. Check the units of their time columns, or choose "
            "one rate with --sample-time."
        )
    return [align(log, inputs, outputs, time, max(known)) for log in logs]


def _length(record: slice) -> int:
    return int(record.stop - record.start)


def _signals(names: tuple[str, ...], units: tuple[str, ...], values: Array) -> Signals:
    mean, deviation = values.mean(axis=0), values.std(axis=0)
    seen = np.array([values.min(axis=0), values.max(axis=0)])
    limits = seen + _MARGIN * np.outer([-1, 1], seen[1] - seen[0])
    return Signals(names, units, (values - mean) / deviation, mean, deviation, seen, limits)


def _saturates(signal: Array, level: float) -> bool:
    """Whether the signal runs into `level` at speed and stays there exactly, as no signal settling by itself does."""
    flat = signal == level
    steps = np.abs(np.diff(signal))
    elsewhere = steps[~flat[1:]]
    if not len(elsewhere) or np.mean(elsewhere == 0) > 0.2:
        return False
    arrivals = np.flatnonzero(flat[3:-_SHORTEST_PLATEAU] & ~flat[2 : -_SHORTEST_PLATEAU - 1]) + 3
    brisk = np.median(elsewhere)
    return any(flat[k : k + _SHORTEST_PLATEAU].all() and abs(level - signal[k - 3]) > 1.5 * brisk for k in arrivals)
