"""What can be proved about a Jacobian before it runs."""

from __future__ import annotations

from collections.abc import Sequence

from ... import codegen as tt
from ...codegen import Array, Calibration, Interval, Value


def bounded_rows(
    values: Value, units: Array, unknowns: Sequence[Value], radius: Array, calibration: Calibration | None = None
) -> list[tuple[Value, Interval]]:
    """Each row of d(values / units) / d(unknowns / radius), and its bounds throughout the variables' ranges."""
    matrix = tt.jacobian(values / units, tt.join(unknowns))
    rows = [matrix[k] * radius for k in range(len(matrix))]
    return list(zip(rows, tt.bounds(rows, calibration), strict=True))
