"""Turns lists of positions back into loop arithmetic, so that few of them need a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph import Array


def linear_text(start: int, terms: Sequence[tuple[str, int]]) -> str:
    parts = [(step, name if abs(step) == 1 else f"{abs(step)} * {name}") for name, step in terms if step]
    parts = [*parts, (start, str(abs(start)))] if start or not parts else parts
    parts.sort(key=lambda part: part[0] < 0)
    text = " ".join(f"{'-' if sign < 0 else '+'} {part}" for sign, part in parts)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


@dataclass(frozen=True)
class Nest:
    """Elements counted by i over the rows and j within a row."""

    rows: int
    width: int

    @classmethod
    def fitting(cls, size: int, positions: Sequence[Array], constants: Sequence[Array]) -> Nest:
        """The nest that needs the fewest table entries; a single loop if that is nearly as good."""
        widths = {1}
        for values in (*positions, *constants):
            steps = np.diff(values.astype(np.float64))
            breaks = [
                np.flatnonzero(steps != steps[:1]),
                np.flatnonzero(steps),
                np.flatnonzero(values[1:] == values[0]),
            ]
            widths.update(int(found[0]) + 1 for found in breaks if len(found) and size % (found[0] + 1) == 0)

        def entries(nest: Nest) -> int:
            tables: list[Array] = []

            def count(values: Array) -> str:
                tables.append(values)
                return ""

            for values in positions:
                nest.position(values, (), count)
            for values in constants:
                nest.constant(values, count)
            return sum(map(len, tables)) + 8 * (nest.width > 1)

        return min((cls(size // width, width) for width in sorted(widths)), key=entries)

    def position(self, positions: Array, strides: Sequence[tuple[str, int]], table: Callable[[Array], str]) -> str:
        grid = positions.reshape(self.rows, self.width)
        start = int(grid[0, 0])
        down, across = grid[:, 0] - start, grid[0] - start
        terms = list(strides)
        if not np.array_equal(grid, start + down[:, None] + across):
            return linear_text(0, [*terms, (self.constant(positions, table), 1)])
        for counter, steps in ("i", down), ("j", across):
            if len(steps) > 1 and np.ptp(np.diff(steps)):
                terms.append((f"{table(steps - steps.min())}[{counter}]", 1))
                start += int(steps.min())
            elif len(steps) > 1:
                terms.append((counter, int(steps[1])))
        return linear_text(start, terms)

    def constant(self, values: Array, table: Callable[[Array], str]) -> str:
        grid = values.reshape(self.rows, self.width)
        if np.all(grid == grid[:, :1]):
            return f"{table(grid[:, 0])}[{'i' if self.rows > 1 else 0}]"
        if np.all(grid == grid[:1]):
            return f"{table(grid[0])}[j]"
        return f"{table(values)}[{self.width} * i + j]"
