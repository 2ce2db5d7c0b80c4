"""What the text in a log's cells means: numbers, dates and missing samples."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+\.?|\d*[.,]\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_CLOCK = re.compile(r"\d+:\d\d:\d\d([.,]\d+)?")
_DATE = re.compile(r"\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{1,4}([ T,].*)?|\d+:\d\d.*|[A-Za-z]{3,9} \d+, \d{4}.*")
_MISSING = frozenset(["", "-", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "inf", "-inf"])
_SWITCH = {"true": 1.0, "false": 0.0}
_SECONDS_PER_DAY = 86400.0


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _DATE.fullmatch(cell)) or cell.casefold() in _SWITCH


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


@dataclass
class Column:
    """One column as read. `fault` says why it cannot be used; that matters only if the column is asked for."""

    heading: str
    values: NDArray[np.float64]
    fault: str = ""
    origin: float | None = None  # for dates, the moment that `values` counts from, in seconds
    clock: int | None = None  # the position of its own time column, where the format names one


class Table(NamedTuple):
    """The columns may differ in length. `rows` numbers the samples of the longest."""

    columns: list[Column]
    rows: NDArray[np.int64]

    @classmethod
    def of(cls, columns: list[Column]) -> "Table":
        """For a format that has no rows of its own."""
        return cls(columns, np.arange(1, max((len(column.values) for column in columns), default=0) + 1))


def numbers(values: ArrayLike) -> NDArray[np.float64]:
    """A flat copy in float64, with NaN for infinities."""
    copy = np.array(values, dtype=np.float64).ravel()
    copy[np.isinf(copy)] = np.nan
    return copy


def column_of(heading: str, values: NDArray[Any]) -> Column:
    """A column from an array of any type that a binary format may hold."""
    second = np.timedelta64(1, "s")
    if values.dtype.kind in "biuf":
        return Column(heading, numbers(values))
    if values.dtype.kind == "m":
        return Column(f"{heading} [s]", values / second)
    if values.dtype.kind == "M":
        first = values[np.argmin(np.isnat(values))]
        return Column(heading, (values - first) / second, origin=float((first - np.datetime64(0, "s")) / second))
    rows, parser = np.arange(1, len(values) + 1), ColumnParser()
    parser.add(["" if value is None else str(value).strip() for value in values], rows.tolist())
    return parser.finish(heading, rows, set())


@dataclass
class ColumnParser:
    """Converts a column chunk by chunk, so that a long log is never held as text."""

    chunks: list[NDArray[np.float64]] = field(default_factory=list)
    dates: list[str] = field(default_factory=list)
    holds_dates: bool = False
    fault: str = ""
    first_with_mark: dict[str, str] = field(default_factory=dict)
    decimal_marks: set[str] = field(default_factory=set)  # marks seen where they cannot be grouping thousands

    def add(self, cells: Sequence[str], rows: Sequence[int]) -> None:
        if not self.chunks and not self.dates:
            self.holds_dates = bool(_DATE.fullmatch(next((cell for cell in cells if not is_missing(cell)), "")))
        if self.holds_dates:
            self.dates += cells
            return
        try:
            self.chunks.append(np.array(cells, dtype=np.float64))
        except ValueError:
            self.chunks.append(np.array([self._parse(cell, row) for cell, row in zip(cells, rows, strict=True)]))
        for mark in {".", ","} - self.decimal_marks:
            for cell, row in zip(cells, rows, strict=True):
                if mark in cell and is_number(cell):
                    self.first_with_mark.setdefault(mark, f"'{cell}' in row {row}")
                    if not _GROUPED.fullmatch(cell):
                        self.decimal_marks.add(mark)
                        break

    def finish(self, heading: str, rows: NDArray[np.int64], file_marks: set[str]) -> Column:
        """`file_marks` holds the decimal marks that the file as a whole is known to use."""
        if self.holds_dates:
            seconds, origin, fault = _seconds(self.dates, rows)
            return Column(heading, seconds, fault, origin)
        for mark, example in self.first_with_mark.items():
            known = self.decimal_marks or file_marks or {"."}
            if mark not in self.decimal_marks and known != {mark} and not self.fault:
                self.fault = (
                    f"has {example}, where '{mark}' could mark decimals or thousands. "
                    "Save the log with decimal points and no thousands separators."
                )
        return Column(heading, numbers(np.concatenate(self.chunks)), self.fault)

    def _parse(self, cell: str, row: int) -> float:
        if is_number(cell):
            return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if not (self.fault or is_missing(cell) or cell.casefold() in _SWITCH):
            self.fault = f"has the text '{cell[:40]}' in row {row}. Put a plain number there, or leave the cell empty."
        return _SWITCH.get(cell.casefold(), np.nan)


def _seconds(cells: list[str], rows: NDArray[np.int64]) -> tuple[NDArray[np.float64], float, str]:
    """Dates or times of day as seconds from the first one, that first one, and what is wrong with them, if anything."""
    import pandas as pd  # slow to load, and most logs have no dates

    present = np.array([not is_missing(cell) for cell in cells])
    text = pd.Series(cells)[present].str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    first = text.iloc[0]
    if _CLOCK.fullmatch(first):
        elapsed = pd.to_timedelta(text, errors="coerce").dt.total_seconds().to_numpy()
        midnights = np.cumsum(np.diff(elapsed, prepend=0) < -_SECONDS_PER_DAY / 2)
        readings = [(elapsed - elapsed[0] + _SECONDS_PER_DAY * midnights, elapsed[0])]
    else:
        with warnings.catch_warnings(action="ignore"):
            if re.match(r"\d{4}-\d", first):
                dates = [pd.to_datetime(text, errors="coerce", utc=True, format="ISO8601")]
            else:
                orders = [False] if first[:4].isdigit() else [False, True]
                dates = [pd.to_datetime(text, errors="coerce", utc=True, dayfirst=order) for order in orders]
        readings = [((date - date.iloc[0]).dt.total_seconds().to_numpy(), date.iloc[0].value / 1e9) for date in dates]
    # Swapping day and month cannot turn a jump into a log that runs on through midnight.
    seamless = [reading for reading in readings if (np.abs(np.diff(reading[0])) < _SECONDS_PER_DAY / 2).all()]
    readings = sorted(seamless or readings, key=lambda reading: int(np.isnan(reading[0]).sum()))
    (best, origin), (other, _) = readings[0], readings[-1]
    seconds = np.full(len(cells), np.nan)
    seconds[present] = best

    def cite(wrong: NDArray[np.bool_]) -> str:
        return f"has '{text.iloc[int(wrong.argmax())][:40]}' in row {rows[present][wrong.argmax()]}"

    remedy = "Write dates as 2024-12-31 23:59:59."
    if np.isnan(best).any():
        return seconds, origin, f"{cite(np.isnan(best))}, which is not a date like the others. {remedy}"
    if not np.isnan(other).any() and (best != other).any():
        return seconds, origin, f"{cite(best != other)}, where day and month could be either way round. {remedy}"
    return seconds, origin, ""
