"""An entry point, and the signals at its edge."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .graph import Array, Interval, Node, named, schedule
from .operations import VARIABLE, rebuild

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


def rewrite(roots: Sequence[Node], rule: Callable[[Node, Node], Node]) -> dict[Node, Node]:
    """What each node becomes, operands first: rule(the node as it was, the node on its new operands)."""
    new: dict[Node, Node] = {}
    for node in schedule(roots):
        operands = tuple(new[operand] for operand in node.operands)
        with named(node.label):
            new[node] = rule(node, node if operands == node.operands else rebuild(node, operands))
        assert new[node].size == node.size, f"a pass changed the size of {node}"
    return new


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
        new = rewrite([*self.arguments, *self.updates, *self.roots], rule)
        return Entry(
            tuple(new[node] for node in self.inputs),
            {signal: new[node] for signal, node in self.outputs.items()},
            {new[state]: new[node] for state, node in self.updates.items()},
            self.target and new[self.target],
            self.outlier and new[self.outlier],
        )
