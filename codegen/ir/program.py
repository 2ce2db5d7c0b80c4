"""A Program: entry points that share one state."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..errors import InputError
from .entries import Entry
from .graph import Node
from .indexing import INDEXED
from .integer_analysis import integer_nodes
from .operations import CONSTANT, DENSE, VARIABLE


@dataclass(frozen=True, eq=False)
class Program:
    """An immutable controller: `step`, and any further entry points on the same state."""

    entries: Mapping[str, Entry]
    sample_time: float | None = None
    tolerance: float | None = None  # a fraction of span that suits this model, used when none is given
    wide: bool = False  # it acts on changes too small for a tolerance to see, so `auto` gives it 32 bits throughout

    def __post_init__(self) -> None:
        if "step" not in self.entries or not self.step.outputs:
            raise InputError("a program needs a 'step' entry with at least one output.")
        for name, entry in self.entries.items():
            _check_entry(name, entry)
        variables = {node for entry in self.entries.values() for node in entry.arguments} | set(self.states)
        names = [node.data.name for node in variables]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise InputError(f"two signals are named '{repeated[0]}'. Give each its own name.")
        _check_indices(self.entries.values())

    @property
    def step(self) -> Entry:
        return self.entries["step"]

    @cached_property
    def states(self) -> list[Node]:
        found = (node for entry in self.entries.values() for node in (*entry.updates, *entry.nodes))
        return list(dict.fromkeys(node for node in found if node.operation is VARIABLE and node.data.role != "input"))

    @property
    def has_memory(self) -> bool:
        """Whether calls carry signals, as opposed to learned weights, from one to the next."""
        return any(state.data.role == "state" for state in self.states)

    @property
    def signal_entries(self) -> dict[str, Entry]:
        """The entries that are held to the tolerance: all but learners and filters."""
        return {name: entry for name, entry in self.entries.items() if not entry.adapts}

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> Program:
        return replace(self, entries={name: entry.rewritten(rule) for name, entry in self.entries.items()})

    def __str__(self) -> str:
        lines = []
        for name, entry in self.entries.items():
            names = {
                node: node.data.name if node.operation is VARIABLE else f"%{k}" for k, node in enumerate(entry.nodes)
            }
            lines.append(f"{name}({', '.join(f'{node.data.name}[{node.size}]' for node in entry.arguments)}):")
            for node in entry.nodes:
                if node.operation is not VARIABLE:
                    call = f"{getattr(node.data, 'name', node.operation.name)}[{node.size}]"
                    operands = ", ".join(names[operand] for operand in node.operands)
                    comment = f"  # {node.label}" if node.label else ""
                    lines.append(f"{'  ' * (1 + len(node.loops))}{names[node]} = {call}({operands}){comment}")
            lines += [f"  output {signal.name} = {names[node]}" for signal, node in entry.outputs.items()]
            lines += [f"  next {state.data.name} = {names[node]}" for state, node in entry.updates.items()]
        return "\n".join(lines)


def _check_indices(entries: Collection[Entry]) -> None:
    indexed = [node for entry in entries for node in entry.nodes if node.operation in INDEXED]
    integers = integer_nodes(entries) if indexed else set()
    for node in indexed:
        if node.operands[1] not in integers:
            raise InputError(
                f"an index in {node.title} may not be an integer. Make it from counters, comparisons or argmax; "
                "sum(x > [0.5, 1.5]) rounds x to 0, 1 or 2."
            )


def _check_entry(name: str, entry: Entry) -> None:
    if not (name.isidentifier() and name.isascii()) or name.startswith(("encode", "decode")) or name in _RESERVED:
        raise InputError(f"'{name}' cannot name an entry point. Use a C identifier that the interface does not.")
    if not entry.inputs or any(node.operation is not VARIABLE or node.data.role != "input" for node in entry.inputs):
        raise InputError(f"'{name}' needs at least one input, and only values made by input() can be inputs.")
    for state, update in entry.updates.items():
        if state.operation is not VARIABLE or state.data.role == "input":
            raise InputError(f"'{name}' updates something that was not made by state().")
        if state.size != update.size:
            raise InputError(f"state '{state.data.name}' has {state.size} elements, but its update has {update.size}.")
    for signal, node in entry.outputs.items():
        if signal.size != node.size or not node.size:
            raise InputError(f"output '{signal.name}' is empty, or not of its declared size.")
    if any(root.loops for root in entry.roots):
        raise InputError(f"'{name}' uses a value from inside a loop after it. Return it from the loop's body.")
    for node in entry.nodes:
        if node.operation is VARIABLE and node.data.role == "input" and node not in entry.arguments:
            raise InputError(f"'{name}' uses '{node.data.name}' but does not list it among its inputs.")
        numbers = node.data if node.operation is DENSE else [node.data] if node.operation is CONSTANT else []
        if not all(np.isfinite(array).all() for array in numbers):
            raise InputError(f"{node.title} has a weight or constant that is NaN or infinite. Export a sound model.")


_RESERVED = ("init", "input", "output", "state", "status", "freeze", "resume", "reset", "save", "restore")
