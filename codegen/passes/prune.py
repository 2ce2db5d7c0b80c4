"""Drops the ReLU neurons that are proved never to fire while the inputs are in their ranges."""

from __future__ import annotations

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
