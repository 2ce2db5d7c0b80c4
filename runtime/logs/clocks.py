"""Which column gives each signal its time, and in what unit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from .log import ColumnKey, Log

Array = NDArray[np.float64]
# "known" and "assumed" stamps are in seconds. "ticks" have no unit that can be told, and a "counter" numbers the rows.
Scale = Literal["known", "assumed", "ticks", "counter"]

_TIME_NAME = re.compile(r"(elapsed |date )?(time|timestamp|datetime|date|elapsed|seconds|millis|micros)( \w+)*")
_TIME_WORD = re.compile(
    r"\b(t|tout|\w*time\w*|date|stamp|clock|epoch|elapsed|zeit\w*|temps|tiempo|tempo|[mun]s|sec|second|millis|micros)s?\b"
)
_COUNTER_WORD = re.compile(
    r"\b([kni]|idx|index|row|sample|step|frame|cycle|iter|iteration|seq|tick|count|counter|unnamed)s?\b"
)
_SECONDS_PER_UNIT = {
    spelling: seconds
    for seconds, spellings in {
        1e-9: "ns nsec nanos nanosecond nanoseconds",
        1e-6: "us μs usec micros microsecond microseconds",
        1e-3: "ms msec millis millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for spelling in spellings.split()
}
_UNIX_TIMES = (1e9, 4.1e9)  # the years 2001 to 2099, in seconds
_SPREADSHEET_DAYS = (36_526, 73_050)  # the years 2000 to 2099
_TICKS_FROM = 1000  # a step this large, with no unit, is more likely ticks than seconds
_SHORTEST_CLOCK = 8  # fewer rows may rise evenly by chance
_SHORTEST_EXPERIMENT = 50  # a clock that restarts more often than this is a counter wrapping round
_INSPECTED_ROWS = 100_000
_EVEN = 0.8  # the share of steps that are within half of the usual one


@dataclass(frozen=True, eq=False)
class Clock:
    """A time column, or with no name the rows' own order. A sample's time is `origin` plus its stamp."""

    name: str
    stamps: Array
    origin: float = 0.0
    scale: Scale = "ticks"
    notes: tuple[str, ...] = ()
    doubt: str = ""  # what was supposed about its unit


def clocks_of(log: Log, signals: Sequence[int], time: ColumnKey | None = None) -> list[Clock]:
    """The clock of each column in `signals`. `time` names one for all, or is "none" to do without."""
    if time == "none":
        chosen: list[int | None] = [None] * len(signals)
    elif time is not None:
        chosen = [log.index(time)] * len(signals)
    else:
        chosen = [log.columns[signal].clock for signal in signals]
        if None in chosen and (candidates := _candidates(log, set(signals))):
            chosen = [_own_clock(log, s, candidates) if c is None else c for s, c in zip(signals, chosen, strict=True)]
    _check_lengths(log, signals, chosen)
    clocks: dict[int | None, Clock] = {}
    for column in dict.fromkeys(chosen):
        twins = (c for k, c in clocks.items() if k is not None and column is not None and _same(log, k, column))
        clocks[column] = next(twins, None) or _read_clock(log, column)
    return [clocks[column] for column in chosen]


def is_clock(log: Log, column: int) -> bool:
    """Dates, or a column that is named like a time or a row number, and counts up like one."""
    name = _words(log.names[column])
    if log.columns[column].origin is not None or name in ("time", "timestamp"):
        return True
    return bool(_TIME_WORD.search(name) or _COUNTER_WORD.search(name)) and _rises(log, column)


def rises_evenly(log: Log, column: int) -> bool:
    return len(log) >= _SHORTEST_CLOCK and _evenness(log, column) > _EVEN


def _candidates(log: Log, taken: set[int]) -> list[int]:
    """Dates, and columns that are named like a time; failing those, a first column that rises evenly."""
    free = [k for k, c in enumerate(log.columns) if k not in taken and (c.fault or np.isfinite(c.values).any())]
    names = {k: _words(log.names[k].rpartition(".")[2]) or _words(log.names[k]) for k in free}
    named = [k for k in free if log.columns[k].origin is not None or _TIME_NAME.fullmatch(names[k])]
    likely = [k for k in free if k not in named and _may_be_time(log, k, names[k], has_rival=bool(named))]
    rising = [k for k in sorted([*named, *likely]) if _rises(log, k)]
    return rising or named or [k for k in free[:1] if k == 0 and _evenness(log, k) > _EVEN]


def _may_be_time(log: Log, column: int, words: str, has_rival: bool) -> bool:
    """A temperature T and a heater's time on may rise too, but they seldom rise at every row."""
    unit = log.units[column].casefold()
    if log.columns[column].fault or not (unit in _SECONDS_PER_UNIT if unit else _TIME_WORD.search(words)):
        return False
    if not unit and re.match(r"T([\W\d_]|out|$)", log.names[column]):
        return not has_rival and _evenness(log, column) > _EVEN
    steps = np.diff(_inspected(log, column))
    return _evenness(log, column) > _EVEN or bool(np.sum(steps > 0) > 0.95 * len(steps))


