"""Backpropagation on the device: with momentum, and over a sliding window."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ..codegen import InputError, Turn, Value, concatenate, input, loop
from ..codegen import operations as op
from ..codegen.calling import substituted
from ..codegen.derive import pull_back
from ..codegen.graph import Array, Interval, Node, schedule
from ..codegen.programs import Entry, Signal
from ..codegen.reference import Evaluator
from .learner import Learner, Lesson, learner_state

LARGEST_STEP = 0.25  # of a weight's prior deviation, in one update
LONGEST_WINDOW = 256


@dataclass(frozen=True, kw_only=True)
class Momentum(Learner):
    """rate: about the share of a typical sample's error that learning from it removes in the end.
    momentum: the share of each step that is carried into the next.
    """

    method: str = field(default="momentum", init=False)
    rate: float = 0.5
    momentum: float = 0.8

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        if not 0 <= self.momentum < 1:
            raise InputError(f"a momentum of {self.momentum:g} is out of range. Use a share from 0 to just under 1.")

    @property
    def description(self) -> str:
        return "backpropagation with momentum"

    def updates(self, lesson: Lesson) -> dict[Node, Node]:
        push = lesson.trusted_error * (_gains(lesson) * self.rate * (1 - self.momentum))
        updates, steps = {}, []
        for k, gradient in enumerate(_gradients(lesson, push)):
            largest = np.full(gradient.size, LARGEST_STEP)
            velocity = learner_state(f"(velocity {k})", Interval(-largest, largest), 0.0)
            steps.append((self.momentum * velocity + gradient).node)
            updates[velocity.node] = steps[-1]
        return updates | lesson.moved(steps)


@dataclass(frozen=True, kw_only=True)
class Window(Learner):
    """rate: about the share of a typical error that one update removes, if the whole window has that error.
    length: how many of the latest samples each update goes over.
    """

    method: str = field(default="window", init=False)
    rate: float = 1.0
    length: int = 32

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        if not 2 <= self.length <= LONGEST_WINDOW:
            raise InputError(f"a window of {self.length} samples is out of range. Use 2 to {LONGEST_WINDOW}.")

    @property
    def description(self) -> str:
        return f"backpropagation over a window of {self.length}"

    def updates(self, lesson: Lesson) -> dict[Node, Node]:
        # A row holds what the network was given, then the target, then the trust in it, which starts at zero.
        given, box = _given(lesson)
        outputs, gains = lesson.predicted.size, _gains(lesson) * self.rate / self.length
        row = Interval(*np.hstack([box, lesson.network.reach, np.outer([0, 1], np.ones(outputs))]))
        empty = np.concatenate([row.middle[:-outputs], np.zeros(outputs)])
        older = self.length - 1
        kept = learner_state("(window)", Interval(*np.tile(row, older)), np.tile(empty, older))
        window = concatenate([Value(op.concat(given), box.low.shape), lesson.target, lesson.trust, kept])
        # Derived before the window is put in, since the trust stored there depends on the weights too.
        seed = input("(seed)", outputs, low=-1, high=1)
        gradients = _gradients(lesson, seed)

        def add_gradient(turn: Turn, totals: list[Value]) -> tuple[list[Value], list[Value]]:
            sample = turn.rows(window.reshape(self.length, -1))
            then = {node: sample[span].node for node, span in zip(given, op.spans(given), strict=True)}
            predicted = Value(substituted([lesson.predicted.node], then)[0], (outputs,))
            push = (sample[-2 * outputs : -outputs] - predicted) * sample[-outputs:] * gains
            nodes = substituted([g.node for g in gradients], then | {seed.node: push.node})
            shares = [Value(node, g.shape) for node, g in zip(nodes, gradients, strict=True)]
            return [total + share for total, share in zip(totals, shares, strict=True)], []

        totals, _ = loop(self.length, add_gradient, [np.zeros(state.size) for state in lesson.network.weights])
        return {kept.node: window[: kept.size].node} | lesson.moved([total.node for total in totals])


def _check_rate(rate: float) -> None:
    if not 0 < rate <= 16:
        raise InputError(f"a learning rate of {rate:g} is out of range. Use a positive figure, usually under 2.")


def _gradients(lesson: Lesson, push: Value) -> list[Value]:
    """For each layer, with respect to its weights in units of their prior deviation."""
    network = lesson.network
    layers = zip(pull_back(lesson.predicted.node, push.node, network.weights), network.deviations, strict=True)
    return [Value(gradient, (gradient.size,)) * deviation for gradient, deviation in layers]


def _given(lesson: Lesson) -> tuple[list[Node], Interval]:
    """The inputs and the memory that a prediction is made from, and their ranges."""
    memory = [n for n in schedule([lesson.predicted.node]) if n.operation is op.VARIABLE and n.data.role == "state"]
    given = [*lesson.network.step.inputs, *memory]
    return given, Interval(*np.hstack([lesson.calibration.range_of(node) for node in given]))


def _gains(lesson: Lesson) -> Array:
    """For each output, the inverse of its gradient's mean square, which frees the rate of units and of size."""
    given, box = _given(lesson)
    points = np.random.default_rng(0).uniform(*box, (256, len(box.low)))
    factory = {state: state.data.initial[None] for state in lesson.network.weights}
    squares = []
    for unit in np.eye(lesson.predicted.size):
        push = Value(op.constant(unit), unit.shape)
        gradient = concatenate(_gradients(lesson, push)).node
        slopes = Evaluator(Entry(tuple(given), {Signal("", (gradient.size,), "output"): gradient}))(points, factory)[0]
        squares.append(np.mean(np.sum(slopes**2, axis=1)))
    return np.asarray(1 / np.where(np.array(squares) > 0, squares, np.inf))
