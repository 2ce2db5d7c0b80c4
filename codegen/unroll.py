"""Writes a Program's loops out, turn by turn."""

from __future__ import annotations

import numpy as np

from . import operations as op
from .graph import Node, named, schedule
from .programs import Entry


def unrolled(entry: Entry) -> Entry:
    def expand(old: Node, node: Node) -> Node:
        if node.operation is op.LOOP:
            return _written_out(node)
        if node.operation is op.PART and old.operands[0].operation is op.LOOP:
            return op.take(node.operands[0], np.arange(node.data.span.start, node.data.span.stop))
        return node

    return entry.rewritten(expand)


def _written_out(node: Node) -> Node:
    loop = node.data
    carried, current, updates, emitted = loop.split(node.operands)
    body = [inner for inner in schedule([*updates, *emitted]) if loop in inner.loops and inner not in carried]
    rows = []
    for turn in range(loop.count):
        now = dict(zip(carried, current, strict=True))
        for inner in body:
            operands = [now.get(operand, operand) for operand in inner.operands]
            with named(inner.label):
                if inner.operation is op.WINDOW and inner.data.loop is loop:
                    now[inner] = op.take(operands[0], inner.data.positions + turn * inner.data.stride)
                else:
                    now[inner] = op.rebuild(inner, operands)
        current = [now.get(update, update) for update in updates]
        rows.append([now.get(row, row) for row in emitted])
    return op.concat([*current, *(row for column in zip(*rows, strict=True) for row in column)])