def _own_clock(log: Log, signal: int, candidates: list[int]) -> int:
    """Narrow the candidates down by the cells that they fill, by their names, and by their places."""
    if len(candidates) == 1:
        return candidates[0]

    def prefer(suitable: list[int]) -> None:
        candidates[:] = suitable or candidates

    candidates = list(candidates)
    filled = {k: np.isfinite(log.column(k)) for k in (signal, *candidates)}
    counts = {k: np.count_nonzero(cells) for k, cells in filled.items()}
    structure, _, name = log.names[signal].rpartition(".")
    prefer([k for k in candidates if np.count_nonzero(filled[k] & filled[signal]) > 0.9 * counts[signal]])
    prefer([k for k in candidates if log.names[k].rpartition(".")[0] == structure])
    prefer([k for k in candidates if len(log.columns[k].values) == len(log.columns[signal].values)])
    prefer([k for k in candidates if counts[k] < 1.1 * counts[signal]])

    best = max(candidates, key=lambda k: (round(_evenness(log, k), 1), _stated_unit(log, k) is not None))
    prefer([k for k in candidates if k == best or _overlap(log, k, best)])
    words = set(_words(name).split())
    prefer([k for k in candidates if words & set(_TIME_WORD.sub("", _words(log.names[k].rpartition(".")[2])).split())])
    # In a table of pairs, such as time, u, time, y, each clock stands before its signals.
    if all(k + 1 < len(log.names) and k + 1 not in candidates for k in candidates):
        prefer([k for k in candidates if k < signal][-1:])
    return best if best in candidates else candidates[0]


def _check_lengths(log: Log, signals: Sequence[int], clocks: Sequence[int | None]) -> None:
    """Vectors of very different lengths on one clock were sampled at different rates, so their rows do not pair."""
    for clock in set(clocks):
        together = [signal for signal, own in zip(signals, clocks, strict=True) if own == clock]
        lengths = {log.names[k]: len(log.columns[k].values) for k in together + ([] if clock is None else [clock])}
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        if lengths[short] < 0.9 * lengths[long]:
            raise InputError(
                f"In '{log.source}', '{short}' has {lengths[short]:,} samples and '{long}' has {lengths[long]:,}, so "
                "they cannot share one clock. Save a time vector of its own length with each signal, and leave out "
                "--time; or cut them to one length."
            )


