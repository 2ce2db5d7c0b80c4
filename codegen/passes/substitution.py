"""Builds a graph again on other values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..ir import operations as op
from ..ir.graph import Loop, Node, dependents, named, schedule


def substituted(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The same functions of other values. Their loops are copied, so that one copy may feed another."""
    new, nodes = dict(replacements), schedule(roots)
    changed = dependents(nodes, replacements)
    copies: dict[Loop, Loop] = {
        node.data: replace(node.data) for node in nodes if node.operation is op.LOOP and node in changed
    }
    for node in (node for node in nodes if node not in new):
        operands = [new.get(operand, operand) for operand in node.operands]
        with named(node.label):
            if node.operation is op.CARRIED and node.data in copies:
                new[node] = replace(node, data=copies[node.data], loops=frozenset([copies[node.data]]))
            elif node.operation is op.WINDOW and node.data.loop in copies:
                new[node] = op.make(op.WINDOW, operands, node.size, node.data._replace(loop=copies[node.data.loop]))
            elif node.operation is op.LOOP and any(operand in new for operand in node.operands):
                new[node] = op.make(op.LOOP, operands, node.size, copies.get(node.data, node.data))
            elif any(operand in new for operand in node.operands):
                new[node] = op.rebuild(node, operands)
    return [new.get(root, root) for root in roots]
