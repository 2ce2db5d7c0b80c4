"""Backpropagation on the device: with momentum, and over a sliding window."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ...codegen import InputError, Interval, Turn, Value, concatenate, input, join, loop, substitute
from ..memory import learner_state
from ..plants.signals import spread
from .base import Learner
from .sample import Sample, Steps

MAX_STEP = 0.25  # of a weight's prior deviation, in one update
MAX_WINDOW = 256


@dataclass(frozen=True, kw_only=True)
class Momentum(Learner):
    """rate: about the fraction of a typical sample's error that learning from it removes in the end.
    momentum: the fraction of each step that is carried into the next.
    """

    method: str = field(default="momentum", init=False)
    rate: float = 0.5
    momentum: float = 0.8

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        if not 0 <= self.momentum < 1:
            raise InputError(f"a momentum of {self.momentum:g} is out of range. Use a fraction from 0 to just under 1.")

    @property
    def description(self) -> str:
        return "backpropagation with momentum"

    def steps(self, sample: Sample) -> Steps:
        cotangent = sample.clipped_residual * (sample.gains() * self.rate * (1 - self.momentum))
        updates, steps = {}, []
        for k, gradient in enumerate(sample.gradients(cotangent)):
            velocity = learner_state(f"(velocity {k})", gradient.size, -MAX_STEP, MAX_STEP)
            steps.append(self.momentum * velocity + gradient)
            updates[velocity] = steps[-1]
        return Steps(steps, updates)


@dataclass(frozen=True, kw_only=True)
class Window(Learner):
    """rate: about the fraction of a typical error that one update removes, if the whole window has that error.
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

    def steps(self, sample: Sample) -> Steps:
        # A row holds what the network was given, then the target, then its Huber weight, which starts at zero.
        given, box = sample.network.given, sample.network.box
        outputs = sample.target.size
        gains = sample.gains() * self.rate / self.length
        row = Interval(*np.hstack([box, sample.network.output_range, np.outer([0, 1], np.ones(outputs))]))
        empty = np.concatenate([row.middle[:-outputs], np.zeros(outputs)])
        older = self.length - 1
        low, high = np.tile(row, older)
        kept = learner_state("(window)", len(low), low, high, np.tile(empty, older))
        window = concatenate([join(given), sample.target, sample.huber_weight, kept])
        # Derived before the window is put in, since the Huber weight stored there depends on the weights too.
        seed = input("(seed)", outputs, low=-1, high=1)
        gradients = sample.gradients(seed)

        def add_gradient(iteration: Turn, totals: list[Value]) -> tuple[list[Value], list[Value]]:
            past = iteration.rows(window.reshape(self.length, -1))
            past_inputs = spread(past[: -2 * outputs], given)
            (predicted,) = substitute([sample.network.predicted], past_inputs)
            cotangent = (past[-2 * outputs : -outputs] - predicted) * past[-outputs:] * gains
            terms = substitute(gradients, past_inputs | {seed: cotangent})
            return [total + term for total, term in zip(totals, terms, strict=True)], []

        totals, _ = loop(self.length, add_gradient, [np.zeros(state.size) for state in sample.network.weights])
        return Steps(totals, {kept: window[: kept.size]})


def _check_rate(rate: float) -> None:
    if not 0 < rate <= 16:
        raise InputError(f"a learning rate of {rate:g} is out of range. Use a positive number, usually under 2.")
