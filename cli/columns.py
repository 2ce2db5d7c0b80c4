"""Options that the commands on logs share."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

Time = Annotated[str | None, Option(metavar="COLUMN", help="The time column, or none.  [default: found by itself]")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]


def column_list(text: str) -> list[str]:
    """A name with a comma in it goes in double quotes, as in CSV."""
    return [
        item.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row if item.strip()
    ]


def refuse_to_replace(output: Path, sources: Sequence[Path]) -> None:
    if output.is_dir() or any(output.resolve() == source.resolve() for source in sources):
        raise BadParameter(f"'{output}' is a folder or one of the inputs. Name another file.", param_hint="-o")
