"""What a controller is asked to do, and what it pays for."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import qmc

from ....blocks.arguments import broadcast_setting
from ....blocks.control.tracker import Tracker
from ....codegen import InputError
from ....codegen.ir.graph import Array

LEVELS = 15
_SETTLING = 7.5  # radians of the reference model's frequency in an episode
_TAIL, _TAIL_WEIGHT = 0.25, 20.0  # what is left at the end would stay, so it counts for more
_MIN_STEP = 0.25  # of the largest


class Episodes(NamedTuple):
    """Each starts at rest on one of the task's levels, and is given one goal and one disturbance."""

    level: NDArray[np.int_]
    goal: Array  # [episode, command]
    disturbance: Array  # [episode, command]
    noise: Array  # [step, episode, sensor]
    reference: Array  # [step and one more, value or rate, episode, command]
    weight: Array  # of each step's residuals


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """Steps of the goal between `low` and `high`. Values are physical, for all elements or for each.

    The cost is the mean of (tracked - reference)^2 + effort * (change of command in a sample)^2, with more weight on
    the end of each episode.

    step: the largest step, at most half the distance from `low` to `high`.
    noise: the standard deviation of each sensor's noise.
    disturbance: the largest offset that appears on a command as an episode starts.
    """

    tracker: Tracker
    low: ArrayLike
    high: ArrayLike
    step: ArrayLike
    effort: ArrayLike
    noise: ArrayLike = 0.0
    disturbance: ArrayLike = 0.0

    def __post_init__(self) -> None:
        commands, sensors = self.tracker.applied.size, self.tracker.measured.size
        for name in "low", "high", "step", "effort", "noise", "disturbance":
            broadcast_setting(getattr(self, name), sensors if name == "noise" else commands, f"the task's '{name}'")
        low, high = self.levels[[0, -1]]
        step = np.ravel(self.step)
        sensed = self.tracker.measured.range
        if not np.all((step > 0) & (step <= (high - low) / 2)):
            raise InputError("the task's step must be above zero, and at most half the way from 'low' up to 'high'.")
        if np.any((low < sensed.low[:commands]) | (high > sensed.high[:commands])):
            raise InputError("the task's goals leave the range of the measured signals. Widen that range.")
        if np.min(self.effort) <= 0:
            raise InputError("the task's effort must be above zero, or the gains grow without bound.")

    @property
    def levels(self) -> Array:
        """Even values of the tracked signals, [level, command]."""
        return np.asarray(
            np.linspace(np.ravel(self.low), np.ravel(self.high), LEVELS) + np.zeros(self.tracker.applied.size)
        )

    def episodes(self, count: int, rng: np.random.Generator) -> Episodes:
        """Spread evenly over starts, steps and disturbances."""
        model, commands = self.tracker.reference, self.tracker.applied.size
        fractions = qmc.LatinHypercube(1 + 2 * commands, optimization="random-cd", seed=rng).random(count)
        steps, offsets = np.split(2 * fractions[:, 1:] - 1, 2, axis=1)
        step = np.sign(steps) * np.ravel(self.step) * (_MIN_STEP + (1 - _MIN_STEP) * np.abs(steps))
        low, high = self.levels[[0, -1]]

        def moved(points: Array) -> Array:
            beyond = (points + step < low) | (points + step > high)
            return np.asarray(points + np.where(beyond, -step, step))

        # The first goal reaches both ends, so that no stretch is left where a network need not settle.
        ends = np.linspace(low, high, count)[fractions[:, 0].argsort().argsort()]
        level = np.abs(moved(ends)[:, :1] - self.levels[:, 0]).argmin(axis=1)
        start = self.levels[level]
        goal = np.hstack([ends[:, :1], moved(start)[:, 1:]])
        reference = [np.array([start, 0 * start])]
        for _ in range(round(_SETTLING / (model.frequency * model.sample_time))):
            reference.append(np.tensordot(model.transition, [*reference[-1], goal], 1))
        noise = np.ravel(self.noise) * rng.standard_normal((len(reference) - 1, count, self.tracker.measured.size))
        weight = np.where(np.arange(len(noise)) < (1 - _TAIL) * len(noise), 1, np.sqrt(_TAIL_WEIGHT))
        return Episodes(level, goal, offsets * np.ravel(self.disturbance), noise, np.array(reference), weight)

    def residuals(self, errors: Array, command_changes: Array) -> Array:
        """Side by side on the last axis. The cost is the mean of their sum of squares."""
        return np.concatenate([errors, np.sqrt(np.ravel(self.effort)) * command_changes], axis=-1)
