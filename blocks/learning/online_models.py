"""Models of a plant with many inputs that learn on the device.

Each is a Program whose `step` takes the measured outputs and the commands and predicts the outputs a sample later,
and whose `learn` takes the same with what was then measured.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ... import codegen as tt
from ...codegen import AdaptiveLayer, Entry, InputError, Interval, Program, Value
from ..arguments import broadcast_setting, range_of
from .base import Learner, checked_noise, learning_entry, with_learner
from .rls import LeastSquares

SOFT_ROOT = 1 / 64  # of full power: below it an amplitude is a straight line, so that its slope stays finite
MAX_COVARIANCES = 1536  # 6 kB


@dataclass(frozen=True, kw_only=True)
class GrayBox:
    """What is known before learning, and how to learn. Values are physical, for all elements or for each.

    gain: a guess of how far an output moves in one sample for a unit of a command, shaped [output, command].
    decay: a guess of the fraction of its distance from `rest` that an output loses in one sample.
    rest: where the outputs settle with every command at zero.
    noise: the standard deviation of each sensor's noise, and of what the model cannot fit.
    doubt: the standard deviation of the guesses, as a fraction of them. Learning stays within four of these.
    drift: how far each parameter may wander in one sample, as a fraction of that deviation.
    smoothing: the pole of a low-pass filter on both sides of the regression; zero is plain least squares.
    """

    gain: ArrayLike
    decay: ArrayLike
    noise: Sequence[float] | float
    rest: ArrayLike = 0.0
    doubt: float = 0.4
    drift: float = 0.005
    smoothing: float = 0.8


def linear_model(outputs: Value, commands: Value, settings: GrayBox) -> Program:
    """y' - rest = A (y - rest) + B u + c, learned by recursive least squares. Both arguments are made by input()."""
    return _gray_box(outputs, commands, settings, None)


def quadratic_model(outputs: Value, commands: Value, settings: GrayBox, coupling: float = 0.1) -> Program:
    """The linear model with v' Phi v in place of B u, for sources whose amplitudes v = sqrt(u) interfere.

    coupling: the standard deviation of each pair's term before learning, as a fraction of one source's gain.
    """
    low, high = range_of(commands, "commands")
    if commands.size < 2 or np.any(low < 0) or not 0 < coupling < np.inf:
        raise InputError(
            "a quadratic model needs two or more commands that cannot be negative, and a positive coupling."
        )
    fractions = commands / high
    amplitudes = tt.minimum(tt.sqrt(tt.maximum(fractions, SOFT_ROOT)), fractions / np.sqrt(SOFT_ROOT))
    first, second = np.triu_indices(commands.size, 1)
    # These span the same models as the products do, but vanish at equal powers. They then say little about B,
    # so little is lost where the covariance between the two is not kept.
    return _gray_box(outputs, commands, settings, coupling / 2 * (amplitudes[first] - amplitudes[second]) ** 2)


def neural_model(
    outputs: Value, commands: Value, learner: Learner, *, change: ArrayLike, units: int = 4, seed: int = 0
) -> Program:
    """y' = y + a tanh network of y and u with a linear bypass, which starts from random weights.

    change: about the most that each output moves in one sample.
    """
    box = Interval(*np.hstack([range_of(outputs, "outputs"), range_of(commands, "commands")]))
    if units < 1:
        raise InputError(f"a neural model needs at least one hidden unit, not {units}.")
    rng = np.random.default_rng(seed)
    given = (tt.concatenate([outputs, commands]) - box.middle) / box.radius
    with tt.named("hidden"):
        hidden = tt.tanh(given @ rng.normal(0, given.size**-0.5, (given.size, units)))
    with tt.named("change"):
        weights = rng.uniform(-1, 1, (units + given.size, outputs.size))
        weights *= broadcast_setting(change, outputs.shape, "the change", "positive") / np.abs(weights).sum(axis=0)
        predicted_outputs = outputs + tt.concatenate([hidden, given]) @ weights
    return with_learner(Program({"step": _step(outputs, commands, predicted_outputs)}), learner)


def _step(outputs: Value, commands: Value, predicted_outputs: Value) -> Entry:
    signal = outputs.signal
    predicted = replace(signal, name=f"next {signal.name}", role="output")
    return tt.entry([outputs, commands], {predicted: predicted_outputs})


def _gray_box(outputs: Value, commands: Value, settings: GrayBox, pairs: Value | None) -> Program:
    """`pairs` are further regressors, as fractions of what one command can do."""
    count = outputs.size
    swing = 2 * range_of(commands, "commands").radius
    noise = checked_noise(settings.noise, 2 * range_of(outputs, "outputs").radius)
    gain = broadcast_setting(settings.gain, (count, commands.size), "the gain") / noise[:, None]
    decay = broadcast_setting(settings.decay, (count,), "the decay", "positive")
    if not (np.abs(gain).max(axis=0).all() and np.all(decay <= 1) and 0 < settings.doubt < np.inf):
        raise InputError(
            "a gray box needs a gain on some output for each command, decays up to 1 and a positive doubt."
        )

    # Each column has one prior deviation, in units of the outputs' noise, since the rows share a covariance.
    guess = np.hstack([-np.diag(decay / noise), gain])
    deviations = settings.doubt * np.abs(guess).max(axis=0) / np.repeat([np.sqrt(count), 1], [count, commands.size])
    strongest = float(np.max(np.abs(gain) * swing))  # also the prior deviation of the offset
    rest = broadcast_setting(settings.rest, (count,), "the rest")
    features = tt.concatenate([outputs - rest, commands]) * (deviations / strongest)
    features = features if pairs is None else tt.concatenate([pairs, features])
    extra = features.size - len(deviations)
    initial = np.pad(guess / deviations, [(0, 0), (extra, 1)])

    layer = AdaptiveLayer("weights of gray box", initial)
    with tt.named("gray box"):
        step = _step(outputs, commands, outputs + layer(features) * (strongest * noise))

    learner = LeastSquares(
        noise=settings.noise,
        regressors=strongest * tt.concatenate([features, [1.0]]),
        blocks=_blocks(extra, len(deviations) + 1),
        drift=settings.drift,
        smoothing=settings.smoothing,
    )
    return Program({"step": step, "learn": learning_entry(step, [layer], learner, guard=None)})


def _blocks(pairs: int, linear: int) -> tuple[int, ...]:
    """All correlations if they fit; otherwise those of the linear terms, and of the pairs in groups."""
    if not pairs or _covariances((pairs + linear,)) <= MAX_COVARIANCES:
        return (pairs + linear,)
    for groups in range(1, pairs + 1):
        blocks = (*(len(group) for group in np.array_split(range(pairs), groups)), linear)
        if _covariances(blocks) <= MAX_COVARIANCES:
            break
    return blocks


def _covariances(blocks: Sequence[int]) -> int:
    return sum(math.comb(size + 1, 2) for size in blocks)
