"""Collects one function's statements, and gives its temporaries their offsets in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Literal

from ..ir.graph import schedule
from ..lir.expressions import load
from ..lir.statements import (
    Assign,
    Buffer,
    Dense,
    Expr,
    Function,
    Ref,
    Repeat,
    Select,
    Statement,
    flattened,
    own_buffers,
)

MAX_FUSED_OPERATIONS = 26  # what follows a dense layer is written out for each row of a block


class Writer:
    def __init__(self, name: str) -> None:
        self.name = name
        self.body: list[Statement] = []
        self.stage = ""  # while there is one, it labels every statement in place of its layer
        self._temporaries = 0

    def scratch(self, dtype: str, size: int) -> Ref:
        self._temporaries += 1
        return Buffer(f"{self.name} {self._temporaries}", dtype, size, "scratch").whole

    def store(self, label: str, target: Ref, value: Expr, reduce: Literal["add", "maximum"] | None = None) -> None:
        if value.op == "load" and value.data.same_as(target) and not reduce:
            return
        parts = schedule([value])
        layers = [expr for expr in parts if expr.op == "accumulator"]
        light = sum(bool(expr.operands) for expr in parts) <= MAX_FUSED_OPERATIONS
        fused = layers.pop() if layers and light and not reduce else None
        if layers:
            swapped = {expr: self.spill(label, expr) for expr in layers}
            for expr in parts:
                if any(operand in swapped for operand in expr.operands):
                    swapped[expr] = replace(expr, operands=tuple(swapped.get(o, o) for o in expr.operands))
            value = swapped[value]
        if fused:
            label, product = fused.data
            words = product.kernel.workspace(target.size, product.source.size)
            workspace = self.scratch("int32", words) if words else None
            self.body.append(Dense(self.stage or label, target, value, product, workspace))
        else:
            self.body.append(Assign(self.stage or label, target, value, reduce))

    def spill(self, label: str, value: Expr, dtype: str = "int32") -> Expr:
        """Store the value in a temporary, and give the read of it."""
        ref = self.scratch("float32" if value.real else dtype, value.size)
        self.store(label, ref, value)
        return load(ref, value.bounds).off_by(value.error)

    def commit(self, writes: Sequence[tuple[str, Ref, Expr]]) -> None:
        """Make the writes as if all at once: one that a later value still has to read goes through a temporary."""
        deferred = []
        for k, (label, target, value) in enumerate(writes):
            still_read = [ref for _, _, later in writes[k + 1 :] for ref, _ in _reads(later)]
            still_read += [ref for ref, in_step in _reads(value) if not (in_step and ref.same_as(target))]
            if any(ref.buffer is target.buffer for ref in still_read):
                deferred.append((label, target, self.spill(label, value, target.buffer.dtype)))
            else:
                self.store(label, target, value)
        for write in deferred:
            self.store(*write)

    @contextmanager
    def repeat(self, label: str, counter: str, count: int) -> Iterator[None]:
        outer, self.body = self.body, []
        yield
        outer.append(Repeat(self.stage or label, counter, count, tuple(self.body)))
        self.body = outer

    @contextmanager
    def select(
        self, label: str, index: Ref, counter: str | None = None
    ) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """Gives what opens each case in turn."""
        outer, cases = self.body, []

        @contextmanager
        def case() -> Iterator[None]:
            self.body = []
            yield
            cases.append(tuple(self.body))

        yield case
        self.body = outer
        outer.append(Select(self.stage or label, index, counter, tuple(cases)))

    def finish(self, parameters: Sequence[Buffer], largest_first: bool = False) -> Function:
        """A learner's few large temporaries pack best if they are placed first."""
        return Function(self.name, tuple(parameters), tuple(self.body), _offsets(self.body, largest_first))


def _reads(value: Expr) -> Iterator[tuple[Ref, bool]]:
    """What the value reads, and whether element i reads only element i of it."""
    for expr in schedule([value]):
        if expr.op == "load":
            yield expr.data, True
        elif expr.op == "accumulator":
            yield expr.data[1].source, False


def _lives(body: Sequence[Statement]) -> dict[Buffer, tuple[int, int]]:
    """When each temporary is first and last needed. One that crosses the edge of a loop is needed all through it."""
    lives: dict[Buffer, tuple[int, int]] = {}
    loops = []
    for time, statement in enumerate(flattened(body)):
        if isinstance(statement, Repeat):
            loops.append((time, time + sum(1 for _ in flattened(statement.body))))
        for buffer in own_buffers(statement):
            if buffer.kind == "scratch":
                lives[buffer] = lives.get(buffer, (time,))[0], time
    for start, end in reversed(loops):
        for buffer, (born, last) in lives.items():
            if (start <= born <= end) != (start <= last <= end):
                lives[buffer] = min(born, start), max(last, end)
    return dict(sorted(lives.items(), key=lambda item: item[1][0]))


def _overwritable(statement: Statement, buffer: Buffer) -> list[Buffer]:
    """The like buffers whose element i the statement reads only to make element i of this one."""
    if not isinstance(statement, Assign) or statement.reduce or not statement.target.same_as(buffer.whole):
        return []
    reads = [ref for ref, _ in _reads(statement.value)]
    alike = [ref.buffer for ref in reads if (ref.buffer.dtype, ref.buffer.size) == (buffer.dtype, buffer.size)]
    return [other for other in alike if all(ref.same_as(other.whole) for ref in reads if ref.buffer is other)]


def _offsets(body: Sequence[Statement], largest_first: bool) -> dict[str, int]:
    """First fit by lifetime. A temporary that overwrites a spent one takes its place, and so prolongs its life."""
    lives, statements = _lives(body), list(flattened(body))
    hosts: dict[Buffer, Buffer] = {}
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer, (born, last) in lives.items():
        spent = [b for b in _overwritable(statements[born], buffer) if b in hosts and lives[b][1] == born]
        host = hosts[buffer] = hosts[spent[0]] if spent else buffer
        spans[host] = lives[host][0], last
    placed: dict[Buffer, int] = {}
    for buffer in sorted(spans, key=lambda buffer: -buffer.size * largest_first):
        (born, last), start = spans[buffer], 0
        alive = (b for b in placed if b.dtype == buffer.dtype and spans[b][1] >= born and spans[b][0] <= last)
        for other in sorted(alive, key=placed.__getitem__):
            if start + buffer.size > placed[other]:
                end = placed[other] + other.size
                start = max(start, end + end % 2 if buffer.dtype == "int16" else end)  # pairs are read as words
        placed[buffer] = start
    return {buffer.name: placed[host] for buffer, host in hosts.items()}
