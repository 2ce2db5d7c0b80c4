"""The Jacobian of part of a Program, with what can be proved about it before it runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..codegen import operations as op
from ..codegen.calibrate import Calibration
from ..codegen.derive import pull_back
from ..codegen.graph import Array, Interval, Node, schedule


def slopes(
    values: Node, units: Array, unknowns: Sequence[Node], radius: Array, ranges: Mapping[Node, Interval] | None = None
) -> Iterator[tuple[Node, Interval]]:
    """Each row of d(values / units) / d(unknowns / radius), and its bounds throughout the variables' ranges.

    `ranges` serves for the variables that declare none.
    """
    variables = [node for node in schedule([values, *unknowns]) if node.operation is op.VARIABLE]
    proof = Calibration(limits={node: node.data.range or (ranges or {})[node] for node in variables})
    for seed in np.diag(1 / units):
        row = op.affine(op.concat(pull_back(values, op.constant(seed), unknowns)), radius)
        with np.errstate(all="ignore"):
            bounds = [proof.range_of(node) for node in schedule([row])][-1]
        yield row, bounds
