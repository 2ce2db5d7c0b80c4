"""How long a program's state remembers, and where it comes to rest: what a short run cannot show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..ir import operations as op
from ..ir.graph import Array, Interval, Node
from ..ir.integer_analysis import integer_nodes
from ..ir.interpreter import Evaluator
from ..ir.program import Program
from . import sampling

TIME_CONSTANTS = 6  # in which a stable state is taken to settle
MARGINAL = 1e-9  # a pole this near the unit circle is an integrator's
MAX_STATES = 512
POINTS = 12  # at which the step is linearised
REMEMBERED = 0.05  # of a change of state

State = Mapping[Node, Array]


class OperatingPoints(NamedTuple):
    inputs: Array
    state: State


@dataclass(frozen=True)
class Dynamics:
    horizon: int = sampling.HORIZON  # steps: enough for the slowest stable pole, as far as time allows
    periods: tuple[float, ...] = ()  # of the slow resonances, in steps
    lasting: Set[Node] = frozenset()  # states that outlast the horizon at some operating point
    adding: Set[Node] = frozenset()  # those that do at most points, and are not merely held there
    later: OperatingPoints | None = None  # where held inputs lead in the end, with integrators anywhere in range
    driven_ranges: Mapping[Node, Interval] = field(default_factory=dict)  # how far any inputs can drive a linear filter


def analyse_dynamics(
    program: Program, ends: OperatingPoints, seen: Mapping[Node, Interval], horizon: int, longest: int
) -> Dynamics:
    """From the ends of some runs of `horizon` steps. The horizon may grow up to `longest`."""
    integers = integer_nodes(program.entries.values())
    states = [s for s in program.step.updates if s.data.role == "state" and s not in integers]
    if not 0 < sum(s.size for s in states) <= MAX_STATES:
        return Dynamics(horizon)
    step = _Step(program, states, ends, seen)
    jacobians = step.jacobians(step.inputs, step.start)
    poles = np.linalg.eigvals(jacobians)
    decays = 1 - np.abs(poles)
    stable = np.median(decays.min(axis=1)) > -(MARGINAL**0.5)  # rounding splits a double pole by about that
    slowest = np.median(np.where(decays > MARGINAL, decays, 1).min(axis=1))
    needed = math.ceil(TIME_CONSTANTS / slowest) if stable else horizon
    tested = int(np.clip(needed, horizon, max(horizon, longest)))

    with np.errstate(all="ignore"):
        left = np.abs(np.linalg.matrix_power(jacobians * step.size / step.size[:, None], tested))
    remembers = ~(np.minimum(left.max(axis=1), left.max(axis=2)) < REMEMBERED)
    lasting = {s for s, elements in step.split(remembers).items() if elements.any()}
    moves = remembers & ~np.isclose(step.next_state(step.inputs, step.start), step.start, rtol=1e-14, atol=0)
    adding = {s for s, elements in step.split(moves).items() if elements.any(axis=1).mean() > 0.5}
    integrates = (np.abs(jacobians.diagonal(axis1=1, axis2=2) - 1) <= MARGINAL).any(axis=0) & remembers.any(axis=0)
    if not stable or (needed <= horizon and not integrates.any()):
        return Dynamics(horizon, (), lasting, adding)
    ringing = (np.abs(poles[0].imag) > decays[0]) & (decays[0] > MARGINAL) & (decays[0] * horizon < TIME_CONSTANTS)
    periods = tuple(np.unique(2 * np.pi / np.abs(np.angle(poles[0][ringing]))).tolist())
    driven_ranges = step.linear_ranges(jacobians, needed) if needed > horizon else {}
    return Dynamics(tested, periods, lasting, adding, step.equilibria(integrates), driven_ranges)


class _Step:
    """The step as a function of the real-valued states, side by side, at several operating points."""

    def __init__(
        self, program: Program, states: list[Node], ends: OperatingPoints, seen: Mapping[Node, Interval]
    ) -> None:
        inputs, state = ends
        self._evaluate = Evaluator(program.step)
        self._states = states
        self._box = program.step.box
        lanes = np.linspace(0, len(inputs) - 1, POINTS).astype(int)
        self._others = {s: np.broadcast_to(held, (len(inputs), s.size))[lanes] for s, held in state.items()}
        self.inputs, self.start = inputs[lanes], np.hstack([self._others[s] for s in states])
        # Runs end far out, where an integrator may well be held at its limit.
        self._initial = np.concatenate([s.data.initial for s in states])
        self.inputs[:2], self.start[:2] = [np.clip(0, *self._box), self._box.middle], self._initial
        self._range = Interval(*np.hstack([s.data.range or seen[s] for s in states]))
        self._declared = np.concatenate([np.full(s.size, bool(s.data.range)) for s in states])
        self.start[1] = self._range.middle
        self.size = np.where(self._range.radius > 0, self._range.radius, 1)

    def split(self, values: Array) -> dict[Node, Array]:
        return {s: values[..., span] for s, span in zip(self._states, op.spans(self._states), strict=True)}

    def next_state(self, inputs: Array, values: Array) -> Array:
        """For rows that are in one block for each operating point."""
        others = {s: np.repeat(held, len(values) // POINTS, axis=0) for s, held in self._others.items()}
        state = self._evaluate(inputs, others | self.split(values))[1]
        return np.nan_to_num(op.side_by_side([values[:, :0], *(state[s] for s in self._states)]))

    def jacobians(self, inputs: Array, values: Array) -> Array:
        """By forward differences toward the middle of the range, shaped [point, next state, state]."""
        count = values.shape[1]
        steps = 1e-4 * np.maximum(self.size, np.abs(values)) * np.where(values > self._range.middle, -1, 1)
        probes = values[:, None] + np.vstack([np.zeros(count), np.eye(count)]) * steps[:, None]
        moved = self.next_state(np.repeat(inputs, count + 1, axis=0), probes.reshape(-1, count)).reshape(probes.shape)
        return np.asarray(((moved[:, 1:] - moved[:, :1]) / steps[:, :, None]).swapaxes(1, 2))

    def equilibria(self, integrates: Array) -> OperatingPoints:
        """By Newton's method, which leaves integrators where they are. A point that finds none keeps its state."""
        inputs = np.vstack([self._box.low, self._box.high, self.inputs[2:]])
        anywhere = sampling.uniform_with_corners(self._range, POINTS, np.random.default_rng(0))
        values = start = np.where(integrates & self._declared, anywhere, self.start)
        scale = self.size[:, None]
        for _ in range(8):
            loop = (np.eye(values.shape[1]) - self.jacobians(inputs, values)) * self.size / scale
            left, gains, right = np.linalg.svd(loop)
            drift = left.swapaxes(1, 2) @ ((self.next_state(inputs, values) - values)[:, :, None] / scale)
            drift /= np.where(gains > MARGINAL, gains, np.inf)[..., None]
            move = self.size * (right.swapaxes(1, 2) @ drift)[..., 0] * ~integrates
            values = np.where(self._declared, np.clip(values + move, *self._range), values + move)
        found = np.all(np.abs(move) <= 1e-4 * np.maximum(self.size, np.abs(values)), axis=1)
        found &= np.abs(np.linalg.eigvals(self.jacobians(inputs, values))).max(axis=1) < 1 + MARGINAL**0.5
        kept = {s: held for s, held in self._others.items() if s.data.role == "state"}
        return OperatingPoints(inputs, kept | self.split(np.where(found[:, None], values, start)))

    def linear_ranges(self, jacobians: Array, settled: int) -> dict[Node, Interval]:
        """Takes each set of elements that obeys s' = A s + g, where g depends on the inputs and on earlier sets."""
        a = jacobians[0]
        rng = np.random.default_rng(0)
        varies = np.any(np.abs(jacobians - a) * self.size > 1e-7 * self.size[:, None], axis=0)
        varies |= np.diag((np.abs(a.diagonal() - 1) <= MARGINAL) & (np.count_nonzero(a, axis=1) == 1))
        bounds = np.array(self._range)
        left = ~self._declared
        while left.any():
            linear = (constant := left & ~varies[:, left].any(axis=1)).copy()
            for _ in a:
                linear &= ~a[:, left & ~linear].any(axis=1)
            block = a[np.ix_(linear, linear)]
            if linear.any() and np.abs(np.linalg.eigvals(block)).max() < 1 - MARGINAL:
                box = Interval(*np.hstack([self._box, np.where(linear, self._initial, bounds)]))
                points = sampling.thorough(box, [box.low.shape], 8 * POINTS - 4, rng)
                forcing = self.next_state(*np.hsplit(points, [len(self._box.low)])) - self._initial
                bounds[:, linear] = self._initial[linear] + _driven(block, forcing[:, linear].T, settled)
            left &= ~linear if linear.any() else constant
        return {s: Interval(*sides) for s, sides in self.split(bounds).items() if not s.data.range}


def _driven(a: Array, forcing: Array, steps: int) -> Array:
    """The least and greatest sums of A^k g, with the worst column as g for each k. Later k are sampled more thinly."""
    ends = np.zeros((2, len(a)))
    done = 0
    stride = 1
    while done < steps:
        jump = np.linalg.matrix_power(a, stride)
        for _ in range(256):
            ends += stride * np.array([forcing.min(axis=1), forcing.max(axis=1)])
            forcing = jump @ forcing
        done, stride = done + 256 * stride, 2 * stride + 5  # strides that no common period divides
    return ends
