"""The chosen signals of a log on one grid of time, without wild values, and with a note of all that was done."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...codegen import InputError
from .clocks import Array, Clock, clocks_of
from .log import ColumnKey, Log, list_rows
from .outliers import confirmed
from .resampling import SMOOTHED_FROM, Instants, held, interpolated, smoothed
from .spikes import patched, suspects, without
from .timeline import LONGEST_STRETCH, Indices, Mask, Timeline, complete_rows, read_timeline, refresh_period

SAME_RATE = 0.01  # sample times this close, as a fraction, count as one
_NAMED_OUTLIERS = 20


@dataclass(frozen=True, eq=False)
class Aligned:
    """Evenly spaced samples: those of the log itself, row for row, unless it had to be resampled."""

    values: Array  # the inputs, then the outputs; NaN where one is missing
    breaks: Mask  # true where a sample does not follow on from the one before
    rows: Indices  # the nearest row of the file, for messages
    sample_time: float | None
    notes: tuple[str, ...]  # what was done
    gaps: tuple[str, ...]  # where something is missing, as clauses
    is_resampled: bool = False

    @property
    def records(self) -> list[slice]:
        """The stretches with no gap in time and no missing value."""
        complete = complete_rows(self.values)
        joined = complete[1:] & complete[:-1] & ~self.breaks[1:]
        starts = np.flatnonzero(complete & ~np.append(False, joined))
        stops = np.flatnonzero(complete & ~np.append(joined, False)) + 1
        return list(map(slice, starts.tolist(), stops.tolist()))


@dataclass(frozen=True, eq=False)
class _Signal:
    name: str
    is_input: bool
    timeline: Timeline
    values: Array  # at the timeline's samples


def align(
    log: Log,
    inputs: Sequence[ColumnKey],
    outputs: Sequence[ColumnKey] = (),
    time: ColumnKey | None = None,
    sample_time: float | None = None,
) -> Aligned:
    """`time` names one clock for all, or is "none". `sample_time` resamples, or stands in for a clock with no unit."""
    columns = [log.usable(key) for key in (*inputs, *outputs)]
    clocks = clocks_of(log, columns, time)
    log, repeat_notes = _fresh_readings(log, columns, clocks, len(inputs))
    timelines = _timelines(log, columns, clocks)
    signals = [
        _Signal(log.names[column], k < len(inputs), timeline, log.column(column)[timeline.samples])
        for k, (column, timeline) in enumerate(zip(columns, timelines, strict=True))
    ]
    own_step = min(timeline.step for timeline in timelines[len(inputs) :] or timelines)
    step, seconds, unit_notes = _choose_step(log, timelines, own_step, sample_time)
    signals, outlier_notes = _without_outliers(log, signals, own_step)

    notes = [*(note for clock in dict.fromkeys(clocks) for note in clock.notes), *unit_notes, *repeat_notes]
    if len(repeats := timelines[0].repeats):
        where = f"'{clocks[0].name}' of '{log.source}'"
        notes.append(f"{where} repeats at {list_rows(log.rows[repeats])}; the rows are taken as evenly spaced.")
    if _is_on_grid(signals, step):
        aligned = _row_for_row(log, signals, columns)
    else:
        aligned = _resampled(log, signals, step)
        notes.append(_describe(log, signals, step, seconds))
    if not (seconds and sample_time and abs(seconds * step / sample_time - 1) < SAME_RATE):
        sample_time = seconds and float(f"{seconds * step:.6g}")
    return replace(aligned, sample_time=sample_time, notes=(*notes, *outlier_notes))


def has_whole_rows(log: Log, columns: Sequence[int], clocks: Sequence[Clock]) -> bool:
    """Whether the signals were sampled together, so that an empty cell is a loss and not another signal's turn."""
    filled = np.array([np.isfinite(log.column(column)) for column in columns])
    complete = np.logical_and.reduce(filled)
    count = np.count_nonzero(complete)
    adjacent = np.count_nonzero(complete[1:] & complete[:-1]) >= 0.8 * (count - 1)
    return len(set(clocks)) == 1 and bool(adjacent and 2 * count > filled.sum(axis=1).min())


