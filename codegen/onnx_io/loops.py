"""Loop and Scan nodes whose number of iterations is fixed.

Such a node stays a loop if all of its iterations run the same operations on the same shapes. Otherwise it is written
out. Its counters, and whatever else follows from constants alone, are worked out for each iteration in advance.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx

from ..builder import value as tt
from ..builder.value import Turn, Value
from ..errors import InputError
from ..ir.graph import Array
from .model_file import MAX_ITERATIONS, MAX_NODES
from .node import OnnxNode
from .per_iteration import Known, PerIteration, symbolic

Tensor = Value | Known


class Scope(Protocol):
    """The interpreter of the graph that holds the loop."""

    repeats: int  # how often that graph runs

    def call(
        self, body: onnx.GraphProto, inputs: Sequence[Tensor], wanted: Sequence[int], repeats: int
    ) -> list[Tensor]: ...

    def typed_like(self, value: Value, example: Tensor) -> Value: ...


def loop(node: OnnxNode, inputs: Sequence[Tensor | None], scope: Scope) -> list[Tensor]:
    limit, condition, *starts = inputs
    count = None if limit is None else int(_fixed(limit))
    body = _Body(node.get("body"), scope, count, [], has_counter=True, has_condition=condition is not None)
    return body.results([np.array(True) if condition is None else condition, *_given(starts)])[1:]


def scan(node: OnnxNode, inputs: Sequence[Tensor | None], scope: Scope) -> list[Tensor]:
    if node.opset < 9:
        raise InputError("its form before opset 9 is not supported. Export the model with a later opset.")
    carried = len(inputs) - node.get("num_scan_inputs")
    starts, scanned = _given(inputs[:carried]), _given(inputs[carried:])

    def layouts(side: str, count: int) -> Iterator[tuple[int, int]]:
        axes, directions = (node.get(f"scan_{side}_{what}", [0] * count) for what in ("axes", "directions"))
        return ((axis, -1 if backwards else 1) for axis, backwards in zip(axes, directions, strict=True))

    def time_first(tensor: Tensor, axis: int, order: int) -> Value | Array:
        if isinstance(tensor, np.ndarray):
            return np.moveaxis(tensor, axis, 0)[::order]
        return scope.typed_like(symbolic(tensor).rearranged(lambda a: np.moveaxis(a, axis, 0)[::order]), tensor)

    def time_last(tensor: Tensor, axis: int, order: int) -> Value:
        return scope.typed_like(symbolic(tensor).rearranged(lambda a: np.moveaxis(a[::order], 0, axis)), tensor)

    sequences = [time_first(x, *layout) for x, layout in zip(scanned, layouts("input", len(scanned)), strict=True)]
    if len(lengths := {len(sequence) for sequence in sequences}) != 1:
        raise InputError(f"its sequences have the lengths {sorted(lengths)}, which must be equal. Export it again.")
    results = _Body(node.get("body"), scope, lengths.pop(), sequences).results(starts)
    emitted = zip(results[carried:], layouts("output", len(results) - carried), strict=True)
    return [*results[:carried], *(time_last(rows, *layout) for rows, layout in emitted)]


def _given(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    given = [tensor for tensor in inputs if tensor is not None]
    if len(given) < len(inputs):
        raise InputError("one of its starting values is missing. Export the model again.")
    return given


def _fixed(tensor: Tensor) -> int | bool:
    if not isinstance(tensor, np.ndarray):
        raise InputError("its number of iterations depends on the model's inputs. Export it with a fixed count.")
    return tensor.item()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Body:
    """The graph takes any counter, the carried values and a row of each sequence; it gives the carried values and rows.

    A Loop's condition is its first carried value.
    """

    graph: onnx.GraphProto
    scope: Scope
    limit: int | None
    sequences: Sequence[Value | Array]
    has_counter: bool = False
    has_condition: bool = False

    def results(self, starts: Sequence[Tensor]) -> list[Tensor]:
        """The last carried values, then the stacked rows."""
        if self.limit is not None and not self.has_condition:
            self._check_count(self.limit)
        try:
            return self._kept(starts)
        except InputError:  # if the fault is the model's, it is met again
            return self._written_out(starts)

    def _check_count(self, count: int) -> None:
        if self.scope.repeats * count > MAX_ITERATIONS:
            raise InputError(
                f"it runs past the limit of {MAX_ITERATIONS:,} iterations, with those of the loops around it. "
                "Export it with a smaller, fixed count."
            )

    def _goes_on(self, iteration: int, carried: Sequence[Tensor]) -> bool:
        if (self.limit is not None and iteration >= self.limit) or (self.has_condition and not _fixed(carried[0])):
            return False
        self._check_count(iteration + 1)
        return True

    def _iterate(self, iteration: int, carried: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        counter = [np.array(iteration, np.int64)] * self.has_counter
        rows = [
            self.scope.typed_like(x[iteration], x) if isinstance(x, Value) else np.asarray(x[iteration])
            for x in self.sequences
        ]
        return self.scope.call(self.graph, [*counter, *carried, *rows], wanted, iteration + 1)

    def _written_out(self, starts: Sequence[Tensor]) -> list[Tensor]:
        carried = list(starts)
        columns: list[list[Tensor]] = [[] for _ in self.graph.output[len(starts) :]]
        iteration = 0
        while self._goes_on(iteration, carried):
            results = self._iterate(iteration, carried, range(len(self.graph.output)))
            carried = results[: len(starts)]
            for column, row in zip(columns, results[len(starts) :], strict=True):
                column.append(row)
            iteration += 1
            if self.scope.repeats * iteration * len(self.graph.node) > MAX_NODES:
                raise InputError(
                    f"written out, it is past the limit of {MAX_NODES:,} nodes. Give it a smaller, fixed count, or the "
                    "same shapes and operations in each iteration."
                )
        stacked = [
            self.scope.typed_like(tt.stack([symbolic(row) for row in column]), column[0]) if column else np.zeros(0)
            for column in columns
        ]
        return [*carried, *stacked]

    def _unchanged(self, count: int) -> set[int]:
        """The carried values that only pass through, as the weights do in a loop from TensorFlow."""
        sources = {item.name: k for k, item in enumerate(self.graph.input[self.has_counter :])}
        for node in self.graph.node:
            if node.op_type == "Identity" and node.input[0] in sources:
                sources[node.output[0]] = sources[node.input[0]]
        return {k for k, item in enumerate(self.graph.output[:count]) if sources.get(item.name) == k}

    def _foreseen(self, starts: Sequence[Tensor], changing: Sequence[int]) -> tuple[int, dict[int, list[Array]]]:
        """The count; and for each carried value that follows from constants, its start and each of its updates."""
        history = {k: [start] for k in changing if isinstance(start := starts[k], np.ndarray)}
        carried = list(starts)
        for k in set(changing) - set(history):  # only their shapes can matter
            carried[k] = self.scope.typed_like(tt.state("carried", starts[k].shape), starts[k])
        for iteration in itertools.count():
            if not self._goes_on(iteration, carried):
                break
            for k, update in zip(history, self._iterate(iteration, carried, list(history)), strict=True):
                carried[k] = update
            if unknown := [k for k in history if not isinstance(carried[k], np.ndarray)]:
                lifted = [self.scope.typed_like(symbolic(x), x) if k in unknown else x for k, x in enumerate(starts)]
                return self._foreseen(lifted, changing)
            for k, values in history.items():
                values.append(np.asarray(carried[k]))
        return iteration, history

    def _kept(self, starts: Sequence[Tensor]) -> list[Tensor]:
        changing = sorted(set(range(len(starts))) - self._unchanged(len(starts)))
        count, history = self._foreseen(starts, changing)
        if count < 2:
            return self._written_out(starts)
        unknown = [k for k in changing if k not in history]
        wanted = [*unknown, *range(len(starts), len(self.graph.output))]
        made: list[Tensor] = []

        def body(turn: Turn, values: list[Value]) -> tuple[list[Value], list[Value]]:
            known = {k: PerIteration.of(turn, each[:-1]) for k, each in history.items()}
            kept = {k: self.scope.typed_like(value, starts[k]) for k, value in zip(unknown, values, strict=True)}
            counter = [PerIteration.of(turn, list(np.arange(count, dtype=np.int64)))] * self.has_counter
            rows = [
                self.scope.typed_like(turn.rows(x), x) if isinstance(x, Value) else PerIteration.of(turn, list(x))
                for x in self.sequences
            ]
            carried = (dict(enumerate(starts)) | known | kept).values()
            made.extend(self.scope.call(self.graph, [*counter, *carried, *rows], wanted, count))
            results = [symbolic(tensor) for tensor in made]
            return results[: len(unknown)], results[len(unknown) :]

        results = dict(enumerate(starts)) | {k: each[-1] for k, each in history.items()}
        if wanted:
            finals, emitted = tt.loop(count, body, [symbolic(starts[k]) for k in unknown])
            results.update(zip(wanted, map(self.scope.typed_like, [*finals, *emitted], made), strict=True))
        return list(results.values())
