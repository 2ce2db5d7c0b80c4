"""Writes a Program's loops out, one iteration after another."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ..ir import operations as op
from ..ir.graph import Node, dependents, named, schedule


def unrolled_between(variables: Collection[Node], output: Node) -> Node:
    """The same value, with no loop on the way to it from the variables."""
    nodes = schedule([output])
    varying = dependents(nodes, variables)
    loops = {node.data for node in varying if node.operation is op.LOOP}
    # Each use of a loop's iteration goes with it, and so do the inner loops that those feed.
    while inner := {node.data for node in nodes if node.operation is op.LOOP and node.loops & loops} - loops:
        loops |= inner
    new: dict[Node, Node] = {}
    for node in nodes:
        operands = tuple(new.get(operand, operand) for operand in node.operands)
        if node not in variables and (operands != node.operands or (node.operation is op.LOOP and node.data in loops)):
            with named(node.label):
                new[node] = _expanded(node, op.rebuild(node, operands))
    return new.get(output, output)


def _expanded(old: Node, node: Node) -> Node:
    if node.operation is op.LOOP:
        return _written_out(node)
    if node.operation is op.PART and old.operands[0].operation is op.LOOP:
        return op.take(node.operands[0], np.arange(node.data.span.start, node.data.span.stop))
    return node


def _written_out(node: Node) -> Node:
    loop = node.data
    carried, current, updates, emitted = loop.split(node.operands)
    body = [inner for inner in schedule([*updates, *emitted]) if loop in inner.loops and inner not in carried]
    rows = []
    for iteration in range(loop.count):
        now = dict(zip(carried, current, strict=True))
        for inner in body:
            operands = [now.get(operand, operand) for operand in inner.operands]
            with named(inner.label):
                if inner.operation is op.WINDOW and inner.data.loop is loop:
                    now[inner] = op.take(operands[0], inner.data.positions + iteration * inner.data.stride)
                else:
                    now[inner] = op.rebuild(inner, operands)
        current = [now.get(update, update) for update in updates]
        rows.append([now.get(row, row) for row in emitted])
    return op.concat([*current, *(row for column in zip(*rows, strict=True) for row in column)])
