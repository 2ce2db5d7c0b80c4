"""The values that hold a state linearly, written as matrices times what they are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from functools import reduce

import numpy as np

from ..ir import operations as op
from ..ir.graph import Array, Interval, Node, schedule
from ..ir.indexing import ROW
from ..ir.program import Program

MAX_STATE_SIZE = 2048
MAX_SPARSE_TERMS = 4  # in a row; more make a dense layer
MAX_NESTING = 2  # of choices that are opened: a clip is two
CHOICES = (op.MAXIMUM, op.MINIMUM, op.WHERE)

Limits = Callable[[Node], Interval]
Form = dict[Node, Array]  # the matrix that multiplies each leaf


class Carriers:
    """The real-valued states, and the values that pass them on through sums, moves and choices."""

    def __init__(self, program: Program, limits: Limits, integers: Set[Node]) -> None:
        self.program, self.limits, self._integers = program, limits, integers
        real = (s for s in program.states if s.data.role == "state" and s not in integers)
        self.states = {state for state in real if state.size <= MAX_STATE_SIZE}
        self.nodes = set(self.states)
        for node in (node for entry in program.signal_entries.values() for node in entry.nodes):
            if not node.loops and not self.nodes.isdisjoint(self.sources(node)):
                self.nodes.add(node)

    def sources(self, node: Node) -> tuple[Node, ...]:
        """The operands that a node passes on. A product with a flag is a choice between the other factor and zero."""
        if op.is_linear(node):
            return node.operands
        if node.operation in CHOICES:
            return node.operands[-2:]
        if node.operation is ROW:
            return node.operands[:1]
        for mask, value in (node.operands, node.operands[::-1]) if node.operation is op.MULTIPLY else ():
            if mask in self._integers and self.limits(mask).low.min() >= 0 and self.limits(mask).high.max() <= 1:
                return (value,)
        return ()

    def form(self, root: Node) -> Form:
        form = {root: np.eye(root.size)}
        for node in reversed(schedule([root])):
            if node in form and op.is_linear(node) and (node in self.nodes or node.operation is op.MULTIPLY):
                rows = form.pop(node)
                if node.operation is op.DENSE:
                    form[op.constant(node.data.bias)] = rows
                for operand, contribution in zip(node.operands, op.transposed(node, rows), strict=False):
                    form[operand] = form.get(operand, 0) + contribution
        return form


def evaluated(form: Form, renamed: Mapping[Node, Node]) -> Node:
    """The form as a node, on what its leaves have become."""
    parts = [op.constant(0, len(next(iter(form.values()))))]
    for leaf, matrix in form.items():
        if np.count_nonzero(matrix, axis=1).max() > MAX_SPARSE_TERMS:
            parts.append(op.dense(renamed.get(leaf, leaf), matrix))
        else:
            parts += [op.affine(taken, factor) for taken, factor in diagonals(renamed.get(leaf, leaf), matrix)]
    return reduce(op.add, parts)


def diagonals(x: Node, matrix: Array) -> list[tuple[Node, Array]]:
    """matrix @ x as a sum of elementwise products, as few as the fullest row allows."""
    order = np.argsort(matrix == 0, axis=1, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
    return [(op.take(x, columns), matrix[np.arange(len(matrix)), columns]) for columns in order.T]


def with_choices_outside(carriers: Carriers) -> tuple[Program, dict[Node, Node]]:
    """Turns a state's update a + k clip(b) into a choice of sums where a and b share terms; and says what became what.

    In anti-windup by back-calculation those terms cancel while nothing is clipped, which leaves a plain integrator.
    """
    entries = carriers.program.signal_entries
    sums = set[Node]()
    renamed = dict[Node, Node]()
    pending = [update for entry in entries.values() for update in entry.updates.values()]
    while pending:
        if (node := pending.pop()) in carriers.nodes and node not in sums:
            sums.add(node)
            is_sum = op.is_linear(node) and node.operation not in (op.TAKE, op.CONCAT)
            pending += () if is_sum else carriers.sources(node)

    def opened(form: Form, depth: int) -> Node | None:
        for choice, matrix in form.items() if depth else ():
            factors = matrix.diagonal()
            alike = matrix.shape[0] == choice.size and np.count_nonzero(matrix) == choice.size
            if not (choice in carriers.nodes and choice.operation in CHOICES and alike):
                continue
            rest = {leaf: other for leaf, other in form.items() if leaf is not choice}
            options = [carriers.form(option) for option in choice.operands[-2:]]
            forms = [rest | {leaf: rest.get(leaf, 0) + matrix @ m for leaf, m in option.items()} for option in options]
            inner = [opened(merged, depth - 1) for merged in forms]
            shared = any(leaf in rest and not op.is_constant(leaf) for option in options for leaf in option)
            if (shared or any(inner)) and (np.all(factors > 0) or np.all(factors < 0)):
                swapped = {op.MAXIMUM: op.MINIMUM, op.MINIMUM: op.MAXIMUM} if factors[0] < 0 else {}
                cases = [case or evaluated(merged, renamed) for case, merged in zip(inner, forms, strict=True)]
                condition = [renamed[operand] for operand in choice.operands[:-2]]
                return op.make(swapped.get(choice.operation, choice.operation), [*condition, *cases])
        return None

    def rule(old: Node, node: Node) -> Node:
        if old not in renamed:
            renamed[old] = (old in sums and old.operation is op.ADD and opened(carriers.form(old), MAX_NESTING)) or node
        return renamed[old]

    entries = {name: entry.rewritten(rule) for name, entry in entries.items()} if sums else {}
    return replace(carriers.program, entries={**carriers.program.entries, **entries}), renamed
