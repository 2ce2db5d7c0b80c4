"""Cutting a log into records: stretches of evenly spaced samples with nothing missing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from .log import ColumnKey, Log

_TIME_NAME = re.compile(r"(elapsed|date)?[ _]?(time|timestamp|date|elapsed|seconds|millis|micros)([ _/]\w+)?")
_CLOCK_WORD = re.compile(
    r"\b(t|[kni]|idx|index|row|sample|step|frame|cycle|iter|iteration|seq|tick|count|counter|clock|epoch|stamp"
    r"|\w*time\w*|date|elapsed|ms|us|ns|sec|second|millis|micros|unnamed)s?\b"
)
_SHORTEST_CLOCK = 8  # fewer rows may rise evenly by chance
_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "micros": 1e-6, "ms": 1e-3, "msec": 1e-3, "millis": 1e-3}
_SECONDS_PER_UNIT |= {"s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "d": 86400.0, "days": 86400.0}
_SECONDS_PER_UNIT |= {"min": 60.0, "minutes": 60.0, "h": 3600.0, "hr": 3600.0, "hours": 3600.0}
_GAP = 1.5  # in typical steps
_SHORTEST_EXPERIMENT = 50  # a clock that restarts more often than this is a counter wrapping round


@dataclass(frozen=True)
class Timeline:
    """`breaks[k]` is true where sample k does not follow on from sample k - 1."""

    breaks: NDArray[np.bool_]
    sample_time: float | None = None
    notes: tuple[str, ...] = ()


def read_timeline(log: Log, signals: Sequence[ColumnKey], time: ColumnKey | None = None) -> Timeline:
    """Sample time and gaps from the column `time`. None looks for it outside `signals`; "none" does without."""
    breaks = np.zeros(len(log), dtype=bool)
    if time == "none":
        return Timeline(breaks)
    column = _find_clock(log, {log.index(key) for key in signals}) if time is None else log.index(time)
    if column is None or len(log) < 2:
        return Timeline(breaks)
    name = log.names[column]
    clock = log.select([column + 1])[:, 0]
    steps = np.diff(clock)
    forward, backward = steps[steps > 0], steps[steps < 0]
    if len(forward) <= len(backward):
        raise InputError(
            f"The time column '{name}' of '{log.source}' does not rise. Sort the rows oldest first, "
            "name another column with --time, or pass --time none if the rows are evenly spaced."
        )
    typical = float(np.median(forward))
    notes = []
    if len(backward) > 2 and len(backward) * _SHORTEST_EXPERIMENT > len(log) and np.ptp(backward) < _GAP * typical:
        steps[steps < 0] += typical - np.median(backward)
        notes.append(f"'{name}' of '{log.source}' restarts {len(backward)} times; read as a counter that wraps round.")

    # A late stamp is followed by a short step, or an early one preceded by it. A lost sample is not.
    padded = np.pad(steps, 1, constant_values=typical)
    neighbour = np.fmin(padded[:-2], padded[2:])
    jitter = (neighbour > 0) & (steps + neighbour < (_GAP + 1) * typical)
    breaks[1:] = np.isnan(steps) | (steps < 0) | ((steps > _GAP * typical) & ~jitter)
    if breaks.any():
        notes.append(f"'{name}' of '{log.source}' jumps at {list_rows(log.rows[breaks])}; the record is split there.")
    if (steps == 0).any():
        repeats = list_rows(log.rows[1:][steps == 0])
        notes.append(f"'{name}' of '{log.source}' repeats at {repeats}; the rows are taken as evenly spaced.")
    unit = (log.units[column] or re.split(r"[ _/]", name)[-1]).casefold()
    scale = 1.0 if column in log.date_columns else _SECONDS_PER_UNIT.get(unit)
    if scale is None:
        scale = 1.0
        notes.append(
            f"'{name}' of '{log.source}' gives the time in no known unit; its steps of {typical:g} are read as s."
        )
    return Timeline(breaks, float(f"{steps[~breaks[1:]].mean() * scale:.6g}"), tuple(notes))


def split_records(
    log: Log, signals: Sequence[ColumnKey], time: ColumnKey | None = None
) -> tuple[list[slice], Timeline]:
    """The stretches of `log` with no gap in time and no empty cell in `signals`. The notes say where it was cut."""
    empty = np.isnan(log.select(signals))
    timeline = read_timeline(log, signals, time)
    notes = [
        f"'{log.names[log.index(key)]}' of '{log.source}' is empty at {list_rows(log.rows[cells])}; "
        "the record is split there."
        for key, cells in zip(signals, empty.T, strict=True)
        if cells.any()
    ]
    complete = np.count_nonzero(empty, axis=1) == 0
    joined = complete[1:] & complete[:-1] & ~timeline.breaks[1:]
    starts = np.flatnonzero(complete & ~np.append(False, joined))
    stops = np.flatnonzero(complete & ~np.append(joined, False)) + 1
    records = [slice(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return records, Timeline(timeline.breaks, timeline.sample_time, (*timeline.notes, *notes))


def _find_clock(log: Log, taken: set[int]) -> int | None:
    """A column of dates or one named like a time; failing that, a first column or a "t" that rises evenly."""
    free = [
        i for i in range(len(log.names)) if i not in taken and (log.faults[i] or np.isfinite(log.values[:, i]).any())
    ]
    named = [i for i in free if i in log.date_columns or _TIME_NAME.fullmatch(log.names[i].casefold())]
    if named:
        return max(named, key=lambda index: _evenness(log.values[:, index]))
    likely = [i for i in free if i == 0 or re.fullmatch(r"t([ _/]\w+)?", log.names[i].casefold())]
    return next((index for index in likely if _evenness(log.values[:, index]) > 0.8), None)


def is_clock(log: Log, column: int) -> bool:
    """Dates, or a column that is named like a time or a row number, and counts up like one."""
    name = re.sub(r"[_\d]", " ", log.names[column].casefold())
    if column in log.date_columns or name in ("time", "timestamp"):
        return True
    steps = np.diff(log.values[:, column])
    rises, falls = int(np.sum(steps > 0)), int(np.sum(steps < 0))
    # A coarse clock repeats itself, and any may restart.
    return bool(_CLOCK_WORD.search(name)) and rises > max(10 * falls, len(steps) / 20)


def rises_evenly(log: Log, column: int) -> bool:
    values = log.values[:, column]
    return len(values) >= _SHORTEST_CLOCK and _evenness(values[np.isfinite(values)]) > 0.8


def _evenness(clock: NDArray[np.float64]) -> float:
    steps = np.diff(clock)
    rising = steps[steps > 0]
    return float(np.mean(np.abs(steps / np.median(rising) - 1) < _GAP - 1)) if len(rising) else 0.0


def list_rows(rows: NDArray[np.int64]) -> str:
    more = f" and {len(rows) - 3} more" if len(rows) > 3 else ""
    return f"row{'s' if len(rows) > 1 else ''} {', '.join(map(str, rows[:3]))}{more}"
