"""Learning for a fitted dynamic model: a linear correction to its outputs, outside its feedback loop.

A learner sees one step, but a weight inside the loop goes on acting for as long as the plant remembers, so moving
one overshoots. The correction's one-step derivative is its whole derivative, and it cannot unsettle the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import codegen as tt
from ...codegen import AdaptiveLayer, Calibration, Entry, InputError, Interval, Program, Value
from ..arguments import broadcast_setting
from .base import Learner, learning_entry
from .evidence import Guard

LAYER = "trim"
PRIOR = 10.0  # times the model's error; at the default drift, the EKF then remembers about a hundred samples
MIN_BOUND = 4.0  # prior deviations that a weight may move
MAX_FEATURE = 1.25  # of the trained range, beyond which the correction stops growing
# Undoing the correction converges while it scales the output by anything from near zero to 2.8.
UNDO_STEPS, UNDO_RELAXATION = 8, 0.7
SETTLING_TIMES, LONG_STREAK = 5, 2**14
WARMUP = 50  # calls, during which the copy that learning sees is primed too


@dataclass(frozen=True)
class OutputCorrection:
    """What a fit knows about its model.

    error: the RMSE of each output.
    low, high: the trained range of each output, then of each input.
    time_constant: of the slowest mode, in samples.
    """

    error: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    time_constant: float

    @classmethod
    def stored(cls, settings: Any) -> OutputCorrection:
        try:
            correction = cls(**settings)
            if correction.time_constant >= 1 and np.less(correction.low, correction.high).all():
                return correction
        except (TypeError, ValueError):
            pass
        raise InputError("the model's settings for learning are damaged. Fit it again.")


def with_output_correction(
    program: Program, correction: OutputCorrection, learner: Learner, calibration: Calibration
) -> Program:
    """Adds `learn` to a model with one input, one output and a `prime` that takes the input and the measured output.

    The correction weighs the outputs and the inputs, each as it is and through two lags. That spans a change of
    offset or of gain, and most of a change of speed.
    """
    step, prime = program.step, program.entries["prime"]
    ((signal, modelled),) = tt.outputs_of(step).items()
    inputs = tt.inputs_of(prime)
    output, command, measured = (value.reshape(-1) for value in (modelled, *inputs))
    count, width = output.size, output.size + command.size
    error = broadcast_setting(correction.error, (count,), "the model's error", "positive")
    trained = Interval(
        *(broadcast_setting(side, (width,), "the trained range") for side in (correction.low, correction.high))
    )

    # Weights are in prior deviations. Each may move its output by at least half of the trained range.
    unit = PRIOR * error
    bound = max(MIN_BOUND, 2 ** np.ceil(np.log2(np.max(trained.radius[:count] / unit))))
    layer = AdaptiveLayer(f"weights of {LAYER}", np.zeros((count, 3 * width + 1)), bound=bound)
    lags = tt.state("(lags)", (2, width), low=-MAX_FEATURE, high=MAX_FEATURE)
    lag_gains = np.minimum(1, np.array([[4.0], [1.0]]) / (correction.time_constant + 1))

    def scaled(output: Value) -> Value:
        return tt.clip((tt.concatenate([output, command]) - trained.middle) / trained.radius, -MAX_FEATURE, MAX_FEATURE)

    def gaps(output: Value) -> Value:
        return tt.stack([scaled(output) - lags[0], lags[0] - lags[1]])

    def corrected(output: Value, gaps: Value) -> Value:
        features = tt.concatenate([scaled(output), gaps.reshape(-1)])
        return output + unit * layer(features)

    def undo(_: tt.Turn, guess: list[Value]) -> tuple[list[Value], list[Value]]:
        residual = measured - corrected(guess[0], gaps(measured) * (np.arange(width) >= count))
        better = guess[0] + UNDO_RELAXATION * residual
        return [tt.clip(better, *measured.range)], []

    with tt.named(LAYER):
        now = calibration.extremes_of(modelled).hull(measured.range)
        output_range = signal.range.hull(now) if signal.range else now
        ahead = gaps(output)
        outputs = {replace(signal, range=output_range): corrected(output, ahead)}
        step = tt.entry(tt.inputs_of(step), outputs, tt.updates_of(step) | {lags: lags + lag_gains * ahead})

        # The observer needs the measurement as the factory model would give it. The lags follow the steady part of
        # that alone, since the exact inverse of a correction that has learned a delay is unstable.
        ((steady,), _) = tt.loop(UNDO_STEPS, undo, [measured])
        behind = gaps(steady)
        undone = steady + measured - corrected(steady, behind)
        updates = tt.updates_of(prime)
        updates = dict(zip(updates, tt.substitute(updates.values(), {measured: undone}), strict=True))
        prime = tt.entry(inputs, tt.outputs_of(prime), updates | {lags: lags + lag_gains * behind})

    step, prime, unobserved = _with_free_copy(step, prime)
    learner = replace(learner, noise=tuple(error) if learner.noise is None else learner.noise)
    # The correction is linear and its prior is narrow, so a whole transient is safe to learn from, and one win will do.
    settling = max(Guard.patience, round(SETTLING_TIMES * correction.time_constant))
    guard = Guard(burst=settling, patience=settling, streak=LONG_STREAK, whitening=0.0)
    learn = learning_entry(unobserved, [layer], learner, guard=guard)
    return replace(program, entries={**program.entries, "step": step, "prime": prime, "learn": learn})


def _with_free_copy(step: Entry, prime: Entry) -> tuple[Entry, Entry, Entry]:
    """Both entries with a copy of the state that runs free while `prime` is called, and the outputs from that copy.

    The observer hides a wrong correction, so a learner that saw the primed state would wander.
    """
    outputs, stepped, primed = tt.outputs_of(step), tt.updates_of(step), tt.updates_of(prime)
    copies = {state: tt.declare(replace(state.signal, name=f"(free {state.signal.name})")) for state in stepped}
    output, *free = tt.substitute([*outputs.values(), *stepped.values()], copies)
    calls = tt.state("(calls)", low=0, high=WARMUP)
    stepped[calls] = primed[calls] = tt.minimum(calls + 1, WARMUP)
    for (state, copy), next_state in zip(copies.items(), free, strict=True):
        stepped[copy], primed[copy] = stepped[state], tt.where(calls < WARMUP, primed[state], next_state)
    return (
        tt.entry(tt.inputs_of(step), outputs, stepped),
        tt.entry(tt.inputs_of(prime), tt.outputs_of(prime), primed),
        tt.entry(tt.inputs_of(step), dict.fromkeys(outputs, output)),
    )
