"""The part of lowering that integers and floats share: what to keep in memory, and loops.

A value with one user is not stored: it stays an expression, and becomes part of that user's loop.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from .. import operations as op
from ..graph import Interval, Loop, Node, level, schedule, users_of
from ..indexing import ROW, WITH_ROW
from ..kalman import KALMAN
from ..lowered.scalar import load
from ..lowered.statements import Expr, Ref
from . import indexed
from .branches import Branches, Path
from .context import Context
from .formats import Coded, Format, Want
from .kalman import lower_kalman
from .writer import Writer

LONGEST_CHAIN = 48  # of values that are not stored, which bounds both recursion and expression size


class Lowering(ABC):
    def __init__(self, context: Context, writer: Writer, roots: Sequence[Node], adapts: bool = False) -> None:
        self.context, self.writer, self.adapts = context, writer, adapts
        self.optional: Ref | None = None  # the arguments that may be missing
        self.layer = context.analysis.layers.of
        self.limits = context.analysis.calibration.range_of
        self.held: dict[Node, Coded] = {}
        self.arriving: dict[Node, Coded] = {}  # arguments and states that need work before they can be used
        self.kept_as: dict[Node, Format] = {}  # the updates of states and of loops
        self._nodes = schedule(roots)
        self.users = users_of(self._nodes)
        self.root_uses = Counter(roots)
        self.branches = Branches(self._nodes, self.users, self.root_uses)
        self.in_place: set[Node] = set()  # updates that write one row of their state, and are never held
        self._path: Path = ()
        self._parts: dict[Node, list[Coded | None]] = {}
        self._counters: dict[Loop, str] = {}
        self._chain: dict[Node, int] = {}

    @abstractmethod
    def admit(self, node: Node, coded: Coded, limits: Interval | None = None) -> None:
        """Take in an argument or a state, which may be held in other arithmetic or lie outside its limits."""

    @abstractmethod
    def compute(self, node: Node, want: Want) -> Coded:
        """An arithmetic node as an expression of its operands."""

    @abstractmethod
    def fit(self, coded: Coded, node: Node, want: Want) -> Coded:
        """The node's value, from codes that were made without regard to this user."""

    @abstractmethod
    def convert(self, node: Node, into: Format) -> Expr:
        """The node's codes in a settled format, saturated."""

    @abstractmethod
    def want_of(self, node: Node) -> Want:
        """What would suit all the users of a node."""

    @abstractmethod
    def format_for(self, node: Node, values: Interval, like: Node) -> Format:
        """A format for these values of the node, at the precision of `like`."""

    def prepare(self) -> None:
        """Emit whatever has to be in memory before the roots can be computed."""
        self._run(level(self._nodes, []))

    def value(self, node: Node, want: Want) -> Coded:
        if node in self.held or node.operation in (op.TAKE, op.CONCAT):
            return self.fit(self.hold(node, want), node, want)
        return self.compute(node, want)

    def hold(self, node: Node, want: Want) -> Coded:
        """The node as a plain read of memory. If it is there already, it stays as it is."""
        if node in self.held:
            return self.held[node]
        if node.operation is op.TAKE:
            return self.hold(node.operands[0], want).at(node.data)
        if node.operation is op.CONCAT:
            return self._concatenate(node, want)
        coded = self.compute(node, want)
        return coded if coded.ref else self.stored(node, coded, want.dtype)

    def stored(self, node: Node, coded: Coded, dtype: str) -> Coded:
        return coded._replace(code=self.writer.spill(self.layer(node), coded.code, dtype))

    def in_a_row(self, node: Node, coded: Coded, dtype: str) -> Coded:
        """As a kernel reads it: consecutive elements of the given type."""
        ready = coded.ref and coded.ref.contiguous and coded.ref.buffer.dtype == dtype
        return coded if ready else self.stored(node, coded, dtype)

    def _concatenate(self, node: Node, want: Want) -> Coded:
        pieces = [self.value(piece, want) for piece in node.operands]
        codes = [piece.code for piece in pieces]
        ref = self.writer.scratch("float32" if codes[0].real else want.dtype, node.size)
        for piece, code, span in zip(node.operands, codes, op.spans(node.operands), strict=True):
            self.writer.store(self.layer(piece), ref.at(span), code)
        bounds = codes[0].bounds and Interval(*np.hstack([code.range for code in codes]))
        code = load(ref, bounds).off_by(np.hstack([np.broadcast_to(code.error, code.size) for code in codes]))
        return Coded(code, np.hstack([p.scale for p in pieces]), np.hstack([p.offset for p in pieces]))

    def _run(self, nodes: Sequence[Node]) -> None:
        for node in self.branches.around(nodes, self._path):
            if node in self.held or node in self.in_place:
                continue
            if node.operation is op.LOOP:
                self._loop(node)
            elif node.operation is KALMAN:
                self._parts[node] = lower_kalman(self, node)
            elif node.operation is op.WINDOW:
                self.held[node] = self._window(node)
            elif node.operation is ROW:
                self.held[node] = (indexed.switch if node in self.branches.cases else indexed.read_row)(self, node)
            elif node.operation is WITH_ROW:
                self.held[node] = indexed.write_row(self, node)
            elif node.operation is op.PART:
                part = self._parts[node.operands[0]][node.data.number]
                assert part
                self.held[node] = part
            elif self._must_hold(node):
                self.held[node] = self._keep(node)
            else:
                self._chain[node] = 1 + max((self._chain.get(operand, 0) for operand in node.operands), default=0)

    def _keep(self, node: Node) -> Coded:
        """A value that is about to be kept in a known format is made in that format, and so is rounded only once."""
        kept = self.kept_as.get(node)
        if (
            kept is None
            or kept.declared
            or node.operation in (op.TAKE, op.VARIABLE)
            or kept.dtype != self.want_of(node).dtype
        ):
            return self.hold(node, self.want_of(node))
        return self.stored(node, Coded(self.convert(node, kept), kept.scale, kept.offset), kept.dtype)

    def _must_hold(self, node: Node) -> bool:
        if not node.operands:
            return node.operation is op.VARIABLE and self._is_reused(node)
        if node in self.context.analysis.layers.ends and not self.adapts:
            return True
        return self._is_reused(node) or any(self._chain.get(operand, 0) >= LONGEST_CHAIN for operand in node.operands)

    def _is_reused(self, node: Node) -> bool:
        users = self.users[node]
        inside_a_loop = any(user.loops - node.loops and user.operation is not op.WINDOW for user in users)
        invariant = any(user.operation is op.LOOP and user.data not in node.loops for user in users)
        return len(users) + self.root_uses[node] > 1 or inside_a_loop or invariant

    def _loop(self, node: Node) -> None:
        loop: Loop = node.data
        carried, starts, updates, emitted = loop.split(node.operands)
        inner = schedule(node.operands)
        outside = set(self._counters)
        counter = self._counters[loop] = f"t{len(outside)}"
        for window in inner:
            if window.operation is op.WINDOW and window.data.loop is loop and window.operands[0].loops <= outside:
                self.held[window] = self._window(window)

        results: list[Coded | None] = []
        writes: list[tuple[Node, Ref, Format]] = []
        for variable, start, update in zip(carried, starts, updates, strict=True):
            kept = self.format_for(variable, self.limits(variable), update)
            ref = self.writer.scratch(kept.dtype, variable.size)
            self.writer.store(self.layer(node), ref, self.convert(start, kept))
            self.held[variable] = kept.load(ref)
            results.append(self.held[variable])
            writes.append((update, ref, kept))
            self.kept_as[update] = kept
        needed = {user.data.number for user in self.users[node]}
        for number, row in enumerate(emitted, len(carried)):
            kept = self.format_for(row, self.limits(row), row)
            rows = self.writer.scratch(kept.dtype, loop.count * row.size)
            results.append(kept.tiled(rows.size).load(rows) if number in needed else None)
            if number in needed:
                writes.append((row, Ref(rows.buffer, np.arange(row.size), ((counter, row.size),)), kept))

        with self.writer.repeat(self.layer(node), counter, loop.count):
            self._run(level(inner, list(self._counters)))
            self.writer.commit([(self.layer(value), ref, self.convert(value, kept)) for value, ref, kept in writes])
        del self._counters[loop]
        self._parts[node] = results

    def _window(self, node: Node) -> Coded:
        return indexed.moving_view(self, node, node.data.every_position(), self._counters[node.data.loop])

    @contextmanager
    def case(self, switch: Node, number: int) -> Iterator[None]:
        """Stand inside one case of a switch, with all that only it needs in memory."""
        outer, self._path = self._path, (*self.branches.paths[switch], (switch, number))
        inner = level(schedule(self.branches.cases[switch][number]), list(self._counters))
        self._run([node for node in inner if self.branches.paths.get(node) == self._path])
        yield
        self._path = outer
