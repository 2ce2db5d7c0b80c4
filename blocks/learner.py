"""What every learner shares: the `learn` entry, its target, and its defence against wild samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..codegen import InputError, Program, Value, clip, maximum, named
from ..codegen import operations as op
from ..codegen.calibrate import Calibration, calibrate
from ..codegen.graph import Array, Interval, Node
from ..codegen.programs import Entry, Signal, variable
from .learnable import Learnable, learnable_layers, make_learnable

DEFAULT_NOISE = 0.002  # of the width of each output's range
FINEST_NOISE = 1e-6  # likewise; 32 bits resolve little more
WILD = 6.0  # times the recent mean error, which is 4.8 deviations of Gaussian noise
RECENT_SAMPLES = 16
FIRST_MEAN_ERROR = 1 / 32  # of the width


@dataclass(frozen=True)
class Lesson:
    """One call's sample. Errors are the target less the prediction, in physical units."""

    network: Learnable
    calibration: Calibration  # of the network before it was made learnable
    predicted: Value
    target: Value
    noise: Array
    trust: Value  # one, or for a wild sample the share of its error that is believable
    trusted_error: Value

    def moved(self, steps: Sequence[Node]) -> dict[Node, Node]:
        """The next weights, from each layer's step in units of its prior deviation."""
        layers = zip(self.network.weights, self.network.deviations, steps, strict=True)
        return {weights: op.add(weights, op.affine(step, deviation)) for weights, deviation, step in layers}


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

    @abstractmethod
    def updates(self, lesson: Lesson) -> dict[Node, Node]:
        """The next weights, and the next value of any state that the learner keeps."""


def learner_state(name: str, reach: Interval, initial: Array | float) -> Value:
    """Memory that is saved and reset with the weights."""
    start = np.broadcast_to(initial, reach.low.shape).astype(np.float64)
    return Value(variable(Signal(name, start.shape, "learner", reach, initial=start)), start.shape)


def with_learner(program: Program, learner: Learner, calibration: Calibration | None = None) -> Program:
    """Adds `learn`, which moves the weights that `step` uses toward a target for its outputs."""
    count = sum(signal.size for signal in program.step.outputs)
    layers = learner.choose_layers(learnable_layers(program, learner.layers), count)
    calibration = calibration or calibrate(program)
    network = make_learnable(program, calibration, layers)
    learn = learning_entry(network, calibration, learner)
    return replace(program, entries={**program.entries, "step": network.step, "learn": learn})


def learning_entry(network: Learnable, calibration: Calibration, learner: Learner) -> Entry:
    reach, count = network.reach, len(network.reach.low)
    noise = checked_noise(learner.noise, 2 * reach.radius)
    target = Value(variable(Signal("(target)", (count,), "input", reach)), (count,))
    predicted = Value(op.concat(list(network.step.outputs.values())), (count,))

    with named("update"):
        # A lasting change raises the mean by a third with each sample, and so is soon believed.
        most = np.maximum(2 * reach.radius, 2 * noise)
        mean = learner_state("(mean error)", Interval(noise, most), np.maximum(FIRST_MEAN_ERROR * most, noise))
        error, limit = target - predicted, WILD * mean
        trusted = clip(error, -limit, limit)
        trust = clip(limit / maximum(abs(error), limit), 0.0, 1.0)
        following = maximum(mean + (abs(trusted) - mean) / RECENT_SAMPLES, noise)
        updates = learner.updates(Lesson(network, calibration, predicted, target, noise, trust, trusted))
        updates[mean.node] = following.node
        learn = Entry(network.step.inputs, {}, updates, target.node, (abs(error) > limit).node)
    return on_master_weights(learn)


def on_master_weights(entry: Entry) -> Entry:
    """Learning works from the master weights, not from the rounded copy that `step` reads."""
    return entry.rewritten(lambda _, node: op.spelled_out(node) if node.operation is op.LEARNED_DENSE else node)


def checked_noise(given: Sequence[float] | float | None, widths: Array) -> Array:
    noise = np.ravel(DEFAULT_NOISE * widths if given is None else given)
    if len(noise) not in (1, len(widths)) or not np.all((noise > 0) & np.isfinite(noise)):
        raise InputError(f"the noise must be positive: one figure, or one for each of the {len(widths)} outputs.")
    return np.asarray(np.maximum(noise, FINEST_NOISE * widths))
