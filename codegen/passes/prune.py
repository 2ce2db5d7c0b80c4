"""Drops what is proved to do nothing while the inputs are in their ranges: ReLU neurons, and clips of the inputs."""

from __future__ import annotations

import numpy as np

from ..ir import operations as op
from ..ir.graph import Node
from ..ir.program import Program
from .relaxation import sound_bounds
from .simplify import simplify


def without_dead_neurons(program: Program) -> Program:
    dead = {
        node: box.high <= 0
        for node, box in sound_bounds(program).items()
        if node.operation is op.MAXIMUM and op.is_constant(node.operands[1], 0) and box.high.min() <= 0
    }

    def ignore_dead(old: Node, node: Node) -> Node:
        if old.operation is not op.DENSE or old.operands[0] not in dead:
            return node
        return op.dense(node.operands[0], old.data.weights * ~dead[old.operands[0]], old.data.bias)

    return simplify(program.rewritten(ignore_dead)) if dead else program


def without_idle_clips(program: Program) -> Program:
    """An input is already saturated to its range, which a block that is given any value cannot know."""

    def skip_idle(_: Node, node: Node) -> Node:
        if node.operation not in (op.MAXIMUM, op.MINIMUM):
            return node
        x, limit = node.operands
        if x.operation is not op.VARIABLE or x.data.role != "input" or x.data.optional or not op.is_constant(limit):
            return node
        low, high = x.data.range
        return x if np.all(limit.data <= low if node.operation is op.MAXIMUM else limit.data >= high) else node

    pruned = program.rewritten(skip_idle)
    unchanged = all(entry.roots == program.entries[name].roots for name, entry in pruned.entries.items())
    return program if unchanged else simplify(pruned)
