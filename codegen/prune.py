"""Drops the ReLU neurons that are proved never to fire while the inputs are in their ranges."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from . import operations as op
from .graph import Array, Interval, Node
from .programs import Program
from .simplify import simplify

MOST_SYMBOLS = 1024


class Zonotope(NamedTuple):
    """centre + generators @ e for some e in [-1, 1]: unlike an interval, it knows what its elements share."""

    centre: Array
    generators: Array

    @classmethod
    def of(cls, box: Interval) -> Zonotope:
        return cls(box.middle, np.diag(box.radius))

    @property
    def box(self) -> Interval:
        radius = np.abs(self.generators).sum(axis=1)
        return Interval(self.centre - radius, self.centre + radius)

    def rectified(self, box: Interval) -> Zonotope:
        """The thinnest band around ReLU over each element's bounds."""
        crosses = (box.low < 0) & (box.high > 0)
        slope = np.where(crosses, box.high / np.where(crosses, box.high - box.low, 1), box.low >= 0)
        half_gap = -slope * box.low * crosses / 2
        return Zonotope(
            slope * self.centre + half_gap, np.hstack([slope[:, None] * self.generators, np.diag(half_gap)[:, crosses]])
        )


def without_dead_neurons(program: Program) -> Program:
    bounds: dict[Node, Interval] = {}
    shapes: dict[Node, Zonotope] = {}
    dead: dict[Node, Array] = {}
    for node in (node for entry in program.entries.values() for node in entry.nodes):
        if node.operation is op.VARIABLE and node.data.range:
            bounds[node] = node.data.range
        elif node.operation.bounds and all(operand in bounds for operand in node.operands):
            with np.errstate(all="ignore"):
                box = node.operation.bounds(node, *(bounds[operand] for operand in node.operands))
            if not np.isfinite(box).all():
                continue
            x = node.operands[0] if node.operands else node
            if node.operation is op.DENSE and x.size <= MOST_SYMBOLS:
                known = (
                    shapes[x]
                    if x in shapes and shapes[x].generators.shape[1] <= MOST_SYMBOLS
                    else Zonotope.of(bounds[x])
                )
                shapes[node] = Zonotope(
                    node.data.weights @ known.centre + node.data.bias, node.data.weights @ known.generators
                )
                box = Interval(*np.clip(shapes[node].box, *box))
            elif node.operation is op.MAXIMUM and op.is_constant(node.operands[1], 0) and x in shapes:
                shapes[node], dead[node] = shapes[x].rectified(bounds[x]), bounds[x].high <= 0
            bounds[node] = box

    def ignore_dead(old: Node, node: Node) -> Node:
        if old.operation is not op.DENSE or old.operands[0] not in dead:
            return node
        return op.dense(node.operands[0], old.data.weights * ~dead[old.operands[0]], old.data.bias)

    return simplify(program.rewritten(ignore_dead)) if any(found.any() for found in dead.values()) else program
