"""A Program: entry points that share one state."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError
from .graph import Array, Interval, Node, named, schedule
from .indexing import INDEXED
from .operations import CONSTANT, DENSE, VARIABLE, rebuild
from .whole import whole_numbers

Role = Literal["input", "output", "state", "weights", "covariance", "learner", "estimate"]
LARGEST_MAGNITUDE = 1e18  # products of two such values still fit float32


@dataclass(frozen=True, eq=False)
class Signal:
    """A named tensor at the edge of a program. Ranges, units and labels are per element, row by row."""

    name: str
    shape: tuple[int, ...]
    role: Role
    range: Interval | None = None
    units: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    initial: Array | None = None
    optional: bool = False  # an input that may be missing without the call being refused
    trained: Interval | None = None  # an input beyond this is used as it is, but reported as a saturation

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def element_names(self) -> list[str]:
        return list(self.labels) or ([self.name] if self.size == 1 else [f"{self.name}[{i}]" for i in range(self.size)])

    @classmethod
    def checked(
        cls,
        name: str,
        shape: int | Sequence[int],
        role: Role,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        units: str | Sequence[str] = (),
        labels: Sequence[str] = (),
        initial: ArrayLike | None = None,
    ) -> Signal:
        dimensions = (shape,) if isinstance(shape, int) else tuple(shape)
        size = math.prod(dimensions)

        def numbers(values: ArrayLike, what: str) -> Array:
            try:
                flat = np.asarray(values, dtype=np.float64).ravel()
            except (TypeError, ValueError):
                raise InputError(f"'{what}' of '{name}' must be a number or a list of numbers.") from None
            if flat.size not in (1, size):
                raise InputError(f"'{what}' of '{name}' has {flat.size} values; give {size}, or one for all.")
            if not np.all(np.abs(flat) <= LARGEST_MAGNITUDE):
                raise InputError(f"'{what}' of '{name}' must be finite, and within +-{LARGEST_MAGNITUDE:g}.")
            return np.array(np.broadcast_to(flat, size))

        if (low is None) != (high is None) or (role == "input" and low is None):
            raise InputError(f"'{name}' needs a range: give both 'low' and 'high'.")
        limits = None if low is None or high is None else Interval(numbers(low, "low"), numbers(high, "high"))
        if limits and np.any(limits.low > limits.high):
            k = int(np.argmax(limits.low > limits.high))
            raise InputError(
                f"the range of '{name}' is reversed at element {k}: low {limits.low[k]:g} is above high "
                f"{limits.high[k]:g}. Swap them."
            )
        start = None if role in ("input", "output") else numbers(0 if initial is None else initial, "initial")
        if limits and start is not None and np.any((start < limits.low) | (start > limits.high)):
            raise InputError(f"state '{name}' starts outside its range. Give an 'initial' value inside it.")
        units = [units] * size if isinstance(units, str) else units
        for what, texts in ("units", units), ("labels", labels):
            if not isinstance(texts, list | tuple) or len(texts) not in (0, size):
                raise InputError(f"'{what}' of '{name}' must be a list of {size} texts.")
        return cls(name, dimensions, role, limits, tuple(map(str, units)), tuple(map(str, labels)), start)


def variable(signal: Signal) -> Node:
    return Node(VARIABLE, (), signal.size, signal, label=signal.name)


@dataclass(frozen=True, eq=False)
class Entry:
    """One C function. Outputs and updates are all computed from the state as it was before the call."""

    inputs: tuple[Node, ...]
    outputs: Mapping[Signal, Node] = field(default_factory=dict)
    updates: Mapping[Node, Node] = field(default_factory=dict)
    target: Node | None = None  # a second argument, encoded like the outputs of `step`
    outlier: Node | None = None  # where any element is 1, the call reports an outlier

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs.values(), *self.updates.values(), *([self.outlier] if self.outlier else [])]

    @property
    def adapts(self) -> bool:
        """Whether this is a learner or a filter, which is judged by what it predicts and not held to a tolerance."""
        return self.target is not None or any(state.data.role != "state" for state in self.updates)

    @property
    def learns(self) -> bool:
        return any(state.data.role == "weights" for state in self.updates)

    @cached_property
    def nodes(self) -> list[Node]:
        return schedule(self.roots)

    @property
    def arguments(self) -> tuple[Node, ...]:
        return (*self.inputs, self.target) if self.target else self.inputs

    @property
    def box(self) -> Interval:
        """The range of the arguments, side by side."""
        ranges = [node.data.range for node in self.arguments]
        return Interval(*(np.concatenate(side) for side in zip(*ranges, strict=True)))

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> Entry:
        """Replace each node, operands first, by rule(the node as it was, the node on its new operands)."""
        new: dict[Node, Node] = {}
        for node in schedule([*self.arguments, *self.updates, *self.roots]):
            operands = tuple(new[operand] for operand in node.operands)
            with named(node.label):
                new[node] = rule(node, node if operands == node.operands else rebuild(node, operands))
            assert new[node].size == node.size, f"a pass changed the size of {node}"
        return Entry(
            tuple(new[node] for node in self.inputs),
            {signal: new[node] for signal, node in self.outputs.items()},
            {new[state]: new[node] for state, node in self.updates.items()},
            self.target and new[self.target],
            self.outlier and new[self.outlier],
        )


@dataclass(frozen=True, eq=False)
class Program:
    """An immutable controller: `step`, and any further entry points on the same state."""

    entries: Mapping[str, Entry]
    sample_time: float | None = None
    tolerance: float | None = None  # a share of span that suits this model, used when none is given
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
    whole = whole_numbers(entries) if indexed else set()
    for node in indexed:
        if node.operands[1] not in whole:
            raise InputError(
                f"an index in {node.title} may not be a whole number. Make it from counters, comparisons or argmax; "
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
