"""The graph behind a Program: immutable nodes that each hold one flat vector of reals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_label: ContextVar[str] = ContextVar("label", default="")


class NodeName(str):
    """A label that nobody chose as a scope, such as an ONNX node's. Arithmetic under it starts no layer."""


@contextmanager
def named(label: str) -> Iterator[None]:
    """Give a name to whatever is built inside, for reports, errors and the C."""
    token = _label.set(label)
    try:
        yield
    finally:
        _label.reset(token)


def pick(condition: Array, a: Array, b: Array) -> Array:
    return np.asarray(np.where(condition, a, b))


class Interval(NamedTuple):
    low: Array
    high: Array

    @property
    def middle(self) -> Array:
        return np.asarray((self.low + self.high) / 2)

    @property
    def radius(self) -> Array:
        return np.asarray((self.high - self.low) / 2)

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def at(self, positions: Array | slice) -> Interval:
        return Interval(self.low[positions], self.high[positions])

    def widened(self, factor: float) -> Interval:
        margin = (factor - 1) * self.radius
        return Interval(self.low - margin, self.high + margin)

    def holds(self, value: Array | float) -> Array:
        return np.asarray((self.low <= value) & (value <= self.high))

    def hull(self, other: Interval) -> Interval:
        return Interval(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def times(self, other: Interval) -> Interval:
        products = [mine * theirs for mine in self for theirs in other]
        return Interval(np.min(products, axis=0), np.max(products, axis=0))

    def tiled(self, size: int) -> Interval:
        return Interval(np.resize(self.low, size), np.resize(self.high, size))

    def merged_rows(self, width: int) -> Interval:
        """The hull of each column, when the elements are laid out in rows of `width`."""
        return Interval(self.low.reshape(-1, width).min(axis=0), self.high.reshape(-1, width).max(axis=0))


@dataclass(frozen=True, eq=False)
class Operation:
    """All that is known about one kind of node. Each rule takes the node first."""

    name: str
    value: Callable[..., Array] | None = None  # of operands shaped [lanes or 1, size]
    bounds: Callable[..., Interval] | None = None  # of the operands' intervals
    pullback: Callable[[Node, Node], Sequence[Node | None]] | None = None  # of the node's cotangent
    elementwise: bool = False
    jumps: bool = False  # a tiny change of operand can move the result far
    opaque: bool = False  # a large kernel with a NumPy twin, which bounds its own results


@dataclass(frozen=True, eq=False)
class Loop:
    """A bounded loop. Its node's operands are the carried variables, their starts, their updates, and what it emits."""

    count: int
    carried: int

    def split(self, operands: Sequence[Node]) -> tuple[Sequence[Node], ...]:
        n = self.carried
        return operands[:n], operands[n : 2 * n], operands[2 * n : 3 * n], operands[3 * n :]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operation: Operation
    operands: tuple[Node, ...]
    size: int
    data: Any = None
    loops: frozenset[Loop] = frozenset()  # the loops whose iteration changes this value
    label: str = field(default_factory=_label.get)

    @property
    def title(self) -> str:
        """For messages."""
        return f"'{self.label}'" if self.label else "the program"

    def __repr__(self) -> str:
        return f"<{self.operation.name}[{self.size}] {self.label}>"


class _HasOperands(Protocol):
    @property
    def operands(self) -> tuple[Self, ...]: ...


Vertex = TypeVar("Vertex", bound=_HasOperands)


def schedule(roots: Iterable[Vertex]) -> list[Vertex]:
    """Everything that the roots depend on, operands first."""
    order: dict[Vertex, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            order[node] = None
        elif node not in order:
            pending.append((node, True))
            pending.extend((operand, False) for operand in reversed(node.operands))
    return list(order)


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those of the scheduled nodes that are computed from any of them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    return users


def level(nodes: Iterable[Node], enclosing: Sequence[Loop]) -> list[Node]:
    """The nodes that belong directly in the innermost enclosing loop: what does not vary with it runs before it."""
    active = frozenset(enclosing)
    return [node for node in nodes if node.loops <= active and (not enclosing or enclosing[-1] in node.loops)]
