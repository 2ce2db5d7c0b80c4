"""A tracking law with integral action, whose gains come from another Program: a network, say, or an ensemble."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import codegen as tt
from ..codegen import InputError, Program, Value
from ..codegen.entries import Signal
from ..codegen.graph import Array, Interval
from .memory import kept_within
from .reference_model import ReferenceModel

_TOLERANCE = 5e-3  # of the largest move, not of the command's span, since errors in moves add up


class Seen(NamedTuple):
    """What the law knows at one step, as Values or as arrays with the elements on the first axis."""

    measured: Any
    last_measured: Any
    applied: Any
    last_applied: Any
    goal: Any
    reference: Any
    reference_rate: Any

    def terms(self) -> list[Any]:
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
    """Moves each command by a weighted sum of `Seen.terms`, within its limits.

    measured: an input with the sensors. The first ones are tracked, as many as there are commands.
    applied: an input with the commands that are in force. Its range is their limits.
    reference: how the tracked signals should answer their goals. It also sets the sample time.
    rate_limit: how far a command may move in a second; one figure, or one for each.
    """

    measured: Value
    applied: Value
    reference: ReferenceModel
    rate_limit: ArrayLike

    def __post_init__(self) -> None:
        input_range(self.measured, "measured")
        input_range(self.applied, "applied")
        if self.applied.size > self.measured.size:
            raise InputError(f"{self.applied.size} commands need as many measured signals to track.")
        rates = np.ravel(self.rate_limit)
        if len(rates) not in (1, self.applied.size) or not np.all((rates > 0) & np.isfinite(rates)):
            raise InputError(f"the rate limit must be positive: one figure, or one for each of {self.applied.size}.")

    @property
    def gains(self) -> int:
        """How many there are: a row for each command, with one for each term."""
        return self.applied.size * (self.measured.size + 4 * self.applied.size)

    @property
    def limits(self) -> Interval:
        return input_range(self.applied, "applied")

    @property
    def largest_move(self) -> Array:
        return np.asarray(self.reference.sample_time * np.ravel(self.rate_limit))

    def program(self, gains: Program) -> Program:
        """The inputs are `measured`, `applied`, the goals, and any inputs of `gains` that are not named like the first
        two. The outputs are `command`, and any that `gains` has after the gains themselves.

        The first step starts the reference from the measurement, so the law takes over without a bump.
        """
        count, sensors = self.applied.size, self.measured.node.data
        measured, applied = self.measured.reshape(-1), self.applied.reshape(-1)
        tracked = sensors.range.at(slice(count))
        goal = tt.input("goal", count, low=tracked.low, high=tracked.high, units=sensors.units[:count])
        inputs = {value.node.data.name: value for value in (self.measured, self.applied, goal)}
        given = [inputs.setdefault(node.data.name, Value(node, node.data.shape)) for node in gains.step.inputs]
        outputs, updates = tt.call(gains, given)
        weights = outputs.pop(next(iter(outputs)))
        if weights.size != self.gains:
            raise InputError(f"this tracker takes {self.gains} gains, but the first output has {weights.size}.")

        started = tt.state("started", low=0, high=1)
        last_measured = kept_within(f"last {sensors.name}", sensors.range)
        last_applied = kept_within(f"last {self.applied.node.data.name}", self.limits)
        reference, rate = tt.state("reference", count), tt.state("reference rate", count)
        with tt.named("tracker"):
            seen = Seen(
                measured,
                tt.where(started, last_measured, measured),
                applied,
                tt.where(started, last_applied, applied),
                goal,
                tt.where(started, reference, measured[:count]),
                rate,
            )
            move = tt.sum(weights.reshape(count, -1) * tt.concatenate(seen.terms()), -1)
            command = tt.clip(applied + tt.clip(move, -self.largest_move, self.largest_move), *self.limits)
        with tt.named("reference model"):
            # As changes, so that it settles on the goal however its coefficients are rounded.
            change = (self.reference.transition[:, :2] - np.eye(2)) @ tt.stack([seen.reference - goal, rate])
        updates |= {started: tt.broadcast_to(1.0, ()), last_measured: measured, last_applied: applied}
        updates |= {reference: seen.reference + change[0], rate: rate + change[1]}
        units = {"command": self.applied.node.data.units}
        program = tt.program(list(inputs.values()), {"command": command} | outputs, updates, units)
        tolerance = _TOLERANCE * float(np.min(np.minimum(self.largest_move / (2 * self.limits.radius), 1)))
        return replace(program, sample_time=self.reference.sample_time, tolerance=tolerance)


def input_range(value: Value, name: str) -> Interval:
    signal = value.node.data if isinstance(value, Value) else None
    if not (isinstance(signal, Signal) and signal.role == "input" and signal.range and signal.range.radius.all()):
        raise InputError(f"'{name}' must be made by input(), with a range of some width.")
    return signal.range