def _fresh_readings(log: Log, columns: list[int], clocks: list[Clock], inputs: int) -> tuple[Log, list[str]]:
    """Empty the cells in which an output only repeats its last reading. With no clock, the rows set the rate."""
    cells, notes = list(log.columns), []
    commands = [cells[column].values for column in columns[:inputs]]
    for column, clock in zip(columns[inputs:], clocks[inputs:], strict=True):
        values = cells[column].values
        period, first = refresh_period(values, commands) if clock.scale in ("known", "assumed") else (1, 0)
        if period > 1:
            fresh = np.full(len(values), np.nan)
            fresh[first::period] = values[first::period]
            cells[column] = replace(cells[column], values=fresh)
            notes.append(f"'{log.names[column]}' of '{log.source}' has a fresh reading only every {period} rows.")
    return replace(log, columns=tuple(cells)), notes


def _timelines(log: Log, columns: list[int], clocks: list[Clock]) -> list[Timeline]:
    """One for each column. Columns that were sampled together share theirs."""
    if has_whole_rows(log, columns, clocks):
        return _end_to_end(log, [read_timeline(clocks[0], None, log.source, clocks[0].origin)]) * len(columns)
    distinct: list[Timeline] = []
    numbers: dict[tuple[Clock, bytes], int] = {}
    order = []
    for column, clock in zip(columns, clocks, strict=True):
        present = np.isfinite(log.column(column))
        if np.count_nonzero(present & np.isfinite(clock.stamps)) < 2:
            raise InputError(
                f"Column '{log.names[column]}' of '{log.source}' has under two samples with a time. Choose another."
            )
        order.append(numbers.setdefault((clock, np.packbits(present).tobytes()), len(distinct)))
        if order[-1] == len(distinct):
            distinct.append(read_timeline(clock, present, log.source, clocks[0].origin))
    distinct = _end_to_end(log, distinct)
    starts, ends = np.transpose([timeline.times[[0, -1]] for timeline in distinct])
    if starts.max() >= ends.min():
        spans = "; ".join(
            f"'{log.names[column]}' from {starts[k]:g} to {ends[k]:g} by '{clock.name or 'row'}'"
            for column, clock, k in zip(columns, clocks, order, strict=True)
        )
        raise InputError(
            f"The signals of '{log.source}' share no stretch of time: {spans}. Give their clocks one origin and a "
            "unit, or name one clock for all with --time."
        )
    return [distinct[number] for number in order]


def _end_to_end(log: Log, timelines: list[Timeline]) -> list[Timeline]:
    """Where the clocks restart, move each run to after the one before, so that time only rises."""
    runs = [np.split(line.times, np.flatnonzero(np.diff(line.times) < 0) + 1) for line in timelines]
    if len(counts := {len(pieces) for pieces in runs}) > 1:
        line = timelines[int(np.argmax([len(pieces) for pieces in runs]))]
        rows = log.rows[line.samples[1:][np.diff(line.times) < 0]]
        raise InputError(
            f"'{line.clock.name}' of '{log.source}' runs backward at {list_rows(rows)}, for some signals but not for "
            "others, so they cannot be paired. Sort the rows by time, or save each run as a log of its own."
        )
    if counts == {1}:
        return timelines
    starts = np.min([[piece[0] for piece in pieces] for pieces in runs], axis=0)
    lengths = np.max([[piece[-1] for piece in pieces] for pieces in runs], axis=0) - starts
    places = 2 * np.append(0, np.cumsum(lengths + max(line.step for line in timelines))[:-1])
    return [
        replace(line, times=np.concatenate([run - a + b for run, a, b in zip(pieces, starts, places, strict=True)]))
        for line, pieces in zip(timelines, runs, strict=True)
    ]


