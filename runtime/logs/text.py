"""Delimited text."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from .cells import Table
from .instruments import LABVIEW_TITLE, read_labview, tidy_scope_header
from .tables import SAMPLE_ROWS, Row, TableBuilder, tidiness

_SEPARATORS = ("\t", ";", ",", "|", " ")
_FIRST_BLOCK = 2**18  # characters; a file that ends within it never waits for pandas to load
_BLOCK = 2**21


def read_text(path: Path) -> Table:
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text[:SAMPLE_ROWS]:
        raise InputError(
            f"'{path}' is not text, nor a format that trimtab knows by its extension. Save it as CSV in UTF-8, or as "
            ".xlsx, .mat or .parquet."
        )
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.startswith(LABVIEW_TITLE):
        return read_labview(path, text)
    try:
        return _read_delimited(path, text)
    except csv.Error as error:
        raise InputError(f"'{path}' is not a readable table: {error}. Look for a quote that never closes.") from error


def _read_delimited(path: Path, text: str) -> Table:
    blocks = _blocks(text)
    first = ""
    for block in blocks:
        first += block
        if first.count("\n") >= SAMPLE_ROWS:
            break
    filled = [line for line in islice(io.StringIO(first), SAMPLE_ROWS) if line.strip(" \t\n;,")]
    below_header = filled[len(filled) // 2 :]
    separator = max(_SEPARATORS, key=lambda candidate: tidiness(_split(below_header, candidate)))

    rows = _split(io.StringIO(first), separator)
    sample = list(islice(rows, SAMPLE_ROWS))
    seconds_per_count = tidy_scope_header(sample)
    builder = TableBuilder(path, sample, separator)
    builder.add(rows)
    lines_above = first.count("\n")
    for block in blocks:
        lines = block.count("\n") + (not block.endswith("\n"))
        if not _add_plain_block(builder, block, separator, lines_above + np.arange(1, lines + 1)):
            builder.add(_split(io.StringIO(block), separator, lines_above))
        lines_above += lines
    table = builder.finish()
    table.columns[0].values *= seconds_per_count
    return table


def _blocks(text: str) -> Iterator[str]:
    """Whole lines, never cut inside a quoted cell."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + (_BLOCK if start else _FIRST_BLOCK)) + 1 or len(text)
        if text.count('"', start, stop) % 2 and (closing := text.find('"', stop)) >= 0:
            stop = text.find("\n", closing) + 1 or len(text)
        yield text[start:stop]
        start = stop


def _add_plain_block(builder: TableBuilder, block: str, separator: str, rows: NDArray[np.int64]) -> bool:
    """Parse a block in C. Returns False, with nothing added, if any cell needs a closer look."""
    import pandas as pd

    parsers, marks = builder.parsers, builder.decimal_marks or {"."}
    if len(marks) > 1 or any(parser.first_with_mark.keys() - marks for parser in parsers):
        return False
    try:
        frame = pd.read_csv(
            io.BytesIO(block.encode()),
            sep=r"\s+" if separator == " " else separator,
            decimal=min(marks),
            header=None,
            dtype={k: object if parser.holds_dates or parser.fault else np.float64 for k, parser in enumerate(parsers)},
            skipinitialspace=True,
        )
    except ValueError:
        return False
    empty = frame.isna().to_numpy()
    if len(frame) != len(rows) or frame.shape[1] < len(parsers) or not empty[:, len(parsers) :].all():
        return False
    if empty[-1].all() or (separator == " " and empty.any()):
        return False
    if frame[0].dtype == object and any(f"\n{mark}" in f"\n{block}" for mark in ("#", "%", "//")):
        return False
    for index, parser in enumerate(parsers):
        if parser.holds_dates:
            parser.dates += [cell.strip() for cell in frame[index].fillna("")]
        else:
            parser.chunks.append(np.full(len(rows), np.nan) if parser.fault else frame[index].to_numpy())
    builder.add_filled_rows(rows)
    return True


def _split(lines: Iterable[str], separator: str, lines_above: int = 0) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if len(cells) > 1 or (cells and cells[0].strip()):
            yield lines_above + reader.line_num, [cell.strip() for cell in cells]
