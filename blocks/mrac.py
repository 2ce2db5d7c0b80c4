"""Model-reference adaptive control: a network corrects a baseline law within a bound, and adapts on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .. import codegen as tt
from ..codegen import InputError, Program, Value
from ..codegen.builder import lift
from ..codegen.graph import Array, Interval
from .arguments import figures, range_of
from .lqi import ScheduledLqi
from .mismatch import Adaptation, Mismatch

LAGS = np.array([0.25, 0.75])  # the network's memory, in time constants of the reference model
FEATURES = 6 + len(LAGS)  # its bias included


class Corrected(NamedTuple):
    """The parts of one step. Both commands are within the limits."""

    command: Value
    baseline: Value
    reference: Value
    integral: Value
    updates: dict[Value, Value]


@dataclass(frozen=True, eq=False, kw_only=True)
class Mrac:
    """state, condition, goal: values made by input(). The state's first element is to follow the goal.
    model: a Program from one row, (state, actuator position, condition), to the state's change in one sample.
    noise: the standard deviation of each state's sensor.
    authority: the most that the command may differ from the baseline's.
    error_limit: the tracking error at which the baseline takes over. The correction shrinks from half of it.
    fade, recovery: the seconds that the correction takes to go on a fault, and to come back afterwards.
    units: of the network's tanh layer.
    """

    baseline: ScheduledLqi
    state: Value
    condition: Value
    goal: Value
    model: Program
    noise: Sequence[float] | float
    authority: float
    error_limit: float
    fade: float = 0.2
    recovery: float = 2.0
    units: int = 8
    adaptation: Adaptation = field(default_factory=Adaptation)

    def __post_init__(self) -> None:
        for name in "authority", "error_limit", "fade", "recovery", "units":
            figures(getattr(self, name), (), name, "positive")
        step, count = self.model.step, self.state.size
        sizes = [node.size for node in step.inputs], sum(signal.size for signal in step.outputs)
        if sizes != ([count + 2], count) or self.model.states:
            raise InputError(
                f"the model must take one row of {count + 2} (the state, the actuator's position and the condition), "
                f"give the state's {count} changes, and keep no state."
            )
        ranges = range_of(self.state, "state"), self.travel, range_of(self.condition.reshape(1), "condition")
        low, high = np.hstack(ranges)
        if np.any((low < step.box.low) | (high > step.box.high)):
            raise InputError(
                "the model's ranges must cover the state's, the actuator's and the condition's. Widen them."
            )

    @property
    def travel(self) -> Interval:
        return Interval(np.array([self.baseline.low]), np.array([self.baseline.high]))

    @property
    def deviations(self) -> Array:
        return figures(self.noise, self.state.shape, "the noise", "positive")

    @property
    def weight_count(self) -> int:
        return (FEATURES + 1) * self.units

    def untrained(self, rng: np.random.Generator) -> Array:
        """Weights with which the network adds nothing yet."""
        return np.pad(rng.normal(0, 0.5, FEATURES * self.units), (0, self.units))

    def program(self, weights: Array) -> Program:
        """step(state, condition, goal, fault) and learn(before, after, condition), with a trained network."""
        mismatch = Mismatch(range_of(self.state, "state"), self.travel, self.adaptation)
        fault, share = tt.input("fault", low=0, high=1), tt.state("share", initial=1, low=0, high=1)
        effect, offset = mismatch.estimate(self.state)
        network = lift(figures(weights, (self.weight_count,), "the weights"))
        law = self.law(network, self.state, effect, offset)
        with tt.named("fallback"):
            period = self.baseline.reference.sample_time
            faded = share + period / self.recovery - fault * (period / self.recovery + period / self.fade)
            trust = 2.0 - abs(self.state[0] - law.reference) * (2 / self.error_limit)
            faded = tt.clip(tt.minimum(faded, trust), 0.0, 1.0)
            command = law.baseline + faded * (law.command - law.baseline)
        outputs = {"command": command, "reference_now": law.reference, "baseline": law.baseline, "effect": effect}
        return tt.program(
            [self.state, self.condition, self.goal, fault],
            outputs,
            law.updates | {share: faded},
            learn=mismatch.learning(self.model, self.condition, self.deviations),
        )

    def law(self, weights: Value, state: Value, effect: Value, offset: Value) -> Corrected:
        """One step, given how the plant differs from its model. Training runs this too, with weights that vary."""
        reference, low, high = self.baseline.reference, self.baseline.low, self.baseline.high
        lqi = self.baseline.law(state, self.condition, self.goal, range_of(self.state, "state"))
        goals, aim, pace = range_of(self.goal.reshape(1), "goal"), lqi.reference[0], lqi.reference[1]
        lagged = tt.state("lagged", len(LAGS), low=-4, high=4)
        with tt.named("network"):
            # It sees no measured state, so it stays outside the feedback loop, which keeps the baseline's margins.
            middle, size = goals.middle.item(), goals.radius.item()
            way = (self.goal - aim) / size
            given = [way, pace * (2 / size / reference.frequency), (aim - middle) / size, 2.0 * (effect - 1.0)]
            features = tt.concatenate([tt.stack([*given, self._place(), 1.0]), lagged])
            hidden = tt.tanh(features @ weights[: -self.units].reshape(-1, self.units))
            wanted = lqi.command + (hidden @ weights[-self.units :]) * ((high - low) / 8)
            following = lagged + (way - lagged) * -np.expm1(-reference.frequency * reference.sample_time / LAGS)
        with tt.named("authority"):
            baseline = tt.clip(lqi.command, low, high)
            correction = tt.clip((wanted - offset) / effect - baseline, -self.authority, self.authority)
            command = tt.clip(baseline + correction, low, high)
        return Corrected(command, baseline, aim, lqi.integral, lqi.updates | {lagged: following})

    def _place(self) -> Value:
        """Where the condition lies among the baseline's knots, from -1 to 1."""
        knots = self.baseline.knots
        return tt.interp(self.condition, knots, np.linspace(-1, 1, len(knots))) if len(knots) > 1 else lift(0.0)
