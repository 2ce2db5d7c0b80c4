"""Finding the header and the columns among rows of cells."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from .cells import ColumnParser, Table, is_missing, is_number, is_value

Row = tuple[int, list[str]]  # the row's number as an editor shows it, and its cells

SAMPLE_ROWS = 500
_CHUNK_ROWS = 20_000
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?A]$)|%|//|```")  # but not a spreadsheet's #N/A or #DIV/0!
_UNIT = re.compile(
    r"[(\[].*[)\]]|[mkµμunM]?(s|V|A|m|N|W|Pa|Hz|g|bar|Nm)|[^(\[]*[/%°].*|deg.*|rad|rpm|sec|min|h|[KCF1-]"
    r"|(?i:(milli|micro)?(second|volt|amp|ampere|watt)s?)"
)


class TableBuilder:
    """Finds the header in the first rows, then takes the rest piece by piece."""

    def __init__(self, path: Path, sample: list[Row], separator: str) -> None:
        self._path = path
        self._separator = separator
        self._headings, start = _find_header(path, sample, separator)
        self.parsers = [ColumnParser() for _ in self._headings]
        self._row_numbers: list[NDArray[np.int64]] = []
        self._last_filled = 0
        self.add(sample[start:])

    @property
    def decimal_marks(self) -> set[str]:
        """Those that the rows so far are known to use."""
        marks = set().union(*(parser.decimal_marks for parser in self.parsers))
        if not marks and self._separator == ";" and any("," in parser.first_with_mark for parser in self.parsers):
            return {","}
        return marks

    def add(self, rows: Iterable[Row]) -> None:
        width = len(self.parsers)
        body = (row for row in rows if not _COMMENT.match(row[1][0]))
        while chunk := list(islice(body, _CHUNK_ROWS)):
            for number, cells in chunk:
                if any(cells):
                    self._last_filled = number
                if len(cells) > width and any(cells[width:]):
                    raise InputError(
                        f"Row {number} of '{self._path}' has {len(cells)} cells, but the table has {width} columns. "
                        "Give every column one name, and quote cells that hold the separator."
                    )
                if len(cells) < width:
                    # Between spaces there is no telling which cell was left out.
                    cells[:] = [""] * width if self._separator == " " else cells + [""] * (width - len(cells))
            numbers = [number for number, _ in chunk]
            self._row_numbers.append(np.array(numbers))
            for index, parser in enumerate(self.parsers):
                parser.add([cells[index] for _, cells in chunk], numbers)

    def add_filled_rows(self, numbers: NDArray[np.int64]) -> None:
        """Count rows whose cells went straight to `parsers`."""
        self._row_numbers.append(numbers)
        self._last_filled = int(numbers[-1])

    def finish(self) -> Table:
        numbers = np.concatenate(self._row_numbers)
        marks = self.decimal_marks
        columns = [
            parser.finish(name, numbers, marks) for name, parser in zip(self._headings, self.parsers, strict=True)
        ]
        length = np.searchsorted(numbers, self._last_filled, side="right")
        for column in columns:
            column.values = column.values[:length]
        return Table(columns, numbers[:length])


def tidiness(rows: Iterable[Row]) -> tuple[int, int]:
    """The right separator leaves the most numbers, and then the least text."""
    counts = Counter(is_number(cell) for _, cells in rows for cell in cells if cell)
    return counts[True], -counts[False]


def _find_header(path: Path, sample: list[Row], separator: str) -> tuple[list[str], int]:
    """The headings, empty where there are none, and the index in `sample` at which the data starts."""
    candidates = [cells for _, cells in sample if not _COMMENT.match(cells[0]) and any(map(is_number, cells))]
    if not candidates:
        raise InputError(f"'{path}' has no rows of numbers. Give a table with one row per sample.")
    settled = candidates[len(candidates) // 2 :]
    votes = Counter(index for cells in settled for index, cell in enumerate(cells) if is_value(cell))
    numeric = [index for index, count in votes.items() if 2 * count >= max(votes.values())]

    def count_kinds(cells: list[str]) -> tuple[int, int]:
        chosen = [cells[index] for index in numeric if index < len(cells)]
        values = sum(map(is_value, chosen))
        return values, sum(not is_missing(cell) for cell in chosen) - values

    def is_clean_data(cells: list[str]) -> bool:
        values, texts = count_kinds(cells)
        return not texts and 2 * values >= len(numeric) and not _COMMENT.match(cells[0])

    first_clean = next((index for index, (_, cells) in enumerate(sample) if is_clean_data(cells)), len(sample))
    above = [_as_heading(cells, separator) for _, cells in sample[:first_clean]]
    kinds = [count_kinds(cells) for cells in above]
    full = [index for index, (values, texts) in enumerate(kinds) if not values and 2 * texts > len(numeric)]
    width = max(_filled_width(cells) for cells in settled)
    if full and separator == " " and len(above[full[-1]]) != width and _COMMENT.match(sample[full[-1]][1][0]):
        full = []
    if not full:
        for number, cells in sample[:first_clean]:
            if not _COMMENT.match(cells[0]) and any(map(is_number, cells)):
                raise InputError(
                    f"Row {number} of '{path}' could be a header or data: '{', '.join(cells)[:60]}'. "
                    "Put a row of names, none of them a number, directly above the data."
                )
        return [""] * max(_filled_width(cells) for _, cells in sample[first_clean:]), first_clean

    def holds_units(index: int) -> bool:
        cells = list(filter(None, above[index])) if index < len(above) and not kinds[index][0] else []
        return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)

    names_at = full[-1] - 1 if full[-1] - 1 in full and holds_units(full[-1]) else full[-1]
    headings = above[names_at]
    start = names_at + 1
    if holds_units(start):
        pairs = zip_longest(headings, above[start], fillvalue="")
        headings = [
            f"{name} [{unit.strip('()[]')}]" if unit and name[-1:] not in ")]" else name for name, unit in pairs
        ]
        start += 1
    if separator == " " and len(headings) != width:
        raise InputError(
            f"Row {sample[names_at][0]} of '{path}' has {len(headings)} words above {width} columns. "
            "Give each column a name without spaces, or start the row with #."
        )
    return headings[: max(width, _filled_width(headings))], start


def _as_heading(cells: list[str], separator: str) -> list[str]:
    cells = [cells[0].lstrip("#%/ "), *cells[1:]]
    if separator != " ":
        return cells
    words: list[str] = []
    for word in filter(None, cells):
        if words and word[0] in "([" and words[-1][-1] not in ")]":
            words[-1] += f" {word}"
        else:
            words.append(word)
    return words


def _filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
