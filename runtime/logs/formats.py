"""Finding the table in a text, .xlsx or .mat file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from .cells import Column, ColumnParser, is_missing, is_number, is_value

Row = tuple[int, list[str]]  # the row's number as an editor shows it, and its cells

_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLE_ROWS = 500
_CHUNK_ROWS = 20_000
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?A]$)|%|//|```")  # but not a spreadsheet's #N/A or #DIV/0!
_UNIT = re.compile(r"[(\[].*[)\]]|[mkµunM]?(s|V|A|m|N|W|Pa|Hz|g|bar|Nm)|.*[/%°].*|deg.*|rad|rpm|sec|min|h|[KCF1-]")


class Table(NamedTuple):
    columns: list[Column]
    rows: NDArray[np.int64]


def read_text(path: Path) -> Table:
    try:
        with path.open(encoding="utf-8-sig") as file:
            sample = list(islice(file, _SAMPLE_ROWS))
            filled = [line for line in sample if line.strip(" \t\n;,")]
            below_header = filled[len(filled) // 2 :]
            separator = max(_SEPARATORS, key=lambda candidate: _tidiness(_split(below_header, candidate)))
            return _tabulate(path, _split(chain(sample, file), separator), separator)
    except UnicodeDecodeError as error:
        raise InputError(f"'{path}' is not UTF-8 text. Save it as CSV in UTF-8, or as .xlsx or .mat.") from error
    except csv.Error as error:
        raise InputError(f"'{path}' is not a readable table: {error}. Look for a quote that never closes.") from error


def read_workbook(path: Path, sheet: str | None) -> Table:
    import openpyxl

    def rows(name: str) -> Iterator[Row]:
        book[name].reset_dimensions()  # some writers store a wrong size
        for number, cells in enumerate(book[name].iter_rows(values_only=True), start=1):
            if any(cell is not None for cell in cells):
                yield number, ["" if cell is None else str(cell).strip() for cell in cells]

    try:
        book: Any = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except Exception as error:  # a damaged file fails in zipfile, XML or openpyxl, each in its own way
        raise InputError(f"'{path}' is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from error
    with closing(book):
        names = [page.title for page in book.worksheets]
        if sheet is None:
            tables = [name for name in names if _tidiness(islice(rows(name), _SAMPLE_ROWS))[0] >= 10] or names[:1]
            if len(tables) > 1:
                raise InputError(f"'{path}' has numbers on the sheets {', '.join(tables)}. Choose one with --sheet.")
            sheet = tables[0]
        if sheet not in names:
            raise InputError(f"'{path}' has no sheet '{sheet}'. Its sheets are {', '.join(names)}.")
        return _tabulate(path, rows(sheet), separator="")


def read_matlab(path: Path) -> Table:
    from scipy.io import loadmat

    try:
        columns = list(_matlab_columns("", loadmat(path, simplify_cells=True)))
    except Exception as error:  # as for workbooks; version 7.3 is HDF5, which SciPy does not read
        raise InputError(f"'{path}' is not a readable MAT-file ({error}). Save it again with save -v7.") from error
    if not columns:
        raise InputError(f"'{path}' holds no vectors of real numbers. Save each signal as a plain array.")
    length = max(len(column.values) for column in columns)
    for column in columns:
        finite = np.where(np.isfinite(column.values), column.values, np.nan)
        column.values = np.pad(finite, (0, length - len(finite)), constant_values=np.nan)
    return Table(columns, np.arange(1, length + 1))


def _matlab_columns(name: str, value: object) -> Iterator[Column]:
    if isinstance(value, dict):
        for key, member in value.items():
            if not key.startswith("__"):
                yield from _matlab_columns(f"{name}.{key}" if name else key, member)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 1:
        if value.ndim == 1:
            yield Column(name, value.astype(np.float64))
        elif value.ndim == 2:
            for number, signal in enumerate(value.T if len(value) >= len(value.T) else value, start=1):
                yield Column(f"{name}_{number}", signal.astype(np.float64))


def _split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if len(cells) > 1 or (cells and cells[0].strip()):
            yield reader.line_num, [cell.strip() for cell in cells]


def _tidiness(rows: Iterable[Row]) -> tuple[int, int]:
    """The right separator leaves the most numbers, and then the least text."""
    counts = Counter(is_number(cell) for _, cells in rows for cell in cells if cell)
    return counts[True], -counts[False]


def _tabulate(path: Path, rows: Iterator[Row], separator: str) -> Table:
    sample = list(islice(rows, _SAMPLE_ROWS))
    headings, start = _find_header(path, sample, separator)
    width = len(headings)
    parsers = [ColumnParser() for _ in headings]
    numbers: list[NDArray[np.int64]] = []
    last_filled = 0
    body = (row for row in chain(sample[start:], rows) if not _COMMENT.match(row[1][0]))
    while chunk := list(islice(body, _CHUNK_ROWS)):
        for number, cells in chunk:
            if any(cells):
                last_filled = number
            if len(cells) > width and any(cells[width:]):
                raise InputError(
                    f"Row {number} of '{path}' has {len(cells)} cells, but the table has {width} columns. "
                    "Give every column one name, and quote cells that hold the separator."
                )
            if len(cells) < width:
                # Between spaces there is no telling which cell was left out.
                cells[:] = [""] * width if separator == " " else cells + [""] * (width - len(cells))
        chunk_numbers = [number for number, _ in chunk]
        numbers.append(np.array(chunk_numbers))
        for index, parser in enumerate(parsers):
            parser.add([cells[index] for _, cells in chunk], chunk_numbers)

    all_numbers = np.concatenate(numbers)
    marks = set().union(*(parser.decimal_marks for parser in parsers))
    if not marks and separator == ";" and any("," in parser.first_with_mark for parser in parsers):
        marks = {","}
    columns = [parser.finish(heading, all_numbers, marks) for heading, parser in zip(headings, parsers, strict=True)]
    kept = all_numbers <= last_filled
    for column in columns:
        column.values = column.values[kept]
    return Table(columns, all_numbers[kept])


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
