"""A tracking law with integral action, whose gains come from another Program: a network, say, or an ensemble."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ... import codegen as tt
from ...codegen import Array, InputError, Interval, Program, Value
from ..arguments import broadcast_setting, range_of
from ..memory import kept_within
from .reference_model import ReferenceModel

_TOLERANCE = 5e-3  # of the largest move, not of the command's span, since errors in moves add up


class Observation(NamedTuple):
    """What the law knows at one step."""

    measured: Value
    last_measured: Value
    applied: Value
    last_applied: Value
    goal: Value
    reference: Value
    reference_rate: Value

    def terms(self) -> list[Value]:
        """What the gains multiply. All are zero at rest on the goal, so no gains can leave a steady error."""
        return [
            self.reference - self.measured[: len(self.goal)],
            self.measured - self.last_measured,
            self.applied - self.last_applied,
            self.goal - self.reference,
            self.reference_rate,
        ]


@dataclass(frozen=True, eq=False)
class Tracker:
    """Moves each command by a weighted sum of `Observation.terms`, within its limits.

    measured: an input with the sensors. The first ones are tracked, as many as there are commands.
    applied: an input with the commands that are in force. Its range is their limits.
    reference: how the tracked signals should answer their goals. It also sets the sample time.
    rate_limit: how far a command may move in a second; one value, or one for each.
    """

    measured: Value
    applied: Value
    reference: ReferenceModel
    rate_limit: ArrayLike

    def __post_init__(self) -> None:
        range_of(self.measured, "measured signals", vector=False)
        range_of(self.applied, "applied commands", vector=False)
        if self.applied.size > self.measured.size:
            raise InputError(f"{self.applied.size} commands need as many measured signals to track.")
        broadcast_setting(self.rate_limit, self.applied.size, "the rate limit", "positive")

    @property
    def gains(self) -> int:
        """How many there are: a row for each command, with one for each term."""
        return self.applied.size * (self.measured.size + 4 * self.applied.size)

    @property
    def limits(self) -> Interval:
        return self.applied.range

    @property
    def largest_move(self) -> Array:
        return np.asarray(self.reference.sample_time * np.ravel(self.rate_limit))

    def law(self, gains: Value, observation: Observation) -> Value:
        """The next command."""
        move = tt.sum(gains.reshape(self.applied.size, -1) * tt.concatenate(observation.terms()), -1)
        return tt.clip(observation.applied + tt.clip(move, -self.largest_move, self.largest_move), *self.limits)

    def program(self, gains: Program) -> Program:
        """The inputs are `measured`, `applied`, the goals, and any inputs of `gains` that are not named like the first
        two. The outputs are `command`, and any that `gains` has after the gains themselves.

        The first step starts the reference from the measurement, so the law takes over without a bump.
        """
        count = self.applied.size
        sensors = self.measured.signal
        measured, applied = self.measured.reshape(-1), self.applied.reshape(-1)
        tracked = self.measured.range.at(slice(count))
        goal = tt.input("goal", count, low=tracked.low, high=tracked.high, units=sensors.units[:count])
        inputs = {value.signal.name: value for value in (self.measured, self.applied, goal)}
        given = [inputs.setdefault(value.signal.name, value) for value in tt.inputs_of(gains.step)]
        outputs, updates = tt.call(gains, given)
        weights = outputs.pop(next(iter(outputs)))
        if weights.size != self.gains:
            raise InputError(f"this tracker takes {self.gains} gains, but the first output has {weights.size}.")

        started = tt.state("started", low=0, high=1)
        last_measured = kept_within(f"last {sensors.name}", self.measured.range)
        last_applied = kept_within(f"last {self.applied.signal.name}", self.limits)
        reference, rate = tt.state("reference", count), tt.state("reference rate", count)
        with tt.named("tracker"):
            observation = Observation(
                measured,
                tt.where(started, last_measured, measured),
                applied,
                tt.where(started, last_applied, applied),
                goal,
                tt.where(started, reference, measured[:count]),
                rate,
            )
            command = self.law(weights, observation)
        with tt.named("reference model"):
            # As changes, so that it settles on the goal however its coefficients are rounded.
            change = (self.reference.transition[:, :2] - np.eye(2)) @ tt.stack([observation.reference - goal, rate])
        updates |= {started: tt.broadcast_to(1.0, ()), last_measured: measured, last_applied: applied}
        updates |= {reference: observation.reference + change[0], rate: rate + change[1]}
        units = {"command": self.applied.signal.units}
        program = tt.program(list(inputs.values()), {"command": command} | outputs, updates, units)
        tolerance = _TOLERANCE * float(np.min(np.minimum(self.largest_move / (2 * self.limits.radius), 1)))
        return replace(program, sample_time=self.reference.sample_time, tolerance=tolerance)
