"""Groups a Program's nodes into named layers: the units that precision is chosen for and that the C is split into."""

from __future__ import annotations

from collections.abc import Set

from . import operations as op
from .graph import Node
from .programs import Program
from .whole import feeds

INPUTS, OUTPUTS = "(inputs)", "(outputs)"


class Layers:
    """Each dense node starts a layer, which takes in the arithmetic that follows it."""

    def __init__(self, program: Program) -> None:
        self._rank: dict[str, int] = {}
        self._names: dict[Node, str | None] = {}
        self._first_arithmetic: str | None = None
        for entry in program.entries.values():
            for node in entry.nodes:
                self._names.setdefault(node, self._names.get(node) or self._assign(node))
        entries = program.signal_entries.values()
        used = {self._names[node] for entry in entries for node in entry.nodes}
        self.names = [INPUTS, *(name for name in self._rank if name in used), OUTPUTS]

    def _assign(self, node: Node) -> str | None:
        if node.operation in (op.DENSE, op.LEARNED_DENSE):
            return self._start(node.label or "dense")
        upstream = [name for operand in node.operands if (name := self._names[operand])]
        if upstream:
            return max(upstream, key=self._rank.__getitem__)
        if not node.operands or node.operation in (op.TAKE, op.CONCAT, op.WINDOW):
            return None
        self._first_arithmetic = self._first_arithmetic or self._start(node.label or "arithmetic")
        return self._first_arithmetic

    def _start(self, label: str) -> str:
        name, copies = label, 1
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

    def before_jumps(self, program: Program, exact: Set[Node]) -> set[str]:
        """Layers that feed a comparison. Rounding there can flip a decision that no sample happened to be near."""
        entries = program.signal_entries.values()
        nodes, fed = (node for entry in entries for node in entry.nodes), feeds(entries)
        pending = [node for node in nodes if node.operation.jumps and not exact >= set(node.operands)]
        feeding: set[Node] = set()
        while pending:
            if (node := pending.pop()) not in feeding:
                feeding.add(node)
                pending += fed.get(node, node.operands)
        return {self.of(node) for node in feeding}
