"""Finds the nodes that can only hold integers, such as counters and indices. These are kept exactly."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from . import operations as op
from .entries import Entry
from .graph import Node
from .indexing import INDEXED

_KEEPS_INTEGER = (op.TAKE, op.CONCAT, op.WINDOW, op.MAXIMUM, op.MINIMUM, op.ADD, op.MULTIPLY, op.ROW_SUM, op.ROW_MAX)


def feeds(entries: Collection[Entry]) -> dict[Node, list[Node]]:
    """What each state, carried value and result of a loop takes its values from."""
    sources: dict[Node, list[Node]] = {}
    for entry in entries:
        for node in entry.nodes:
            if node.operation is op.LOOP:
                carried, starts, updates, _ = node.data.split(node.operands)
                sources.update({value: given for value, *given in zip(carried, starts, updates, strict=True)})
            elif node.operation is op.PART and node.operands[0].operation is op.LOOP:
                sources[node] = [op.source_of_part(node)]
        for state, update in entry.updates.items():
            sources.setdefault(state, []).append(update)
    return sources


def integer_nodes(entries: Collection[Entry]) -> set[Node]:
    fed = feeds(entries)
    sources = dict[Node, list[Node]]()
    for node in (node for entry in entries for node in (*entry.updates, *entry.nodes)):
        if node.operation in _KEEPS_INTEGER or node.operation is op.WHERE:
            sources[node] = list(node.operands[node.operation is op.WHERE :])
        elif node.operation in INDEXED:
            sources[node] = list(node.operands[::2])
        elif node.operation.jumps or _starts_integer(node) or (node in fed and node.operation is not op.VARIABLE):
            sources[node] = fed.get(node, [])
    integers = set(sources)
    while broken := {node for node in integers if not integers.issuperset(sources[node])}:
        integers -= broken
    return integers


def _starts_integer(node: Node) -> bool:
    if node.operation is op.VARIABLE and node.data.role in ("state", "learner"):
        return not np.any(np.concatenate([node.data.initial, *(node.data.range or ())]) % 1)
    return op.is_constant(node) and not np.any(node.data % 1)
