"""Groups a Program's nodes into named layers: the units that precision is chosen for and that the C is split into."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir import operations as op
from ..ir.curves import CURVE
from ..ir.graph import Node, NodeName
from ..ir.integer_analysis import feeds
from ..ir.program import Program

INPUTS, OUTPUTS = "(inputs)", "(outputs)"
_DENSE, _MOVES = (op.DENSE, op.LEARNED_DENSE), (op.TAKE, op.CONCAT, op.WINDOW)


class Layers:
    """Each dense node starts a layer, which takes in the arithmetic that follows it.

    So does a named() scope of plain arithmetic. `ends` are the values that cross the edge of such a scope: they are
    stored, since otherwise both sides would become one expression in one C function.
    """

    def __init__(self, program: Program) -> None:
        self._rank: dict[str, int] = {}
        self._names: dict[Node, str | None] = {}
        self._first_arithmetic: str | None = None
        self._scope_layers: dict[str, str] = {}
        nodes = [node for entry in program.signal_entries.values() for node in entry.nodes]
        self._with_dense = {node.label for node in nodes if node.operation in _DENSE}
        self._scoped = {node for node in nodes if _is_named_arithmetic(node) and node.label not in self._with_dense}
        for entry in program.entries.values():
            for node in entry.nodes:
                self._names.setdefault(node, self._names.get(node) or self._assign(node))
        used = {self._names[node] for node in nodes}
        self.ends = {
            operand
            for node in nodes
            for operand in node.operands
            if node.operation not in (*_DENSE, *_MOVES) and operand.operation not in _MOVES
            if self._names[operand] not in (None, self._names[node]) and not self._scoped.isdisjoint([node, operand])
        }
        self.names = [INPUTS, *(name for name in self._rank if name in used), OUTPUTS]

    def _assign(self, node: Node) -> str | None:
        if node.operation in _DENSE:
            return self._start(node.label or "dense")
        if node in self._scoped:
            if node.label not in self._scope_layers:
                self._scope_layers[node.label] = self._start(node.label)
            return self._scope_layers[node.label]
        upstream = [name for operand in node.operands if (name := self._names[operand])]
        if upstream:
            return max(upstream, key=self._rank.__getitem__)
        if not node.operands or node.operation in _MOVES:
            return None
        label = "" if node.label in self._with_dense else node.label  # which is the dense layer's to take
        self._first_arithmetic = self._first_arithmetic or self._start(label or "arithmetic")
        return self._first_arithmetic

    def _start(self, label: str) -> str:
        name, copies = str(label), 1
        while name in self._rank or name in (INPUTS, OUTPUTS):
            copies += 1
            name = f"{label} {copies}"
        self._rank[name] = len(self._rank)
        return name

    def of(self, node: Node) -> str:
        """Values that only pass the inputs or the state along belong with the inputs."""
        if node not in self._names:
            upstream = [name for name in map(self.of, node.operands) if name != INPUTS]
            self._names[node] = max(upstream, key=self._rank.__getitem__, default=None)
        return self._names[node] or INPUTS

    def feeding(self, program: Program, nodes: Iterable[Node]) -> set[str]:
        """The layers that these values are computed from, in this call or in earlier ones."""
        pending, fed = list(nodes), feeds(program.signal_entries.values())
        found: set[Node] = set()
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += fed.get(node, node.operands)
        return {self.of(node) for node in found}


def _is_named_arithmetic(node: Node) -> bool:
    if not (node.label and node.operands) or isinstance(node.label, NodeName) or node.operation in _MOVES:
        return False
    activation = node.operation is CURVE or (node.operation is op.MAXIMUM and op.is_constant(node.operands[1], 0))
    return not (activation and node.operands[0].operation in _DENSE)  # which stays in its layer's loop
