"""Which columns of a log are a model's inputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ...codegen import InputError
from ...runtime.logs.clocks import is_clock, rises_evenly
from ...runtime.logs.log import Log, plain_name
from .recorded import Input, Method

SHORTEST_ABBREVIATION = 3  # letters, as in "pos"
REMEDY = "List the columns in the inputs' order with --columns"


def chosen_columns(log: Log, listed: Sequence[str], inputs: Sequence[Input]) -> tuple[list[int], Method]:
    """The position of each input's column. Raises InputError rather than guess against the evidence."""
    if listed:
        return [log.index(key) for key in listed], "as listed"
    named = named_columns(log, inputs)
    if len(set(named)) == len(inputs):
        return named, "by name"
    columns = signal_columns(log, len(inputs))
    some_named = {log.names[column].casefold() for column in named} & {wanted.name.casefold() for wanted in inputs}
    if some_named or len(columns) != len(inputs):
        clocks = [f"'{name}'" for column, name in enumerate(log.names) if column not in columns]
        raise InputError(
            f"it is not clear which columns of '{log.source}' ({', '.join(log.names[:12])}) are the model's "
            f"{len(inputs)} inputs ({', '.join(wanted.name for wanted in inputs[:12])})"
            f"{f'; {clocks[0]} is a clock' if clocks else ''}. {REMEDY}."
        )
    for place, column in enumerate(columns):
        if doubt := _doubt(log, column, inputs[place], inputs):
            raise InputError(
                f"taken in order, column '{log.names[column]}' of '{log.source}' would feed the input "
                f"'{inputs[place].name}', but {doubt}. {REMEDY}."
            )
    _check_numbering(log, columns, inputs)
    return columns, "in order"


def named_columns(log: Log, inputs: Sequence[Input]) -> list[int]:
    return [column for wanted in inputs if (column := _namesake(log, wanted.name)) is not None]


def signal_columns(log: Log, wanted: int) -> list[int]:
    """All but the clocks. A first column that rises evenly is one too, if that leaves the number wanted."""
    columns = [column for column in range(len(log.names)) if not is_clock(log, column)]
    return columns[1:] if len(columns) == wanted + 1 and rises_evenly(log, columns[0]) else columns


def _namesake(log: Log, name: str) -> int | None:
    """Case and spacing may differ, except that a clock 't' does not stand for an input 'T'."""
    exact = [column for column, heading in enumerate(log.names) if heading == name]
    alike = [
        column
        for column, (heading, unit) in enumerate(zip(log.names, log.units, strict=True))
        if plain_name(name) in (plain_name(heading), plain_name(heading + unit))
        and not (len(heading) == 1 and is_clock(log, column))
    ]
    return found[0] if len(found := exact or alike) == 1 else None


def _doubt(log: Log, column: int, wanted: Input, inputs: Sequence[Input]) -> str | None:
    """What speaks against this column feeding that input."""
    name = log.names[column]
    unit = plain_name(log.units[column])
    values = log.column(column)
    likest = max(inputs, key=lambda other: _likeness(name, other))
    if _likeness(name, likest) > _likeness(name, wanted):
        return f"it is named like the input '{likest.name}'"
    same_unit = [other for other in inputs if unit and plain_name(other.unit) == unit]
    if wanted.unit and same_unit and wanted not in same_unit:
        return f"it is in {log.units[column]}, as the input '{same_unit[0].name}' is"
    if rises_evenly(log, column) and not _likeness(name, wanted):
        fits = wanted.low <= np.nanmin(values) and np.nanmax(values) <= wanted.high
        return None if fits else "it rises evenly, like a clock"
    return None


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[^\W\d_]+", spaced.casefold()))


def _likeness(heading: str, wanted: Input) -> float:
    """The fraction of the input's words that the heading has, whole or abbreviated."""

    def alike(first: str, second: str) -> bool:
        short, long = sorted((first, second), key=len)
        return short == long or (len(short) >= SHORTEST_ABBREVIATION and long.startswith(short))

    found = _words(heading)
    names = [words for name in (wanted.name, wanted.tensor) if (words := _words(name))]
    return max((sum(any(alike(a, b) for b in found) for a in words) / len(words) for words in names), default=0.0)


def _check_numbering(log: Log, columns: Sequence[int], inputs: Sequence[Input]) -> None:
    """Columns x2, x1 are not the inputs x[0], x[1]."""

    def numbered(name: str) -> tuple[str, list[int]]:
        return re.sub(r"\d+", "", name), [int(digits) for digits in re.findall(r"\d+", name)]

    pairs = [(numbered(log.names[k]), numbered(wanted.name), k) for k, wanted in zip(columns, inputs, strict=True)]
    for (heading, name, first), (next_heading, next_name, second) in combinations(pairs, 2):
        related = heading[0] == next_heading[0] and name[0] == next_name[0]
        if related and heading[1] > next_heading[1] and name[1] < next_name[1]:
            raise InputError(
                f"'{log.names[first]}' comes before '{log.names[second]}' in '{log.source}', but the inputs are "
                f"numbered the other way. {REMEDY}."
            )