def _choose_step(
    log: Log, timelines: list[Timeline], own_step: float, wanted: float | None
) -> tuple[float, float | None, list[str]]:
    """The grid's step in the clocks' unit, that unit in seconds if it is known, and notes on it."""
    clocks = list(dict.fromkeys(timeline.clock for timeline in timelines))
    doubts = [clock.doubt for clock in clocks if clock.doubt]
    scales = {clock.scale for clock in clocks}
    if wanted is None:
        return own_step, None if "ticks" in scales else 1.0, doubts
    if abs(wanted / own_step - 1) < SAME_RATE and "ticks" not in scales:
        return own_step, 1.0, []
    if not clocks[0].name:
        return own_step, wanted / min(timeline.step for timeline in timelines), []
    too_fine = wanted * LONGEST_STRETCH < own_step * (1 + SAME_RATE)
    if scales & {"ticks", "counter"} or ("known" not in scales and (too_fine or wanted < own_step == 1)):
        where = f"'{clocks[0].name}' of '{log.source}'"
        note = f"{where} has no unit; a step of {own_step:g} is taken to be {wanted:g} s."
        return own_step, wanted / own_step, [note]
    if wanted * LONGEST_STRETCH < min(timeline.step for timeline in timelines) * (1 - SAME_RATE):
        raise InputError(
            f"'{log.source}' has a sample every {own_step:g} s by '{clocks[0].name}', too few for steps of {wanted:g} "
            "s. Use a faster log; or, if that column is wrong, correct its unit or pass --time none."
        )
    return wanted, 1.0, doubts


def _without_outliers(log: Log, signals: list[_Signal], step: float) -> tuple[list[_Signal], list[str]]:
    inputs = sum(signal.is_input for signal in signals)
    masks = [suspects(signal.values, signal.is_input) for signal in signals] if inputs < len(signals) else []
    if not any(mask.any() for mask in masks):
        return signals, []
    mended = [replace(signal, values=patched(signal.values, mask)) for signal, mask in zip(signals, masks, strict=True)]
    if _is_on_grid(signals, step):
        grid = _instants(signals[0].timeline)
        raw, clean = (np.array([signal.values for signal in version]).T for version in (signals, mended))
        breaks = grid.breaks
    else:
        grid = _grid(signals, step)
        (raw, breaks), (clean, _) = _sample(signals, grid), _sample(mended, grid)
    wild = confirmed(raw, clean, breaks, inputs)

    kept, notes = [], []
    for signal, mask, verdicts in zip(signals, masks, wild.T, strict=True):
        kept.append(signal)
        at = np.flatnonzero(mask)
        times = signal.timeline.times[at]
        # The instants on either side of a sample, which are one and the same if it lies on the grid.
        sides = [np.searchsorted(grid.times, times, side="right") - 1, np.searchsorted(grid.times, times)]
        at = at[verdicts[np.clip(sides, 0, len(verdicts) - 1)].any(axis=0)]
        if len(at):
            examples = ", ".join(f"{value:g}" for value in list(dict.fromkeys(signal.values[at].tolist()))[:3])
            rows = list_rows(log.rows[signal.timeline.samples[at]], _NAMED_OUTLIERS)
            notes.append(f"'{signal.name}' of '{log.source}' is wild ({examples}) at {rows}, and is left out there.")
            cells = np.bincount(at, minlength=len(mask)) > 0
            kept[-1] = replace(signal, values=without(signal.values, cells, signal.timeline.breaks))
    return kept, notes


def _is_on_grid(signals: list[_Signal], step: float) -> bool:
    timeline = signals[0].timeline
    shared = all(signal.timeline is timeline for signal in signals)
    return shared and timeline.is_even and timeline.step == step and timeline.has_every_row


def _row_for_row(log: Log, signals: list[_Signal], columns: list[int]) -> Aligned:
    timeline = signals[0].timeline
    values = np.full((len(signals), len(log)), np.nan)
    breaks = np.ones(len(log), dtype=bool)
    breaks[timeline.samples] = timeline.breaks
    gaps = [f"'{timeline.clock.name}' of '{log.source}' jumps at {list_rows(log.rows[breaks])}"] if breaks.any() else []
    for signal, column, cells in zip(signals, columns, values, strict=True):
        cells[:] = log.column(column)
        if (empty := np.isnan(cells)).any():
            gaps.append(f"'{signal.name}' of '{log.source}' is empty at {list_rows(log.rows[empty])}")
        cells[timeline.samples] = signal.values
    return Aligned(values.T, breaks, log.rows, None, (), tuple(gaps))