def _read_clock(log: Log, column: int | None) -> Clock:
    if column is None:
        return Clock("", np.arange(len(log), dtype=np.float64))
    name = log.names[log.usable(column + 1)]
    where = f"'{name}' of '{log.source}'"
    inspected = _inspected(log, column)
    steps = np.diff(inspected)
    step = float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0
    middle = float(np.sort(inspected)[len(inspected) // 2])  # subtracted first, so that no digits are lost
    stamps = log.column(column) - middle
    notes = []
    if wraps := _unwrap(stamps, step):
        notes.append(f"{where} restarts {wraps} times; read as a counter that wraps round.")

    seconds, doubt = _stated_unit(log, column), ""
    scale: Scale = "known"
    if seconds is None and (unit := _unix_unit(middle, step)):
        seconds = _SECONDS_PER_UNIT[unit]
        notes.append(f"{where} is read as Unix time in {unit}.")
    elif seconds is None and _counts_days(name, middle, step):
        seconds = _SECONDS_PER_UNIT["day"]
        notes.append(f"{where} is read as a spreadsheet's dates, in days.")
    elif seconds is None:
        seconds = 1.0
        scale, doubt = _unitless(where, name, step)
    origin = middle * seconds + (log.columns[column].origin or 0.0)
    return Clock(name, stamps * seconds, origin, scale, tuple(notes), doubt)


def _unitless(where: str, name: str, step: float) -> tuple[Scale, str]:
    remedy = f"put the unit in its heading, as in '{name} [{'us' if step >= _TICKS_FROM else 'ms'}]'."
    if _looks_like_ticks(step):
        return "ticks", (
            f"{where} steps by {step:g} in no known unit: {step * 1e-3:g} s if that is ms, {step * 1e-6:g} s if us, "
            f"{step * 1e-9:g} s if ns. The sample time is left unknown; give --sample-time, or {remedy}"
        )
    counts_rows = step == 1 and not (_TIME_WORD.search(_words(name)) or _TIME_NAME.fullmatch(_words(name)))
    doubt = f"{where} has no unit, and is read as seconds."
    if step >= 1:
        doubt += f" If steps of {step:.4g} s are wrong, {remedy}"
    return "counter" if counts_rows else "assumed", doubt


def _looks_like_ticks(step: float) -> bool:
    """Slow plants are logged every so many minutes, and controllers every so many thousand ticks."""
    return step >= _TICKS_FROM and not (step % 60 == 0 and step % 1000 != 0 and step <= _SECONDS_PER_UNIT["day"])


def _unix_unit(stamp: float, step: float) -> str | None:
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_TIMES[0] < stamp * _SECONDS_PER_UNIT[unit] < _UNIX_TIMES[1]:
            # Half an hour of uptime in us looks like Unix time in s, but for its steps; likewise ns and ms.
            uptime = {"s": _looks_like_ticks(step), "ms": step >= 1e5 and step % 60_000 != 0}.get(unit, False)
            return None if uptime else unit
    return None


def _counts_days(name: str, stamp: float, step: float) -> bool:
    """Seconds since midnight have the same size, but are not named as dates, and seldom step by 1/86,400."""
    seconds = step * _SECONDS_PER_UNIT["day"]
    is_whole = any(abs(seconds / whole - 1) < 0.005 for whole in (1, 2, 5, 10, 15, 20, 30, 60))
    return _SPREADSHEET_DAYS[0] < stamp < _SPREADSHEET_DAYS[1] and (is_whole or _words(name).startswith("date"))


def _stated_unit(log: Log, column: int) -> float | None:
    """Seconds per unit, from a heading such as `time (ms)`, `time_us` or `TimeUS`."""
    if log.columns[column].origin is not None:
        return 1.0
    name = log.names[column]
    last_word = re.split(r"[ _/.]", name)[-1]
    suffix = re.sub(r"^.*(time|stamp)(?=\w\w)", "", last_word.casefold())
    spellings = [log.units[column]] if log.units[column] else [last_word, suffix, _words(name).rpartition(" ")[2]]
    return next((_SECONDS_PER_UNIT[unit] for unit in map(str.casefold, spellings) if unit in _SECONDS_PER_UNIT), None)


def _unwrap(stamps: Array, step: float) -> int:
    """If the stamps keep falling back over their whole range, make them run on. Returns how often they fell."""
    filled = np.isfinite(stamps)
    steps = np.diff(stamps[filled])
    falls = steps[steps < 0]
    often = 2 < len(falls) < len(steps) / 2 and len(falls) * _SHORTEST_EXPERIMENT > len(steps)
    if not (often and np.ptp(falls) < 1.5 * step and np.ptp(stamps[filled]) < -2 * falls.max()):
        return 0
    stamps[filled] += np.append(0, np.cumsum(steps < 0)) * (step - np.median(falls))
    return len(falls)


def _words(name: str) -> str:
    """`TimeUS` as "time us", and `%time_2` as "time"."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _inspected(log: Log, column: int) -> Array:
    values = log.columns[column].values
    return values[np.isfinite(values)][:_INSPECTED_ROWS]


def _rises(log: Log, column: int) -> bool:
    """A coarse clock repeats itself, and any may restart."""
    steps = np.diff(_inspected(log, column))
    return bool(np.sum(steps > 0) > max(5 * int(np.sum(steps < 0)), len(steps) / 20))


def _evenness(log: Log, column: int) -> float:
    steps = np.diff(_inspected(log, column))
    rising = steps[steps > 0]
    return float(np.mean(np.abs(steps / np.median(rising) - 1) < 0.5)) if len(rising) else 0.0


def _overlap(log: Log, first: int, second: int) -> bool:
    """Whether two columns cover much the same stretch of time."""
    if log.columns[first].fault or log.columns[second].fault:
        return False
    clocks = [_read_clock(log, column) for column in (first, second)]
    starts, ends = np.transpose([c.origin + np.array([np.nanmin(c.stamps), np.nanmax(c.stamps)]) for c in clocks])
    return bool(ends.min() - starts.max() > 0.5 * (ends.max() - starts.min()))


def _same(log: Log, first: int, second: int) -> bool:
    one, other = log.columns[first], log.columns[second]
    return one.origin == other.origin and np.array_equal(one.values, other.values, equal_nan=True)
