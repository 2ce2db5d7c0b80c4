"""The float64 reference: what a Program means."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .entries import Entry
from .graph import Array, Loop, Node, level, schedule
from .operations import LOOP, WINDOW, side_by_side, spans
from .program import Program

Observer = Callable[[Node, Array], None]


class Evaluator:
    """Evaluates one entry on many independent lanes at once. Values are shaped [lanes or 1, size]."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._arguments = list(zip(entry.arguments, spans(entry.arguments), strict=True))
        self._top = level(entry.nodes, [])
        self._bodies: dict[Node, list[Node]] = {}

    def __call__(
        self, arguments: Array, state: Mapping[Node, Array], observe: Observer | None = None
    ) -> tuple[Array, dict[Node, Array]]:
        """The outputs side by side, and the next state."""
        entry = self._entry
        values = {**state, **{node: arguments[:, span] for node, span in self._arguments}}
        with np.errstate(all="ignore"):
            self._run(self._top, values, {}, observe)
        next_state = dict(state)
        for variable, node in entry.updates.items():
            next_state[variable] = np.clip(values[node], *variable.data.range) if variable.data.range else values[node]
        outputs = [np.clip(values[node], *s.range) if s.range else values[node] for s, node in entry.outputs.items()]
        return side_by_side([arguments[:, :0], *outputs]), next_state

    def _run(
        self, nodes: Sequence[Node], values: dict[Node, Array], iterations: dict[Loop, int], observe: Observer | None
    ) -> None:
        read = values.__getitem__
        for node in nodes:
            if value := node.operation.value:
                values[node] = value(node, *map(read, node.operands))
            elif node.operation is LOOP:
                values[node] = self._loop(node, values, iterations, observe)
            elif node.operation is WINDOW:
                positions = node.data.positions + iterations[node.data.loop] * node.data.stride
                values[node] = values[node.operands[0]][:, positions]
            if observe:
                observe(node, values[node])

    def _loop(
        self, node: Node, values: dict[Node, Array], iterations: dict[Loop, int], observe: Observer | None
    ) -> Array:
        loop: Loop = node.data
        carried, starts, updates, emitted = loop.split(node.operands)
        if node not in self._bodies:
            self._bodies[node] = level(schedule(node.operands), [*iterations, loop])
        current = [values[start] for start in starts]
        rows: list[list[Array]] = []
        for iteration in range(loop.count):
            values.update(zip(carried, current, strict=True))
            self._run(self._bodies[node], values, {**iterations, loop: iteration}, observe)
            current = [values[update] for update in updates]
            rows.append([values[row] for row in emitted])
        return side_by_side([*current, *(row for column in zip(*rows, strict=True) for row in column)])


class Reference:
    """A Program with its state, in float64."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._evaluators = {name: Evaluator(entry) for name, entry in program.entries.items()}
        self.reset()

    def reset(self) -> None:
        self.state: dict[Node, Array] = {node: node.data.initial[None] for node in self.program.states}

    def call(self, entry: str, arguments: Array, observe: Observer | None = None) -> Array:
        """One call on each lane. Arguments saturate to their ranges, as they do in the C."""
        inside = np.clip(arguments, *self.program.entries[entry].box)
        outputs, self.state = self._evaluators[entry](inside, self.state, observe)
        return outputs
