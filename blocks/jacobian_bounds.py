"""What can be proved about a Jacobian before it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..codegen import Value, jacobian
from ..codegen import operations as op
from ..codegen.calibrate import Calibration
from ..codegen.graph import Array, Interval, Node, schedule


def bounded_rows(
    values: Node, units: Array, unknowns: Sequence[Node], radius: Array, ranges: Mapping[Node, Interval] | None = None
) -> list[tuple[Node, Interval]]:
    """Each row of d(values / units) / d(unknowns / radius), and its bounds throughout the variables' ranges.

    `ranges` serves for the variables that declare none.
    """
    matrix = jacobian(Value(values, units.shape) / units, Value(op.concat(unknowns), radius.shape))
    rows = [(matrix[k] * radius).node for k in range(len(matrix))]
    nodes = schedule(rows)
    proof = Calibration(limits={n: n.data.range or (ranges or {})[n] for n in nodes if n.operation is op.VARIABLE})
    with np.errstate(all="ignore"):
        bounds = {node: proof.range_of(node) for node in nodes}
    return [(row, bounds[row]) for row in rows]
