"""Groups a Program's nodes into named layers: the units that precision is chosen for and that the C is split into."""

from __future__ import annotations

import numpy as np

from . import operations as op
from .graph import Node, schedule
from .programs import Program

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

    def before_jumps(self, program: Program) -> set[str]:
        """Layers that feed a comparison. Rounding there can flip a decision that no sample happened to be near."""
        entries = program.signal_entries.values()
        jumps = [node for entry in entries for node in entry.nodes if node.operation.jumps]
        feeding = set(schedule(jumps))
        if any(node.operation is op.CARRIED or node in program.states for node in feeding):
            return set(self.names) - {OUTPUTS}
        return {self.of(node) for node in feeding}


_KEEPS_WHOLE = (op.TAKE, op.CONCAT, op.WINDOW, op.MAXIMUM, op.MINIMUM, op.ADD, op.MULTIPLY, op.ROW_SUM, op.ROW_MAX)


def whole_numbers(program: Program) -> set[Node]:
    """The nodes that can only hold integers, such as counters and indices; these are kept exactly."""
    sources: dict[Node, list[Node]] = {}
    for entry in program.entries.values():
        for node in [*entry.updates, *entry.nodes]:
            if node.operation in _KEEPS_WHOLE or node.operation is op.WHERE:
                sources[node] = list(node.operands[node.operation is op.WHERE :])
            elif node.operation.jumps or _starts_whole(node):
                sources.setdefault(node, [])
            elif node.operation is op.LOOP:
                carried, starts, updates, _ = node.data.split(node.operands)
                sources.update({value: feeds for value, *feeds in zip(carried, starts, updates, strict=True)})
            elif node.operation is op.PART and node.operands[0].operation is op.LOOP:
                carried, _, _, emitted = node.operands[0].data.split(node.operands[0].operands)
                sources[node] = [[*carried, *emitted][node.data.number]]
        for state, update in entry.updates.items():
            sources.get(state, []).append(update)
    whole = set(sources)
    while broken := {node for node in whole if not whole.issuperset(sources[node])}:
        whole -= broken
    return whole


def _starts_whole(node: Node) -> bool:
    if node.operation is op.VARIABLE and node.data.role == "state":
        return not np.any(np.concatenate([node.data.initial, *(node.data.range or ())]) % 1)
    return op.is_constant(node) and not np.any(node.data % 1)
