"""Finds the work that only one case of a switch needs, so that the C can leave it out for the others."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

from ..ir import operations as op
from ..ir.graph import Node
from ..ir.indexing import ROW

Path = tuple[tuple[Node, int], ...]  # the switches around a node, outermost first, and the case of each


class Branches:
    """A switch is an indexed read of rows that are computed for it alone."""

    def __init__(self, nodes: Sequence[Node], users: Mapping[Node, Sequence[Node]], roots: Collection[Node]) -> None:
        self.cases: dict[Node, list[list[Node]]] = {}  # for each switch, the pieces of each row
        self.paths: dict[Node, Path] = dict.fromkeys(roots, ())
        for node in nodes:
            rows = node.operands[0] if node.operation is ROW else node
            if node.operation is ROW and len(users[rows]) == 1 and rows not in roots and (cases := _cases(node)):
                self.cases[node] = cases
        self.joined = {switch.operands[0] for switch in self.cases}  # never computed as a whole
        for node in reversed(nodes):
            if node in self.joined:
                continue
            path = self.paths[node]
            uses = [(operand, path) for operand in node.operands if operand not in self.joined]
            uses += [(piece, (*path, (node, k))) for k, case in enumerate(self.cases.get(node, ())) for piece in case]
            for operand, where in uses:
                self._use(operand, where)

    def _use(self, node: Node, path: Path) -> None:
        # What does not vary with a loop runs before it, and so outside any switch in it.
        inside = takewhile(lambda choice: choice[0].loops <= node.loops, path)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(inside, self.paths.get(node, path), strict=False))
        self.paths[node] = tuple(choice for choice, _ in shared)

    def around(self, nodes: Sequence[Node], path: Path) -> list[Node]:
        """Leave out those that belong to any other case, or to one further in."""
        return [node for node in nodes if node in self.paths and self.paths[node] == path[: len(self.paths[node])]]


def _cases(switch: Node) -> list[list[Node]] | None:
    rows = switch.operands[0]
    if rows.operation is not op.CONCAT or rows.loops != switch.loops:
        return None
    cases: list[list[Node]] = [[] for _ in range(rows.size // switch.size)]
    for piece, span in zip(rows.operands, op.spans(rows.operands), strict=True):
        if span.start // switch.size != (span.stop - 1) // switch.size:
            return None
        cases[span.start // switch.size].append(piece)
    return cases