def _resampled(log: Log, signals: list[_Signal], step: float) -> Aligned:
    grid = _grid(signals, step)
    values, breaks = _sample(signals, grid)
    names_by_rows = defaultdict(list)
    for signal in signals:
        own = _own_instants(signal, grid)
        if own.breaks.any():
            after_gaps = signal.timeline.samples[np.isfinite(signal.values)][own.breaks]
            names_by_rows[list_rows(log.rows[after_gaps])].append(f"'{signal.name}'")
    gaps = [f"'{log.source}' has a gap in {', '.join(names)} before {rows}" for rows, names in names_by_rows.items()]
    first = signals[0].timeline
    nearest = np.minimum(np.searchsorted(first.times, grid.times), len(first.times) - 1)
    driven = complete_rows(values[:, : sum(signal.is_input for signal in signals)])
    kept = slice(int(driven.argmax()), len(driven) - int(driven[::-1].argmax()))
    rows = log.rows[first.samples[nearest[kept]]]
    return Aligned(values[kept], breaks[kept], rows, None, (), tuple(gaps), is_resampled=True)


def _instants(timeline: Timeline) -> Instants:
    return Instants(timeline.times, timeline.breaks, timeline.step)


def _is_logged_on_change(signal: _Signal, step: float) -> bool:
    """A command that comes seldom and at odd times stands until the next one, however long that takes."""
    return signal.is_input and not signal.timeline.is_regular and signal.timeline.step > 2 * step


def _own_instants(signal: _Signal, grid: Instants) -> Instants:
    """Where the signal has values, with the gaps that matter on this grid."""
    instants = _instants(signal.timeline)
    if _is_logged_on_change(signal, grid.step):
        instants = Instants(instants.times, np.zeros_like(instants.breaks), np.inf)
    return instants.without(np.isnan(signal.values)).seen_from(grid.step)


def _grid(signals: list[_Signal], step: float) -> Instants:
    """The instants of the first command, as a controller would have them; failing that, of the fastest signal."""
    most = LONGEST_STRETCH * sum(len(signal.values) for signal in signals)
    leaders = [signal for signal in signals if signal.is_input and not _is_logged_on_change(signal, step)]
    for leader in [*leaders, min(signals, key=lambda signal: signal.timeline.step)]:
        instants = _instants(leader.timeline).seen_from(step)
        if instants.count_at(step).sum() <= most:
            break
    stride = round(step / instants.step)
    # Its own stamps follow any drift of its clock. A stride must not count across a hole.
    divides = leader.timeline.is_even and abs(stride * instants.step / step - 1) < SAME_RATE / 10
    has_holes = (leader.timeline.breaks & ~instants.breaks).any()
    return instants.every(stride) if divides and not has_holes else instants.spaced(step)


def _needs_smoothing(signals: list[_Signal], step: float) -> bool:
    return any(step > SMOOTHED_FROM * signal.timeline.step for signal in signals if not signal.is_input)


def _sample(signals: list[_Signal], grid: Instants) -> tuple[Array, Mask]:
    columns, breaks = [], grid.breaks.copy()
    for signal in signals:
        resample = held if signal.is_input else interpolated
        if _needs_smoothing(signals, grid.step):
            resample = partial(smoothed, resample)
        values, passes_gap = resample(_own_instants(signal, grid), signal.values[np.isfinite(signal.values)], grid)
        columns.append(values)
        breaks |= passes_gap
    return np.array(columns).T, breaks


def _describe(log: Log, signals: list[_Signal], step: float, seconds: float | None) -> str:
    def duration(steps: float) -> str:
        if seconds is None:
            return f"{steps:.4g} {'ticks' if signals[0].timeline.clock.name else 'rows'}"
        return f"{steps * seconds:.4g} s"

    names_by_treatment = defaultdict(list)
    for signal in signals:
        line = signal.timeline
        rate = f"every {duration(line.step)}"
        if not line.is_even:
            short, long = np.quantile(np.diff(line.times)[~line.breaks[1:]], [0.01, 0.99])
            rate = f"every {duration(short)} to {duration(long)}"
        is_fast = step > SMOOTHED_FROM * line.step
        if _needs_smoothing(signals, step):
            treatment = "smoothed over one step"
        elif signal.is_input:
            treatment = "averaged over each step" if is_fast else "held"
        else:
            treatment = "interpolated"
        clock = f" by '{line.clock.name}'" if line.clock.name else ""
        names_by_treatment[f"({rate}{clock}) {treatment}"].append(f"'{signal.name}'")
    done = "; ".join(f"{', '.join(names)} {treatment}" for treatment, names in names_by_treatment.items())
    return f"'{log.source}' is resampled to steps of {duration(step)}: {done}."
