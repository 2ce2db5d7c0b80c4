"""A gain-scheduled linear law with integral action, which makes one state follow a reference model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ... import codegen as tt
from ...codegen import Array, InputError, Interval, Program, Value
from ..arguments import range_of
from .reference_model import ReferenceModel


class Margins(NamedTuple):
    gain: float  # dB, up or down, whichever is less
    phase: float  # degrees
    crossover: float  # rad/s


@dataclass(frozen=True, eq=False)
class Lqi:
    """command = feedback @ x + feedforward @ (r, r', goal) + offset + the sum of integral * (x[0] - r) so far."""

    feedback: Array
    feedforward: Array
    integral: float
    offset: float
    reference: ReferenceModel
    margins: Margins


class LqiLaw(NamedTuple):
    """The parts of one step, for a block that builds on this one."""

    command: Value  # not yet limited
    reference: Value  # (r, r') at this instant
    integral: Value
    updates: dict[Value, Value]


@dataclass(frozen=True, eq=False)
class ScheduledLqi:
    """One design for each knot of a scheduling variable, with straight lines between them, and the command's limits."""

    knots: Sequence[float]
    designs: Sequence[Lqi]
    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.designs or len(self.knots) != len(self.designs) or not self.low < self.high:
            raise InputError("a schedule needs one design for each knot, and a low limit below the high one.")
        if len({(design.reference, len(design.feedback)) for design in self.designs}) > 1:
            raise InputError("the designs of a schedule must share their states and their reference model.")

    @property
    def reference(self) -> ReferenceModel:
        return self.designs[0].reference

    def law(self, state: Value, condition: Value | None, goal: Value, state_range: Interval) -> LqiLaw:
        """`state_range` bounds the reference, which starts from the first measurement, so engaging makes no jump."""
        if state.shape != self.designs[0].feedback.shape:
            raise InputError(f"the designs feed back {len(self.designs[0].feedback)} states, not {state.size}.")
        if condition is None and len(self.designs) > 1:
            raise InputError("a schedule of several designs needs a condition. Give one, or keep one design.")
        table = np.array([[*d.feedback, *d.feedforward, d.offset, d.integral] for d in self.designs])
        low, high = float(state_range.low[0]), float(state_range.high[0])
        max_rate = self.reference.frequency * (high - low)
        travel = self.high - self.low
        engaged = tt.state("engaged", low=0, high=1)
        kept = tt.state("reference", 2, initial=[low, 0], low=[low, -max_rate], high=[high, max_rate])
        integral = tt.state("integral", low=-travel, high=travel)
        with tt.named("lqi"):
            gains = (
                tt.lift(table[0]) if condition is None or len(table) == 1 else tt.interp(condition, self.knots, table)
            )
            reference = tt.where(engaged, kept, tt.stack([tt.clip(state[0], low, high), 0.0]))
            reference_and_goal = tt.concatenate([reference, goal.reshape(1)])
            command = tt.sum(gains[:-2] * tt.concatenate([state, reference_and_goal])) + gains[-2] + integral
            # The integral goes no further than takes the command to a limit.
            room = tt.minimum(self.low - command, 0.0), tt.maximum(self.high - command, 0.0)
            change = tt.clip(gains[-1] * (state[0] - reference[0]), *room)
            updates = {engaged: tt.lift(1.0), kept: self.reference.transition @ reference_and_goal}
            return LqiLaw(command, reference, integral, updates | {integral: integral + change})

    def program(self, state: Value, condition: Value | None, goal: Value) -> Program:
        """step(state, condition, goal) gives the command and the reference. The arguments are made by input().

        A single design needs no condition.
        """
        law = self.law(state, condition, goal, range_of(state, "state"))
        outputs = {"command": tt.clip(law.command, self.low, self.high), "reference_now": law.reference[0]}
        return tt.program([value for value in (state, condition, goal) if value is not None], outputs, law.updates)
