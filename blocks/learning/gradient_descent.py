"""Backpropagation on the device: with momentum, and over a sliding window."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ...codegen import InputError, Interval, Turn, Value, concatenate, input, join, loop, substitute
from ..memory import learner_state
from ..plants.signals import spread
from .base import Learner
from .sample import Lesson, Steps

LARGEST_STEP = 0.25  # of a weight's prior deviation, in one update
MAX_WINDOW = 256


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

    def steps(self, lesson: Lesson) -> Steps:
        push = lesson.trusted_error * (lesson.gains() * self.rate * (1 - self.momentum))
        updates, steps = {}, []
        for k, gradient in enumerate(lesson.gradients(push)):
            velocity = learner_state(f"(velocity {k})", gradient.size, -LARGEST_STEP, LARGEST_STEP)
            steps.append(self.momentum * velocity + gradient)
            updates[velocity] = steps[-1]
        return Steps(steps, updates)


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
        if not 2 <= self.length <= MAX_WINDOW:
            raise InputError(f"a window of {self.length} samples is out of range. Use 2 to {MAX_WINDOW}.")

    @property
    def description(self) -> str:
        return f"backpropagation over a window of {self.length}"

    def steps(self, lesson: Lesson) -> Steps:
        # A row holds what the network was given, then the target, then the trust in it, which starts at zero.
        given, box = lesson.network.given, lesson.network.box
        outputs, gains = lesson.target.size, lesson.gains() * self.rate / self.length
        row = Interval(*np.hstack([box, lesson.network.reach, np.outer([0, 1], np.ones(outputs))]))
        empty = np.concatenate([row.middle[:-outputs], np.zeros(outputs)])
        older = self.length - 1
        low, high = np.tile(row, older)
        kept = learner_state("(window)", len(low), low, high, np.tile(empty, older))
        window = concatenate([join(given), lesson.target, lesson.trust, kept])
        # Derived before the window is put in, since the trust stored there depends on the weights too.
        seed = input("(seed)", outputs, low=-1, high=1)
        gradients = lesson.gradients(seed)

        def add_gradient(turn: Turn, totals: list[Value]) -> tuple[list[Value], list[Value]]:
            sample = turn.rows(window.reshape(self.length, -1))
            then = spread(sample[: -2 * outputs], given)
            (predicted,) = substitute([lesson.network.predicted], then)
            cotangent = (sample[-2 * outputs : -outputs] - predicted) * sample[-outputs:] * gains
            terms = substitute(gradients, then | {seed: cotangent})
            return [total + term for total, term in zip(totals, terms, strict=True)], []

        totals, _ = loop(self.length, add_gradient, [np.zeros(state.size) for state in lesson.network.weights])
        return Steps(totals, {kept: window[: kept.size]})


def _check_rate(rate: float) -> None:
    if not 0 < rate <= 16:
        raise InputError(f"a learning rate of {rate:g} is out of range. Use a positive figure, usually under 2.")
