"""Turns a statement's lists of positions and literals back into loop arithmetic, so that few of them need a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ir.graph import Array, schedule
from .statements import Assign, Buffer, Dense, Expr, Ref

NESTING_COST = 8  # table entries that a second loop must save
# What a literal is to the operation that uses it, for each operand. It names the literal's table.
_ROLES = {
    **dict.fromkeys(["add", "subtract"], ("offset", "offset")),
    **dict.fromkeys(["shift_left", "shift_right"], ("values", "shift")),
    **dict.fromkeys(["greater", "equal"], ("threshold", "threshold")),
    **dict.fromkeys(["clamp", "saturate", "confine"], ("values", "low", "high", "slack")),
    **dict.fromkeys(["and", "flip16"], ("mask", "mask")),
    "maximum": ("low", "low"),
    "minimum": ("high", "high"),
    "select": ("condition", "values", "values"),
}


class Index(NamedTuple):
    """start + the sum of step * term, where each term is a loop's counter or a table's entry."""

    start: int
    terms: tuple[tuple[str | TableEntry, int], ...]


class TableEntry(NamedTuple):
    table: Buffer
    at: Index


def table_of(name: str, values: Array) -> Buffer:
    """Integers take the narrowest type that holds them."""
    if values.dtype != np.float32:
        values = values.astype(np.int16 if values.min() >= -32768 and values.max() < 32768 else np.int32)
    return Buffer(name, values.dtype.name, len(values), "constant", values)


def _tables_in(reads: Iterable[Index | TableEntry]) -> Iterator[Buffer]:
    for read in reads:
        terms = [term for term, _ in read.terms] if isinstance(read, Index) else [read]
        yield from (term.table for term in terms if isinstance(term, TableEntry))


@dataclass(frozen=True)
class Nest:
    """Elements counted by i over the rows and j within a row."""

    rows: int
    width: int

    @classmethod
    def fitting(cls, size: int, positions: Sequence[Array], literals: Sequence[Array]) -> Nest:
        """The nest that needs the fewest table entries; a single loop if that is nearly as good."""
        widths = {1}
        for values in (*positions, *literals):
            steps = np.diff(values.astype(np.float64))
            breaks = [
                np.flatnonzero(steps != steps[:1]),
                np.flatnonzero(steps),
                np.flatnonzero(values[1:] == values[0]),
            ]
            widths.update(int(found[0]) + 1 for found in breaks if len(found) and size % (found[0] + 1) == 0)

        def entries(nest: Nest) -> int:
            tables = _tables_in([*map(nest.index, positions), *map(nest.entry, literals)])
            return sum(table.size for table in tables) + (NESTING_COST if nest.width > 1 else 0)

        nests = [cls(size // width, width) for width in sorted(widths)]
        return min(nests, key=entries) if len(nests) > 1 else nests[0]

    def index(self, positions: Array, strides: Sequence[tuple[str, int]] = (), name: str = "") -> Index:
        grid = positions.reshape(self.rows, self.width)
        start = int(grid[0, 0])
        down, across = grid[:, 0] - start, grid[0] - start
        terms = list[tuple[str | TableEntry, int]](strides)
        if not np.array_equal(grid, start + down[:, None] + across):
            return Index(0, (*terms, (self.entry(positions, name), 1)))
        for counter, steps in ("i", down), ("j", across):
            if len(steps) > 1 and np.ptp(np.diff(steps)):
                terms.append((_tabled(name, steps - steps.min(), **{counter: 1}), 1))
                start += int(steps.min())
            elif len(steps) > 1:
                terms.append((counter, int(steps[1])))
        return Index(start, tuple(terms))

    def entry(self, values: Array, name: str = "") -> TableEntry:
        grid = values.reshape(self.rows, self.width)
        if np.all(grid == grid[:, :1]):
            return _tabled(name, grid[:, 0], i=int(self.rows > 1))
        if np.all(grid == grid[:1]):
            return _tabled(name, grid[0], j=1)
        return _tabled(name, values, i=self.width, j=1)


def _tabled(name: str, values: Array, **steps: int) -> TableEntry:
    return TableEntry(table_of(name, values), Index(0, tuple(steps.items())))


@dataclass(frozen=True)
class Loop:
    """How a statement runs over its elements: where element (i, j) is written, and where its operands are read."""

    nest: Nest
    target: Index
    loads: dict[Expr, Index]
    literals: dict[Expr, TableEntry]  # those that differ between elements

    @classmethod
    def of(cls, statement: Assign | Dense, offsets: Mapping[str, int]) -> Loop:
        target, parts = statement.target, schedule([statement.value])
        subject = target.buffer.name if target.buffer.kind in ("state", "banked") else statement.label
        loads = [expr for expr in parts if expr.op == "load"]
        literals = [expr for expr in parts if expr.op == "literal" and len(expr.data) > 1]
        if isinstance(statement, Dense):
            nest = Nest(target.size, 1)
        elif statement.reduce:
            nest = Nest(target.size, statement.value.size // target.size)
            target = target.at(np.repeat(np.arange(nest.rows), nest.width))
        else:
            positions = [target.positions, *(expr.data.positions for expr in loads)]
            nest = Nest.fitting(statement.value.size, positions, [expr.data for expr in literals])

        def index(ref: Ref) -> Index:
            return nest.index(placed(ref, offsets), ref.strides, f"{subject} positions")

        roles = {statement.value: "initial" if target.buffer.kind == "state" else "values"}
        for user in parts:
            roles |= dict(zip(user.operands, _ROLES.get(user.op, ()), strict=False))
        entries = {expr: nest.entry(expr.data, f"{subject} {roles.get(expr, 'gain')}") for expr in literals[::-1]}
        return cls(nest, index(target), {expr: index(expr.data) for expr in loads}, entries)

    def tables(self) -> Iterator[Buffer]:
        return _tables_in([self.target, *self.loads.values(), *self.literals.values()])


def placed(ref: Ref, offsets: Mapping[str, int]) -> Array:
    """Positions in the array that holds the buffer, which for a temporary is its function's arena."""
    return ref.positions + (offsets[ref.buffer.name] if ref.buffer.kind == "scratch" else 0)


def is_idle(statement: object, offsets: Mapping[str, int]) -> bool:
    """Whether it is a copy between temporaries that were given the same place, which needs no code."""
    if not (isinstance(statement, Assign) and statement.value.op == "load"):
        return False
    target, source = statement.target, statement.value.data
    alike = (target.buffer.dtype, target.strides) == (source.buffer.dtype, source.strides)
    temporary = target.buffer.kind == source.buffer.kind == "scratch"
    return target is source or (
        temporary and alike and np.array_equal(placed(target, offsets), placed(source, offsets))
    )
