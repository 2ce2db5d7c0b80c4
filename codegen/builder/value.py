"""Symbolic tensors that behave like NumPy arrays. Whatever is computed from them becomes a Program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..ir import curves
from ..ir import operations as op
from ..ir.entries import Entry, Signal, variable
from ..ir.graph import Array, Interval, Loop, Node, schedule
from ..ir.program import Program

Operand: TypeAlias = "Value | ArrayLike"
Outputs: TypeAlias = "Mapping[str, Value] | Mapping[Signal, Value] | Mapping[str | Signal, Value]"
MAX_UNROLLED_ROWS = 2
MAX_PRODUCTS = 2**15  # of two run-time matrices; more are made a row at a time, so that no value holds them all


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of reals with a static shape. Comparisons give 0 or 1."""

    node: Node
    shape: tuple[int, ...]

    __array_ufunc__ = None  # so that `array * value` comes here

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return op.is_constant(self.node)

    @property
    def is_input(self) -> bool:
        return self.node.operation is op.VARIABLE and self.signal.role == "input"

    @property
    def is_selection(self) -> bool:
        """Whether it only picks elements of inputs and states."""
        return all(node.operation in (op.VARIABLE, op.TAKE, op.CONCAT) for node in schedule([self.node]))

    @property
    def signal(self) -> Signal:
        """The name, range, units and labels of an input or a state."""
        if self.node.operation is not op.VARIABLE:
            raise InputError("a computed value has no name or range of its own. Give one made by input() or state().")
        return self.node.data  # type: ignore[no-any-return]

    @property
    def range(self) -> Interval:
        if self.signal.range is None:
            raise InputError(f"'{self.signal.name}' declares no range. Give it 'low' and 'high'.")
        return self.signal.range

    def rearranged(self, move: Callable[[Array], ArrayLike]) -> Value:
        """Apply any NumPy function that only moves, drops or repeats elements."""
        positions = np.asarray(move(np.arange(self.size).reshape(self.shape)))
        op.check_size(positions.size)
        return Value(op.take(self.node, positions), positions.shape)

    def reshape(self, *shape: int | Sequence[int]) -> Value:
        return self.rearranged(lambda a: a.reshape(*shape or [()]))

    def transpose(self, *axes: int | Sequence[int]) -> Value:
        return self.rearranged(lambda a: a.transpose(*axes))

    def __getitem__(self, key: Any) -> Value:
        return self.rearranged(lambda a: a[key])

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise InputError("a symbolic value has no truth value until the C runs. Use where() in place of 'if'.")

    def __neg__(self) -> Value:
        return self * -1.0

    def __abs__(self) -> Value:
        # The second bound changes no value, but tells range analysis that the result is never negative.
        return maximum(maximum(self, -self), 0.0)

    def __add__(self, other: Operand) -> Value:
        return elementwise(op.add, self, other)

    def __sub__(self, other: Operand) -> Value:
        return self + -lift(other)

    def __rsub__(self, other: Operand) -> Value:
        return -self + other

    def __mul__(self, other: Operand) -> Value:
        return elementwise(op.multiply, self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self * lift(other) ** -1.0

    def __rtruediv__(self, other: Operand) -> Value:
        return self**-1.0 * other

    def __pow__(self, exponent: float) -> Value:
        if exponent == -1 or exponent != round(exponent):
            return elementwise(curves.power(float(exponent)), self)
        if exponent < 0:
            return (self**-exponent) ** -1.0
        if exponent < 2:
            return self if exponent else lift(np.ones(self.shape))
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __matmul__(self, other: Operand) -> Value:
        return matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Value:
        return matmul(other, self)

    def __gt__(self, other: Operand) -> Value:
        return elementwise(lambda a, b: op.make(op.GREATER, [a, b]), self, other)

    def __lt__(self, other: Operand) -> Value:
        return lift(other) > self

    def __ge__(self, other: Operand) -> Value:
        return 1.0 - (self < other)

    def __le__(self, other: Operand) -> Value:
        return 1.0 - (self > other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return elementwise(lambda a, b: op.make(op.EQUAL, [a, b]), self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return 1.0 - (self == other)

    __hash__ = object.__hash__
    __radd__ = __add__
    __rmul__ = __mul__


def lift(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else Value(op.constant(operand), np.shape(operand))


_variables: WeakValueDictionary[Node, Value] = WeakValueDictionary()


def variable_value(node: Node) -> Value:
    """Each input and state has one Value, so that it can be a key."""
    return _variables.setdefault(node, Value(node, node.data.shape))


def declare(signal: Signal) -> Value:
    """A new input or state, as the signal describes it."""
    return variable_value(variable(signal))


def input(
    name: str,
    shape: int | Sequence[int] = (),
    *,
    low: ArrayLike,
    high: ArrayLike,
    units: str | Sequence[str] = (),
    labels: Sequence[str] = (),
) -> Value:
    """An input. Values outside its range saturate."""
    return declare(Signal.checked(name, shape, "input", low, high, units, labels))


def state(
    name: str,
    shape: int | Sequence[int] = (),
    *,
    initial: ArrayLike = 0.0,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
) -> Value:
    """A value kept between calls. It saturates to its range, which is calibrated if none is given."""
    return declare(Signal.checked(name, shape, "state", low, high, initial=initial))


def output(
    name: str, shape: int | Sequence[int] = (), *, low: ArrayLike, high: ArrayLike, units: str | Sequence[str] = ()
) -> Signal:
    """Stands for the name of an output that saturates to this range."""
    return Signal.checked(name, shape, "output", low, high, units)


def entry(
    inputs: Sequence[Value],
    outputs: Outputs | None = None,
    updates: Mapping[Value, Operand] | None = None,
    units: Mapping[str, str | Sequence[str]] | None = None,
    *,
    target: Value | None = None,
    outlier: Value | None = None,
) -> Entry:
    """One entry point: its inputs in order, its outputs by name, and the next value of each state that it changes.

    target: a last input, which is coded like the outputs of `step`.
    outlier: where any element is 1, the call reports an outlier.
    """
    signals = {}
    for key, value in (outputs or {}).items():
        if isinstance(key, str):
            signals[Signal.checked(key, value.shape, "output", units=(units or {}).get(key, ()))] = value.node
        else:
            signals[key] = value.node
    next_states = {kept.node: lift(value).node for kept, value in (updates or {}).items()}
    optional = (None if value is None else value.node for value in (target, outlier))
    return Entry(tuple(value.node for value in inputs), signals, next_states, *optional)


def program(
    inputs: Sequence[Value],
    outputs: Outputs,
    updates: Mapping[Value, Operand] | None = None,
    units: Mapping[str, str | Sequence[str]] | None = None,
    **other_entries: Entry,
) -> Program:
    """A Program whose `step` is entry(inputs, outputs, updates, units)."""
    return Program({"step": entry(inputs, outputs, updates, units), **other_entries})


def broadcast_to(x: Operand, shape: Sequence[int]) -> Value:
    return lift(x).rearranged(lambda a: np.broadcast_to(a, tuple(shape)))


def elementwise(build: Callable[..., Node], *operands: Operand) -> Value:
    values = [lift(operand) for operand in operands]
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return Value(build(*(broadcast_to(value, shape).node for value in values)), shape)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise(lambda *pair: op.make(op.MAXIMUM, sorted(pair, key=op.is_constant)), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise(lambda *pair: op.make(op.MINIMUM, sorted(pair, key=op.is_constant)), a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """a where the condition is 1, and b where it is 0. Both sides are computed."""
    return elementwise(op.where, condition, a, b)


def combined(move: Callable[[list[Array]], Array], operands: Sequence[Operand]) -> Value:
    """Apply a NumPy function that only moves the elements of several tensors."""
    values = [lift(operand) for operand in operands]
    starts = np.cumsum([0, *(value.size for value in values)])
    numbered = [np.arange(v.size).reshape(v.shape) + start for v, start in zip(values, starts, strict=False)]
    positions = move(numbered)
    return Value(op.take(op.concat([value.node for value in values]), positions), positions.shape)


def concatenate(operands: Sequence[Operand], axis: int = 0) -> Value:
    return combined(lambda arrays: np.concatenate(arrays, axis), operands)


def stack(operands: Sequence[Operand], axis: int = 0) -> Value:
    return combined(lambda arrays: np.stack(arrays, axis), operands)


def join(values: Iterable[Value]) -> Value:
    """All their elements, side by side in one vector."""
    node = op.concat([value.node for value in values])
    return Value(node, (node.size,))


def split(vector: Value, like: Sequence[Value]) -> list[Value]:
    """Undoes `join(like)`."""
    spans = op.spans([value.node for value in like])
    if vector.size != (size := spans[-1].stop if spans else 0):
        raise InputError(
            f"values shaped {[list(value.shape) for value in like]} take {size} values, not {vector.size}."
        )
    return [vector.reshape(-1)[span].reshape(*value.shape) for span, value in zip(spans, like, strict=True)]


def reduce(build: Callable[[Node, int], Node], x: Value, axis: int | Sequence[int] | None, keepdims: bool) -> Value:
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = [k for k in range(x.ndim) if k not in axes]
    width = math.prod(x.shape[k] for k in axes)
    if x.size == 0:
        raise InputError("a reduction over an empty tensor is not supported.")
    shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes)
    rows = x.transpose(*kept, *axes).node
    return Value(rows if width == 1 else build(rows, width), shape)


def sum(x: Value, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
    return reduce(op.row_sum, x, axis, keepdims)


def matmul(left: Operand, right: Operand) -> Value:
    """As numpy.matmul. With one side constant it is a dense layer, which has the tuned kernels."""
    a, b = lift(left), lift(right)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise InputError(f"matrices shaped {list(a.shape)} and {list(b.shape)} cannot be multiplied.")
    if op.is_constant(b.node) and b.ndim <= 2:
        weights = b.node.data.reshape(len(b), -1).T
        rows = map_rows(lambda row: Value(op.dense(row.node, weights), (len(weights),)), a.reshape(-1, len(b)))
        return rows.reshape(*a.shape[:-1], *b.shape[1:])
    if b.ndim == 1:
        return matmul(b, a.transpose()) if op.is_constant(a.node) and a.ndim <= 2 else sum(a * b, -1)
    columns = b.rearranged(lambda m: m.swapaxes(-1, -2))
    if op.is_constant(a.node) and a.ndim <= 2:
        return matmul(columns, a.transpose()).rearranged(lambda m: m.swapaxes(-1, -2) if a.ndim == 2 else m)
    if a.ndim == 1:
        return sum(a * columns, -1)
    if a.size * b.shape[-1] <= MAX_PRODUCTS:
        return sum(a[..., None, :] * columns[..., None, :, :], -1)
    rows = map_rows(lambda row: sum(row[..., None, :] * columns, -1), a.rearranged(lambda m: np.moveaxis(m, -2, 0)))
    return rows.rearranged(lambda m: np.moveaxis(m, 0, -2))


class Turn:
    """One iteration of a loop, for reading a different piece of a tensor in each."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def changes(self, x: Value) -> bool:
        """Whether x may differ from one iteration to the next."""
        return self._loop in x.node.loops

    def rows(self, x: Operand, rows: ArrayLike = 0, stride: int = 1) -> Value:
        """x[rows + t * stride] in iteration t."""
        value = lift(x)
        positions = np.arange(value.size).reshape(value.shape)[np.asarray(rows)]
        window = op.Window(self._loop, np.ravel(positions), stride * value.size // len(value))
        if window.positions.max() + window.stride * (self._loop.count - 1) >= value.size:
            raise InputError(f"a loop of {self._loop.count} iterations reads past the {len(value)} rows of a tensor.")
        return Value(op.make(op.WINDOW, [value.node], window.positions.size, window), np.shape(positions))


def loop(
    count: int,
    body: Callable[[Turn, list[Value]], tuple[Sequence[Value], Sequence[Value]]],
    starts: Sequence[Operand] = (),
) -> tuple[list[Value], list[Value]]:
    """A loop that stays a loop in C.

    body(iteration, carried) gives the next carried values and any rows to emit. The result is the last
    carried values and the emitted rows, stacked.
    """
    if count < 1:
        raise InputError(f"a loop needs at least one iteration, not {count}.")
    first = [lift(start) for start in starts]
    this = Loop(count, len(first))
    carried = [Value(Node(op.CARRIED, (), value.size, this, frozenset([this])), value.shape) for value in first]
    updates, emitted = body(Turn(this), carried)
    if [value.shape for value in updates] != [value.shape for value in first]:
        raise InputError("a loop's body must return carried values of the same shapes as it was given.")
    shapes = [value.shape for value in first] + [(count, *value.shape) for value in emitted]
    sizes = [math.prod(shape) for shape in shapes]
    operands = [value.node for value in (*carried, *first, *updates, *emitted)]
    whole = op.make(op.LOOP, operands, int(np.sum(sizes)), this)
    results = [Value(node, shape) for node, shape in zip(op.parts(whole, sizes), shapes, strict=True)]
    return results[: len(first)], results[len(first) :]


def map_rows(function: Callable[[Value], Value], x: Value) -> Value:
    if len(x) <= MAX_UNROLLED_ROWS or op.is_constant(x.node):
        return stack([function(x[k]) for k in range(len(x))])
    return loop(len(x), lambda iteration, _: ([], [function(iteration.rows(x))]))[1][0]
