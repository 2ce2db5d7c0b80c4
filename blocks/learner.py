"""What every learner shares: the `learn` entry, its target, and its defence against wild samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..codegen import InputError, Program, Value, clip, maximum, named
from ..codegen import operations as op
from ..codegen.calibrate import Calibration, calibrate
from ..codegen.entries import Entry, Signal, variable
from ..codegen.graph import Array, Interval, Node
from .candidate import Candidate
from .evidence import Evidence, Guard
from .learnable import Learnable, learnable_layers, make_learnable
from .lesson import Lesson, Steps
from .memory import learner_state

DEFAULT_NOISE = 0.002  # of the width of each output's range
FINEST_NOISE = 1e-6  # likewise; 32 bits resolve little more
WILD = 6.0  # times the recent mean error, which is 4.8 deviations of Gaussian noise
RECENT_SAMPLES = 16
FIRST_MEAN_ERROR = 1 / 32  # of the width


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

    def choose_layers(self, layers: list[Node], outputs: int) -> list[Node]:
        return layers

    def needs_evidence(self, network: Learnable) -> bool:
        """Whether noise could lead this learner astray."""
        return True

    @abstractmethod
    def steps(self, lesson: Lesson) -> Steps: ...


def with_learner(program: Program, learner: Learner, calibration: Calibration | None = None) -> Program:
    """Adds `learn`, which moves the weights that `step` uses toward a target for its outputs."""
    count = sum(signal.size for signal in program.step.outputs)
    layers = learner.choose_layers(learnable_layers(program, learner.layers), count)
    calibration = calibration or calibrate(program)
    network = make_learnable(program, calibration, layers)
    learn = learning_entry(network, calibration, learner, Guard())
    return replace(program, entries={**program.entries, "step": network.step, "learn": learn})


def learning_entry(network: Learnable, calibration: Calibration, learner: Learner, guard: Guard | None) -> Entry:
    """With a guard, the learner trains a candidate, and the weights in use move only on evidence of a change."""
    reach = network.reach
    noise = checked_noise(learner.noise, 2 * reach.radius)
    widths = np.maximum(2 * reach.radius, 2 * noise)
    target = Value(variable(Signal("(target)", reach.low.shape, "input", reach)), reach.low.shape)
    box = Interval(*np.hstack([node.data.range or calibration.range_of(node) for node in network.given]))

    evidence = candidate = None
    if guard and learner.needs_evidence(network):
        with named("evidence"):
            given = Value(op.concat(network.given), box.low.shape)
            position = (given - box.middle) / np.where(box.radius > 0, box.radius, np.inf)
            evidence = Evidence(position, (target - network.predicted) / widths, noise / widths, guard)
            candidate = Candidate(network, evidence)
    trained = candidate.network if candidate else network

    with named("update"):
        # Huber weighting. A lasting change raises the mean by a third with each sample, and so is soon believed.
        mean = learner_state("(mean error)", Interval(noise, widths), np.maximum(FIRST_MEAN_ERROR * widths, noise))
        error, limit = target - trained.predicted, WILD * mean
        trusted = clip(error, -limit, limit)
        trust = clip(limit / maximum(abs(error), limit), 0.0, 1.0)
        steps = learner.steps(Lesson(trained, box, target, noise, trust, trusted, evidence))
        changes, memory = candidate.vetted(steps, error / widths) if candidate else (network.changes(steps.layers), {})

        updates = steps.memory | memory
        updates |= {state: op.add(state, change.node) for state, change in zip(network.weights, changes, strict=True)}
        updates[mean.node] = maximum(mean + (abs(trusted) - mean) / RECENT_SAMPLES, noise).node
        learn = Entry(network.step.inputs, {}, updates, target.node, (abs(error) > limit).node)
    if candidate:
        learn = learn.rewritten(lambda old, new: candidate.weights.get(old, new))
    return on_master_weights(learn)


def on_master_weights(entry: Entry) -> Entry:
    """Learning works from the master weights, not from the rounded copy that `step` reads."""
    return entry.rewritten(lambda _, node: op.spelled_out(node) if node.operation is op.LEARNED_DENSE else node)


def checked_noise(given: Sequence[float] | float | None, widths: Array) -> Array:
    noise = np.ravel(DEFAULT_NOISE * widths if given is None else given)
    if len(noise) not in (1, len(widths)) or not np.all((noise > 0) & np.isfinite(noise)):
        raise InputError(f"the noise must be positive: one figure, or one for each of the {len(widths)} outputs.")
    return np.asarray(np.maximum(noise, FINEST_NOISE * widths))
