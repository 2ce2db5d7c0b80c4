"""A gain-scheduled linear law with integral action, which makes one state follow a reference model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import codegen as cg
from ..codegen import InputError, Program, Value
from ..codegen.builder import lift
from ..codegen.graph import Array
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

    def law(self, state: Value, condition: Value, goal: Value, reach: tuple[float, float]) -> LqiLaw:
        """`reach` bounds the reference. It starts from the first measurement, so that engaging makes no jump."""
        if state.shape != self.designs[0].feedback.shape:
            raise InputError(f"the designs feed back {len(self.designs[0].feedback)} states, not {state.size}.")
        table = np.array([[*d.feedback, *d.feedforward, d.offset, d.integral] for d in self.designs])
        fastest, travel = self.reference.frequency * (reach[1] - reach[0]), self.high - self.low
        engaged = cg.state("engaged", low=0, high=1)
        kept = cg.state("reference", 2, initial=[sum(reach) / 2, 0], low=[reach[0], -fastest], high=[reach[1], fastest])
        integral = cg.state("integral", low=-travel, high=travel)
        with cg.named("lqi"):
            gains = cg.interp(condition, self.knots, table) if len(table) > 1 else lift(table[0])
            reference = cg.where(engaged, kept, cg.stack([cg.clip(state[0], *reach), 0.0]))
            course = cg.concatenate([reference, goal.reshape(1)])
            command = cg.sum(gains[:-2] * cg.concatenate([state, course])) + gains[-2] + integral
            change = gains[-1] * (state[0] - reference[0])
            winding = cg.where(change > 0.0, command > self.high, command < self.low)
            following = {engaged: lift(1.0), kept: self.reference.transition @ course}
            return LqiLaw(command, reference, following | {integral: integral + cg.where(winding, 0.0, change)})

    def program(self, state: Value, condition: Value, goal: Value) -> Program:
        """step(state, condition, goal) gives the command and the reference. The arguments are made by input()."""
        law = self.law(state, condition, goal, reach_of(state))
        outputs = {"command": cg.clip(law.command, self.low, self.high), "reference_now": law.reference[0]}
        return cg.program([state, condition, goal], outputs, law.updates)


def reach_of(state: Value) -> tuple[float, float]:
    """The declared range of the tracked state."""
    limits = getattr(state.node.data, "range", None)
    if limits is None:
        raise InputError("the state must be a value made by input(), with the tracked signal first.")
    return float(limits.low[0]), float(limits.high[0])
