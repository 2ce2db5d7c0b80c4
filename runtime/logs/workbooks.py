"""Excel workbooks."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from ...codegen import InputError
from .cells import Table
from .tables import SAMPLE_ROWS, Row, TableBuilder, tidiness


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
            tables = [name for name in names if tidiness(islice(rows(name), SAMPLE_ROWS))[0] >= 10] or names[:1]
            if len(tables) > 1:
                raise InputError(f"'{path}' has numbers on the sheets {', '.join(tables)}. Choose one with --sheet.")
            sheet = tables[0]
        if sheet not in names:
            raise InputError(f"'{path}' has no sheet '{sheet}'. Its sheets are {', '.join(names)}.")
        remaining = rows(sheet)
        table = TableBuilder(path, list(islice(remaining, SAMPLE_ROWS)), separator="")
        table.add(remaining)
        return table.finish()
