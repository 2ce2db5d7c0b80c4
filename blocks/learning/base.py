"""What every learner shares: the `learn` entry, its target, and its defence against outliers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ... import codegen as tt
from ...codegen import AdaptiveLayer, Array, Calibration, Entry, InputError, Interval, Program, Value
from ..memory import learner_state
from .candidate import Candidate
from .evidence import Evidence, Guard
from .sample import Sample, Steps
from .trainable import Learnable

DEFAULT_NOISE = 0.002  # of the width of each output's range
MIN_NOISE = 1e-6  # likewise; 32 bits resolve little more
OUTLIER_FACTOR = 6.0  # times the recent mean error, which is 4.8 deviations of Gaussian noise
RECENT_SAMPLES = 16
INITIAL_MEAN_ERROR = 1 / 32  # of the width
DEFAULT_GUARD = Guard()


@dataclass(frozen=True, kw_only=True)
class Learner(ABC):
    """noise: the standard deviation of the targets' error, in physical units, for all outputs or for each.
    layers: the names of the layers that learn; by default, all that fit.
    """

    noise: Sequence[float] | float | None = None
    layers: Sequence[str] = ()

    @property
    @abstractmethod
    def description(self) -> str: ...

    def frozen_layers(self, shapes: Sequence[tuple[int, int]], outputs: int) -> int:
        """How many of the first layers, whose weights have these shapes, do not learn."""
        return 0

    def needs_evidence(self, network: Learnable) -> bool:
        """Whether noise could lead this learner astray."""
        return True

    @abstractmethod
    def steps(self, sample: Sample) -> Steps: ...


def with_learner(program: Program, learner: Learner, calibration: Calibration | None = None) -> Program:
    """Adds `learn`, which moves the weights that `step` uses toward a target for its outputs."""
    count = sum(signal.size for signal in program.step.outputs)
    calibration = calibration or tt.calibrate(program)
    step, layers = tt.make_adaptive(program, calibration, learner.layers, partial(learner.frozen_layers, outputs=count))
    learn = learning_entry(step, layers, learner, calibration=calibration)
    return replace(program, entries={**program.entries, "step": step, "learn": learn})


def learning_entry(
    step: Entry,
    layers: Sequence[AdaptiveLayer],
    learner: Learner,
    *,
    guard: Guard | None = DEFAULT_GUARD,
    calibration: Calibration | None = None,
) -> Entry:
    """An entry that takes the inputs of `step` and a target for its outputs, and trains these layers toward it.

    With a guard, the learner trains a candidate, and the weights in use move only on evidence of a change.
    The calibration serves for states that declare no range.
    """
    inputs = tt.inputs_of(step)
    outputs = tt.outputs_of(step)
    weights = [layer.weights for layer in layers]
    if unbounded := [signal.name for signal in outputs if not signal.range]:
        raise InputError(f"learning needs to know how far '{unbounded[0]}' may move. Give it a range with output().")
    if not weights or not set(weights) <= set(tt.variables_of(outputs.values())):
        raise InputError("learning needs one or more adaptive layers, and the outputs must depend on each of them.")
    output_range = Interval(*np.hstack([signal.range for signal in outputs if signal.range]))
    target = tt.input("(target)", len(output_range.low), low=output_range.low, high=output_range.high)
    network = Learnable(inputs, tt.join(outputs.values()), output_range, layers, weights, calibration)
    updates, outlier = learning_updates(network, target, learner, guard)
    return tt.entry(inputs, updates=updates, target=target, outlier=outlier)


def learning_updates(
    network: Learnable, target: Value, learner: Learner, guard: Guard | None
) -> tuple[dict[Value, Value], Value]:
    """The next weights and memory, and for each output whether the sample is an outlier."""
    output_range = network.output_range
    noise = checked_noise(learner.noise, 2 * output_range.radius)
    widths = np.maximum(2 * output_range.radius, 2 * noise)

    evidence = candidate = None
    if guard and learner.needs_evidence(network):
        with tt.named("forward pass"):
            residual = (target - network.predicted) / widths
        with tt.named("evidence"):
            box = network.box
            position = (tt.join(network.given) - box.middle) / np.where(box.radius > 0, box.radius, np.inf)
            evidence = Evidence(position, residual, noise / widths, guard)
        with tt.named("candidate forward pass"):
            candidate = Candidate(network, evidence)
    trained = candidate.network if candidate else network

    with tt.named("candidate forward pass" if candidate else "forward pass"):
        error = target - trained.predicted
        residual = error / widths
    with tt.named("outlier weighting"):
        # Huber weighting. A lasting change raises the mean by a third with each sample, and so is soon believed.
        mean_error = learner_state(
            "(mean error)", len(noise), noise, widths, np.maximum(INITIAL_MEAN_ERROR * widths, noise)
        )
        threshold = OUTLIER_FACTOR * mean_error
        clipped = tt.clip(error, -threshold, threshold)
        huber_weight = tt.clip(threshold / tt.maximum(abs(error), threshold), 0.0, 1.0)
    with tt.named("gradient"):
        steps = learner.steps(Sample(trained, target, noise, huber_weight, clipped, evidence))
    with tt.named("weight update"):
        changes, memory = candidate.vetted(steps, residual) if candidate else (network.changes(steps.layers), {})

        updates = steps.memory | memory
        updates[mean_error] = tt.maximum(mean_error + (abs(clipped) - mean_error) / RECENT_SAMPLES, noise)
        updates |= {state: state.reshape(-1) + change for state, change in zip(network.weights, changes, strict=True)}
        outlier = abs(error) > threshold
    results = tt.substitute([*updates.values(), outlier], candidate.weights if candidate else {})
    *next_states, outlier = tt.on_master_weights(results)
    return dict(zip(updates, next_states, strict=True)), outlier


def checked_noise(given: Sequence[float] | float | None, widths: Array) -> Array:
    noise = np.ravel(DEFAULT_NOISE * widths if given is None else given)
    if len(noise) not in (1, len(widths)) or not np.all((noise > 0) & np.isfinite(noise)):
        raise InputError(f"the noise must be positive: one value, or one for each of the {len(widths)} outputs.")
    return np.asarray(np.maximum(noise, MIN_NOISE * widths))
