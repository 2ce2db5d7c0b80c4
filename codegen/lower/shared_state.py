"""The state that passes between `learn` and the other entries, which may interrupt it or run on another core.

Neither side reads what the other is writing: each reads a banked copy, which the other publishes whole.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..ir import operations as op
from ..ir.entries import Entry
from ..ir.graph import Node
from ..lir.expressions import load
from ..lir.statements import MEMORY, WEIGHTS, Acquire, Buffer, Publish, Ref, Statement, buffers_of
from .context import Context
from .function_builder import Writer

BACKGROUND = "learn"


class Sharing:
    def __init__(self, context: Context, favour_size: bool) -> None:
        self._states = context.states
        entries = context.analysis.program.entries
        background = [entry for name, entry in entries.items() if name == BACKGROUND and entry.learns]
        others = [entry for entry in entries.values() if entry not in background]
        self._copies = {
            WEIGHTS: self._banked(WEIGHTS, background, others),
            MEMORY: self._banked(MEMORY, others, background),
        }
        # Copies of all the weights, for a step that takes their Jacobian, cost half as much RAM again as all the rest.
        self.one_core = favour_size and bool(self._copies[WEIGHTS])
        if self.one_core:
            self._copies[WEIGHTS] = {}
        writer = Writer("share_memory")
        self.store_copies(writer, MEMORY)
        self._publish_memory = Publish("publish", writer.finish([]), MEMORY)

    def _banked(self, channel: str, writers: list[Entry], readers: list[Entry]) -> dict[Node, Ref]:
        written = {state for entry in writers for state in entry.updates}
        read = {node for entry in readers for node in _read_directly(entry)}
        read -= {state for entry in readers for state in entry.updates}
        return {
            state: Buffer(f"shared_{ref.buffer.name}", held.dtype, state.size, "banked", channel=channel).whole
            for state, (ref, held) in self._states.items()
            if state in written and state in read
        }

    def read_by(self, name: str) -> dict[Node, Ref]:
        """The copies that an entry reads in place of the states themselves."""
        return self._copies[MEMORY if name == BACKGROUND else WEIGHTS]

    def store_copies(self, writer: Writer, channel: str) -> None:
        for state, copy in self._copies[channel].items():
            ref, held = self._states[state]
            writer.store(channel, copy, load(ref, held.limits))

    def publishing(self, updated: Iterable[Node]) -> list[Statement]:
        """What must follow a change of these states, for `learn` to see it."""
        return [] if self._copies[MEMORY].keys().isdisjoint(updated) else [self._publish_memory]


def acquiring(body: list[Statement]) -> list[Statement]:
    """What must come before these statements, for the banks that they read to hold still."""
    channels = dict.fromkeys(buffer.channel for buffer in buffers_of(body) if buffer.kind == "banked")
    return [Acquire("acquire", channel) for channel in channels]


def _read_directly(entry: Entry) -> set[Node]:
    """A learned layer reads its weights through a working copy, which is banked already."""
    operands = (node.operands[:1] if node.operation is op.LEARNED_DENSE else node.operands for node in entry.nodes)
    return set(entry.roots).union(*operands)
