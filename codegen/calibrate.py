"""Searches for the extremes of every value in a Program, from which its limits are settled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from . import operations as op
from . import sampling
from .curves import CURVE
from .derive import pull_back
from .errors import InputError
from .graph import Array, Interval, Node
from .limits import follows_operands, reading_weights, settle_limits, singularity
from .programs import LARGEST_MAGNITUDE, Entry, Program, Signal, variable
from .reference import Evaluator, Reference

LEARNED_SHARE = 0.25  # of the weights' bounds: all of them at their bounds at once would waste many bits
KEPT_SAMPLES = 768
EFFORT = 4e9  # multiply-adds for sampling, and again for the ascent

_SEARCHED_ROLES = ("state", "learner", "estimate")


def work_of(node: Node) -> int:
    """About how many multiply-adds a node costs."""
    products = node.operands[0].size if node.operation in (op.DENSE, op.LEARNED_DENSE) else 0
    return node.size * (20 + products) * repeats(node)


def work(entry: Entry) -> int:
    return sum(map(work_of, entry.nodes))


def repeats(node: Node) -> int:
    return math.prod(loop.count for loop in node.loops)


@dataclass
class Calibration:
    seen: dict[Node, Interval] = field(default_factory=dict)
    limits: dict[Node, Interval] = field(default_factory=dict)  # what each value is scaled for
    domains: dict[Node, Interval] = field(default_factory=dict)  # of each curve's argument
    samples: dict[Node, Array] = field(default_factory=dict)  # typical inputs of each dense layer
    extremes: dict[str, Array] = field(default_factory=dict)  # arguments that drive some value to an extreme

    def range_of(self, node: Node) -> Interval:
        """The limits, or for a node that was never run, the bounds that follow from its operands."""
        if node not in self.limits:
            assert node.operation.bounds
            self.limits[node] = node.operation.bounds(node, *map(self.range_of, node.operands))
        return self.limits[node]

    def observe(self, node: Node, values: Array) -> None:
        now = Interval(values.min(axis=0), values.max(axis=0))
        if not np.all(now.magnitude <= LARGEST_MAGNITUDE):
            if node.operation is CURVE and node.data.exponent is not None:
                raise singularity(node)
            raise InputError(
                f"{node.title} grows past {LARGEST_MAGNITUDE:g} inside the input ranges. Narrow the ranges, or give "
                "the state that diverges a range of its own."
            )
        self.seen[node] = now.hull(self.seen[node]) if node in self.seen else now


def calibrate(program: Program, horizon: int = sampling.HORIZON, recorded: Array | None = None) -> Calibration:
    """`recorded` holds rows of real inputs to `step`, which join the generated ones."""
    rng = np.random.default_rng(0)
    found = Calibration()
    if program.has_memory:
        _run_free(program, found, horizon, recorded, rng)
    # Runs show what a calibrated state leads to. A search over its whole box overshoots that, and needs less margin.
    in_runs = {} if any(state.data.range for state in program.states) else dict(found.seen)
    memory = {s: s.data.range or found.seen[s] for s in program.states if s.data.role in _SEARCHED_ROLES}
    proved = reading_weights(program)
    for name, entry in program.entries.items():
        search = _Search(_searchable(entry), memory, program.states, proved, found, rng)
        found.extremes[name] = search.run(recorded if name == "step" and not program.has_memory else None)
    found.limits, found.domains = settle_limits(program, found.seen, in_runs)
    return found


def _run_free(
    program: Program, found: Calibration, horizon: int, recorded: Array | None, rng: np.random.Generator
) -> None:
    lanes = int(np.clip(EFFORT / (horizon * work(program.step)), 24, 192))
    batches = [sampling.held_steps(program.step.box, lanes, horizon, rng)]
    if recorded is not None:
        batches.append(as_runs(recorded, horizon)[:, :lanes])
    for runs in batches:
        reference = Reference(program)
        for state, values in reference.state.items():
            found.observe(state, values)
        for name, arguments in sampling.free_run(program, runs, rng):
            reference.call(name, arguments, found.observe)
            for state in program.entries[name].updates:
                found.observe(state, reference.state[state])


def settled_states(program: Program, horizon: int) -> dict[Node, Interval]:
    """The range of each state that goes little further in two horizons than in one."""
    reference, history = Reference(program), []
    for arguments in sampling.held_steps(program.step.box, 24, 2 * horizon, np.random.default_rng(0)):
        reference.call("step", arguments)
        history.append({state: (held.min(axis=0), held.max(axis=0)) for state, held in reference.state.items()})
    settled = {}
    for state in program.states:
        ends = np.array([step[state] for step in history])
        early, whole = (np.abs(part - state.data.initial).max() for part in (ends[:horizon], ends))
        if whole <= min(1.3 * early, LARGEST_MAGNITUDE):
            settled[state] = Interval(ends.min(axis=(0, 1)), ends.max(axis=(0, 1)))
    return settled


def as_runs(rows: Array, horizon: int) -> Array:
    """A record cut into runs shaped [step, lane, element]; the last overlaps so that no row is left out."""
    length = min(horizon, len(rows))
    starts = np.minimum(np.arange(0, len(rows), length), len(rows) - length)
    return np.asarray(rows[starts + np.arange(length)[:, None]])


def _searchable(entry: Entry) -> Entry:
    """A filter is too slow to search through, and bounds its own results; search all that does not follow from it."""
    after: set[Node] = set()
    for node in entry.nodes:
        if node.operation.opaque or not after.isdisjoint(node.operands):
            after.add(node)
    ends = [*entry.roots, *(operand for node in entry.nodes if node in after for operand in node.operands)]
    before = [node for node in dict.fromkeys(ends) if node not in after and node.operation is not op.VARIABLE]
    return _computing(entry, before) if after else entry


def _computing(entry: Entry, nodes: Iterable[Node]) -> Entry:
    return replace(entry, outputs={Signal("", (node.size,), "output"): node for node in nodes}, updates={})


class _Search:
    """Looks for extremes over the arguments and the memory together."""

    def __init__(
        self,
        entry: Entry,
        memory: Mapping[Node, Interval],
        states: Sequence[Node],
        proved: Set[Node],
        found: Calibration,
        rng: np.random.Generator,
    ) -> None:
        self.found, self.rng = found, rng
        self.arguments = sum(node.size for node in entry.arguments)
        used = [node for node in memory if node in entry.nodes]
        self.learned = [node for node in states if node.data.role == "weights"]
        self.entry = Entry((*entry.arguments, *used), _computing(entry, entry.roots).outputs)
        sides = zip(entry.box, *(memory[node] for node in used), strict=True)
        self.box = Interval(*(np.concatenate(side) for side in sides))
        self.lanes = int(np.clip(EFFORT / work(self.entry), 256, 6000))
        self.chunk = int(np.clip(1e7 / sum(node.size for node in self.entry.nodes), 16, 1024))
        poles = [node.operands[0] for node in entry.nodes if node.operation is CURVE and node.data.exponent is not None]
        mixing = [node for node in entry.nodes if not follows_operands(node) and node.operation is not CURVE]
        candidates = dict.fromkeys([*poles, *(node for node in mixing if node not in proved), *entry.roots])
        fixed = (op.VARIABLE, op.CONSTANT, op.LOOP, op.CARRIED)
        self.watched = [node for node in candidates if node.operation not in fixed]
        self.has_poles = bool(poles)

    def run(self, recorded: Array | None) -> Array:
        points = sampling.thorough(self.box, [node.data.shape for node in self.entry.inputs], self.lanes, self.rng)
        if recorded is not None:
            points = np.vstack([points, self.rng.permutation(recorded)[: self.lanes]])
        self._keep_samples(self.rng.permutation(points)[: min(KEPT_SAMPLES, self.chunk)])
        corners = self._likely_corners(points)
        for k in range(8 if self.learned else 0):
            self._sweep(np.vstack([points[k::8], corners[:: 1 + len(corners) // 256]]), self._weights(LEARNED_SHARE))
        return np.vstack([corners, self._ascend(points)])[:, : self.arguments]

    def _weights(self, share: float = 0.0) -> dict[Node, Array]:
        return {
            node: (node.data.initial + share * node.data.range.radius * self.rng.uniform(-1, 1, node.size))[None]
            for node in self.learned
        }

    def _keep_samples(self, points: Array) -> None:
        fed = {node.operands[0] for node in self.entry.nodes if node.operation is op.DENSE}
        kept: dict[Node, list[Array]] = {node: [] for node in fed}

        def keep(node: Node, values: Array) -> None:
            if node in fed:
                kept[node].append(self.rng.permutation(values)[: 1 + KEPT_SAMPLES // repeats(node)])

        Evaluator(self.entry)(points, self._weights(), keep)
        self.found.samples.update({node: np.vstack(rows) for node, rows in kept.items()})

    def _sweep(self, points: Array, weights: Mapping[Node, Array]) -> Array:
        """Observe every value at the points; gives each watched element's covariance with each coordinate."""
        evaluate = Evaluator(self.entry)
        elements = sum(node.size for node in self.watched)
        chosen = np.sort(np.random.default_rng(0).permutation(elements)[: self.lanes // 4])
        picks = {
            node: chosen[(span.start <= chosen) & (chosen < span.stop)] - span.start
            for node, span in zip(self.watched, op.spans(self.watched), strict=True)
        }
        covariance = np.zeros((len(chosen), points.shape[1]))
        latest: dict[Node, Array] = {}

        def observe(node: Node, values: Array) -> None:
            self.found.observe(node, values)
            if node in picks:
                latest[node] = values[:, picks[node]]

        for start in range(0, len(points), self.chunk):
            batch = points[start : start + self.chunk]
            evaluate(batch, weights, observe)
            watched = op.side_by_side([batch[:, :0], *(latest[node] for node in self.watched)])
            covariance += (watched - watched.mean(axis=0)).T @ (batch - self.box.middle)
        return covariance

    def _likely_corners(self, points: Array) -> Array:
        """The corner that each value leans toward, and its opposite. Needing no derivative, it sees into loops."""
        rising = self._sweep(points, self._weights()) > 0
        corners = np.where(np.unique(np.vstack([rising, ~rising]), axis=0), self.box.high, self.box.low)
        self._sweep(corners, self._weights())
        return corners

    def _ascend(self, points: Array) -> Array:
        """Projected gradient ascent and descent on each watched element, with shrinking steps."""
        smooth: set[Node] = set()
        for node in self.entry.nodes:
            if not node.loops and (not node.operands or node.operation.pullback) and smooth.issuperset(node.operands):
                smooth.add(node)
        objective = op.concat([node for node in self.watched if node in smooth])
        if not objective.size:
            return points[:0]
        seed = variable(Signal("seed", (objective.size,), "input"))
        gradient = _computing(self.entry, pull_back(objective, seed, self.entry.inputs))
        slope = Evaluator(replace(gradient, inputs=(*self.entry.inputs, seed)))
        value = Evaluator(_computing(self.entry, [objective]))
        weights = self._weights()

        pool = points[: self.chunk]
        at_pool = np.broadcast_to(value(pool, weights)[0], (len(pool), objective.size))
        starts = np.concatenate([at_pool.argmax(axis=0), at_pool.argmin(axis=0)])
        if 8 * len(starts) <= self.lanes // 8:
            starts = np.concatenate([starts, self.rng.integers(len(pool), size=3 * len(starts))])
        goals = self.rng.permutation(len(starts))[: self.lanes // 4]
        steps = np.geomspace(1, 1e-7, 64) if self.has_poles else np.geomspace(1, 0.02, 12)
        reached = []
        for batch in np.array_split(goals, -(-len(goals) // self.chunk)):
            seeds = np.zeros((len(batch), objective.size))
            seeds[np.arange(len(batch)), batch % objective.size] = 1 - 2 * (batch // objective.size % 2)
            here = pool[starts[batch]]
            for step in steps:
                direction = np.sign(np.nan_to_num(slope(np.hstack([here, seeds]), weights)[0]))
                here = np.clip(here + step * self.box.radius * direction, *self.box)
            reached.append(here)
        self._sweep(np.vstack(reached), weights)
        return np.vstack(reached)
