"""Finds the sums that feed a state back to itself, and splits each into that state and a small increment.

An integrator's increment can be far below one step of its state, and a slow filter magnifies each rounding by its time
constant. So the state is carried round its loop exactly, on one scale, and what an increment leaves over is kept.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace

import numpy as np

from ..ir import operations as op
from ..ir.graph import Array, Interval, Node, Operation
from ..ir.indexing import ROW
from ..ir.program import Program
from .linear_forms import Carriers, Form, diagonals, evaluated

NEAR_INTEGER = 1 / 32  # a factor further than this from an integer forgets its roundings within the default horizon
MIN_FRACTION = 1 / 64  # of a sum's range; a smaller term is part of the increment

Link = tuple[Node, Array, Node, Array]  # these elements of one node take those of another, on the same scale


def _sum_bounds(node: Node, increment: Interval, *terms: Interval) -> Interval:
    scaled = [term.times(Interval(factor, factor)) for factor, term in zip(node.data, terms, strict=True)]
    return Interval(*np.sum([increment, *scaled], axis=0))


# Its first operand is the increment, and its data holds an integer factor for each element of each other operand.
ACCUMULATE = Operation(
    "accumulate",
    lambda node, increment, *terms: sum((f * term for f, term in zip(node.data, terms, strict=True)), increment),
    _sum_bounds,
    lambda node, g: [g, *(op.affine(g, factor) for factor in node.data)],
)


@dataclass(frozen=True)
class Accumulation:
    program: Program
    renamed: Mapping[Node, Node] = field(default_factory=dict)  # what each node of the given program has become
    magnitudes: Mapping[Node, Array] = field(
        default_factory=dict
    )  # of each node in a loop: the size that its scale is for
    gain: int = 1  # the most that the integer factors of one sum add up to
    adding: Set[Node] = frozenset()  # the states that take in an increment


def with_accumulators(carriers: Carriers) -> Accumulation:
    program = carriers.program
    loops = _Loops(carriers)
    if not (adding := loops.adding_states()):
        return Accumulation(program)
    sizes = loops.sizes()
    renamed = dict[Node, Node]()
    magnitudes = dict[Node, Array]()

    def rule(old: Node, node: Node) -> Node:
        if old in loops.bases:
            node = _accumulator(loops.forms[old], loops.bases[old], renamed)
        elif old in sizes and old.operation is op.CONCAT:
            pieces = zip(old.operands, op.spans(old.operands), strict=True)
            node = op.concat([renamed[p] if p in sizes else placed(renamed[p], sizes[old][at]) for p, at in pieces])
        elif old in sizes and old.operation is op.MULTIPLY:
            mask, value = sorted(old.operands, key=sizes.__contains__)
            node = op.where(renamed[mask], renamed[value], op.constant(0, old.size))
        if old in sizes:
            magnitudes[node] = sizes[old]
        renamed[old] = node
        return node

    def placed(piece: Node, size: Array) -> Node:
        node = op.make(ACCUMULATE, [piece], data=np.zeros((0, piece.size)))
        magnitudes.update({} if op.is_constant(node) else {node: size})
        return node

    # Entries that share nodes are rewritten together, so that they still do.
    def once(old: Node, node: Node) -> Node:
        return renamed[old] if old in renamed else rule(old, node)

    entries = {name: entry if entry.adapts else entry.rewritten(once) for name, entry in program.entries.items()}
    gain = max(int(np.abs(np.hstack(list(base.values()))).sum(axis=1).max()) for base in loops.bases.values())
    return Accumulation(replace(program, entries=entries), renamed, magnitudes, gain, adding)


class _Loops:
    """The elements that pass a state's value back to it by integer factors, choices and moves alone."""

    def __init__(self, carriers: Carriers) -> None:
        self._carriers, self._limits = carriers, carriers.limits
        self.forms: dict[Node, Form] = {}
        fed = [pair for entry in carriers.program.signal_entries.values() for pair in entry.updates.items()]
        links = [_same(state, update) for state, update in fed if state in carriers.states and update in carriers.nodes]
        reached: set[Node] = set()
        for link in links:  # which grows
            if link[2] not in reached:
                reached.add(link[2])
                links += self._links_of(link[2])
        self._first = _numbered(links)
        cycle = self._cycle = _components(links, self._first, "strong")

        self.bases: dict[Node, Form] = {}
        looped: set[Node] = set()
        for node, rows, source, columns in links:
            closed = cycle[self._first[node] + rows] == cycle[self._first[source] + columns]
            looped |= {node, source} if closed.any() else set()
            if node in self.forms and closed.any():
                matrix = self.bases.setdefault(node, {}).setdefault(source, np.zeros((node.size, source.size)))
                matrix[rows[closed], columns[closed]] = self.forms[node][source][rows[closed], columns[closed]].round()
        self._links = [link for link in links if link[0] not in self.forms and {link[0], link[2]} <= looped]
        for node, base in self.bases.items():
            for source, matrix in base.items():
                rows, columns = np.nonzero(matrix)
                self._links.append((node, rows, source, columns))

    def _links_of(self, node: Node) -> Iterator[Link]:
        if node.operation is op.TAKE:
            yield node, np.arange(node.size), node.operands[0], node.data
        elif node.operation is ROW:
            every = np.arange(node.operands[0].size)
            yield node, every % node.size, node.operands[0], every
        elif node.operation is op.CONCAT:
            for piece, span in zip(node.operands, op.spans(node.operands), strict=True):
                if piece in self._carriers.nodes:
                    yield node, np.arange(span.start, span.stop), piece, np.arange(piece.size)
        elif not op.is_linear(node):
            yield from (
                _same(node, option) for option in self._carriers.sources(node) if option in self._carriers.nodes
            )
        else:
            self.forms[node] = self._carriers.form(node)
            for leaf, matrix in self.forms[node].items():
                if leaf in self._carriers.nodes:
                    large = self._limits(leaf).magnitude >= MIN_FRACTION * self._limits(node).magnitude[:, None]
                    near = (matrix.round() != 0) & (np.abs(matrix - matrix.round()) <= NEAR_INTEGER)
                    rows, columns = np.nonzero(near & large & (np.abs(matrix) < 8))
                    yield node, rows, leaf, columns

    def adding_states(self) -> set[Node]:
        """Those whose loops take in an increment. The others are only held."""
        adding = [
            self._cycle[self._first[node] + np.flatnonzero((matrix != base.get(leaf, 0)).any(axis=1))]
            for node, base in self.bases.items()
            for leaf, matrix in self.forms[node].items()
        ]
        states = self._carriers.states & set(self._first) if adding else set()
        return {s for s in states if np.isin(self._cycle[self._first[s] :][: s.size], np.concatenate(adding)).any()}

    def sizes(self) -> dict[Node, Array]:
        """For each element, the largest value that any element on its scale takes."""
        first = _numbered(self._links)
        group = _components(self._links, first, "weak")
        largest = np.zeros(len(group))
        np.maximum.at(largest, group, np.concatenate([self._limits(node).magnitude for node in first]))
        return {node: largest[group[start : start + node.size]] for node, start in first.items()}


def _same(node: Node, source: Node) -> Link:
    return node, np.arange(node.size), source, np.arange(node.size)


def _numbered(links: list[Link]) -> dict[Node, int]:
    """The number of each node's first element."""
    nodes = list(dict.fromkeys(node for link in links for node in link[::2]))
    return {node: span.start for node, span in zip(nodes, op.spans(nodes), strict=True)}


def _components(links: list[Link], first: Mapping[Node, int], connection: str) -> Array:
    if not links:
        return np.zeros(0, np.int64)
    from scipy.sparse import coo_array, csgraph  # slow to import, and needed only for state

    ends = np.hstack([[first[node] + rows, first[source] + columns] for node, rows, source, columns in links])
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=[sum(node.size for node in first)] * 2)
    return np.asarray(csgraph.connected_components(graph, connection=connection)[1])


def _accumulator(form: Form, base: Form, renamed: Mapping[Node, Node]) -> Node:
    values, factors = zip(
        *(term for leaf, matrix in base.items() for term in diagonals(renamed[leaf], matrix)), strict=True
    )
    increment = evaluated({leaf: matrix - base.get(leaf, 0) for leaf, matrix in form.items()}, renamed)
    return op.make(ACCUMULATE, [increment, *values], data=np.array(factors))
