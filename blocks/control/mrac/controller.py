"""Model-reference adaptive control: a network corrects a baseline law within a bound, and adapts on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .... import codegen as tt
from ....codegen import Array, Entry, InputError, Interval, Program, Value
from ...arguments import broadcast_setting, range_of
from ...memory import kept_within
from ...plants.realisation import Realisation
from ..lqi import ScheduledLqi
from .uncertainty import Adaptation, Mismatch

LAGS = np.array([0.25, 0.75])  # the network's memory, in time constants of the reference model
FEATURES = 6 + len(LAGS)  # its bias included
KNOTS = 12  # of the condition, at which the model's Jacobian is tabulated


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
    A baseline of one design needs no condition.
    model: a Program from one row, (state, actuator position, condition), to the state's change in one sample.
    noise: the standard deviation of each state's sensor.
    authority: the most that the command may differ from the baseline's.
    error_limit: the tracking error at which the baseline takes over. The correction shrinks from half of it.
    fade, recovery: the seconds that the correction takes to go on a fault, and to come back afterwards.
    units: of the network's tanh layer.
    realisation: set by `design_mrac` if `state` is only a plant's outputs; its filter gives the rest of the state.
    """

    baseline: ScheduledLqi
    state: Value
    condition: Value | None = None
    goal: Value
    model: Program
    noise: Sequence[float] | float
    authority: float
    error_limit: float
    fade: float = 0.2
    recovery: float = 2.0
    units: int = 8
    adaptation: Adaptation = field(default_factory=Adaptation)
    realisation: Realisation | None = None

    def __post_init__(self) -> None:
        for name in "authority", "error_limit", "fade", "recovery", "units":
            broadcast_setting(getattr(self, name), (), name, "positive")
        step = self.model.step
        count = len(self.state_range.low)
        width = count + 1 + len(self.conditions)
        sizes = [value.size for value in tt.inputs_of(step)], sum(signal.size for signal in step.outputs)
        if sizes != ([width], count) or self.model.states:
            raise InputError(
                f"the model must take one row of {width} (the state, the actuator's position and any condition), "
                f"give the state's {count} changes, and keep no state."
            )
        low, high = np.hstack([self.state_range, self.travel, *map(_scalar_range, self.conditions)])
        if np.any((low < step.box.low) | (high > step.box.high)):
            raise InputError(
                "the model's ranges must cover the state's, the actuator's and the condition's. Widen them."
            )

    @property
    def conditions(self) -> list[Value]:
        return [] if self.condition is None else [self.condition]

    @property
    def state_range(self) -> Interval:
        """Of the whole state, measured or not."""
        return self.realisation.range if self.realisation else range_of(self.state, "state")

    @property
    def travel(self) -> Interval:
        return Interval(np.array([self.baseline.low]), np.array([self.baseline.high]))

    @property
    def deviations(self) -> Array:
        return broadcast_setting(self.noise, self.state.shape, "the noise", "positive")

    @property
    def weight_count(self) -> int:
        return (FEATURES + 1) * self.units

    def untrained(self, rng: np.random.Generator) -> Array:
        """Weights with which the network adds nothing yet."""
        return np.pad(rng.normal(0, 0.5, FEATURES * self.units), (0, self.units))

    def program(self, weights: Array) -> Program:
        """step(state, condition, goal, fault) and learn(before, after, condition), with a trained network.

        With a realisation they are step(state, applied, goal, fault) and learn(state), which follows each step.
        """
        mismatch = Mismatch(range_of(self.state, "state"), self.travel, self.adaptation)
        fault = tt.input("fault", low=0, high=1)
        blend = tt.state("share", initial=1, low=0, high=1)
        effect, offset = mismatch.estimate(self.state)
        network = tt.lift(broadcast_setting(weights, (self.weight_count,), "the weights"))
        if self.realisation:
            applied = tt.input("applied", low=self.baseline.low, high=self.baseline.high)
            # The filter is told what the plant is believed to feel, so the loop is as designed once that is learned.
            effective_command = applied + blend * ((effect - 1.0) * applied + offset)
            observer = self.realisation.filtered("observer", self.state, effective_command)
            learn, updates = self._learning_from_innovations(mismatch, self.realisation, applied)
            given = [applied]
            state = tt.concatenate([self.state, observer.hidden])
            updates = updates | observer.updates
        else:
            given, state, updates, learn = self.conditions, self.state, {}, self._learning_from_pairs(mismatch)
        law = self.law(network, state, effect, offset)
        with tt.named("fallback"):
            period = self.baseline.reference.sample_time
            next_blend = blend + period / self.recovery - fault * (period / self.recovery + period / self.fade)
            trust = 2.0 - abs(self.state[0] - law.reference) * (2 / self.error_limit)
            next_blend = tt.clip(tt.minimum(next_blend, trust), 0.0, 1.0)
            command = law.baseline + next_blend * (law.command - law.baseline)
        outputs = {"command": command, "reference_now": law.reference, "baseline": law.baseline, "effect": effect}
        updates |= law.updates | {blend: next_blend}
        return tt.program([self.state, *given, self.goal, fault], outputs, updates, learn=learn)

    def change(self, state: Value, position: Value) -> Value:
        """How far the model says that the state moves in one sample."""
        row = tt.concatenate([state, *(value.reshape(1) for value in (position, *self.conditions))])
        return tt.concatenate([output.reshape(-1) for output in tt.call(self.model, [row])[0].values()])

    def _learning_from_pairs(self, mismatch: Mismatch) -> Entry:
        """learn(before, after, condition), where each of the two is the state and then the actuator's position."""
        low, high = np.hstack([self.state_range, self.travel.widened(1.1)])
        before, after = (tt.input(name, len(low), low=low, high=high) for name in ("before", "after"))
        with tt.named("residual"):
            state, position = before[:-1], (before[-1:] + after[-1:]) / 2
            residual = tt.sum((after[:-1] - state - self.change(state, position)) * self._projection())
        return mismatch.learning([before, after, *self.conditions], state, position, residual)

    def _projection(self) -> Value:
        """This, times a change of the state, is the command that best explains the change."""
        middle, size = self.travel.middle.item(), self.travel.radius.item()
        knots = [
            low + (high - low) * np.linspace(0, 1, KNOTS) ** 2 for low, high in map(_scalar_range, self.conditions)
        ]
        points = [np.tile([*self.state_range.middle, middle + side * size / 4], (KNOTS, 1)) for side in (-1, 1)]
        row = tt.inputs_of(self.model.step)
        change = tt.evaluator(row, tt.join(tt.call(self.model, row)[0].values()))
        down, up = (change(np.column_stack([rows, *knots])) for rows in points)
        jacobian = (up - down) / (size / 2)
        if np.any(np.sum(jacobian * jacobian.mean(axis=0) / self.deviations**2, axis=1) <= 0):
            raise InputError("the model's answer to the actuator vanishes or reverses. Narrow the condition's range.")
        weights = least_squares_weights(jacobian, self.deviations)
        return tt.lift(weights[0]) if self.condition is None else tt.interp(self.condition, knots[0], weights)

    def _learning_from_innovations(
        self, mismatch: Mismatch, model: Realisation, applied: Value
    ) -> tuple[Entry, dict[Value, Value]]:
        """learn(state), and what `step` keeps for it.

        A command reaches the innovation through the hidden states, so the regression takes it through them too: as the
        innovation of a second filter, whose outputs never move.
        """
        observer = model.filtered("innovation", self.state, applied)
        command_filter = model.filtered("filtered command", tt.lift(model.rest[: model.outputs]), applied)
        weights = least_squares_weights(model.load_response, self.deviations)
        bound = 2 * self.travel.radius
        position = kept_within("filtered position", self.travel.widened(2))
        residual = kept_within("unexplained", Interval(-bound, bound))
        with tt.named("residual"):
            updates = {
                position: model.command - tt.sum(command_filter.innovation * weights),
                residual: tt.sum(observer.innovation * weights),
            }
        learn = mismatch.learning([self.state], self.state, position, residual)
        return learn, updates | observer.updates | command_filter.updates

    def law(self, weights: Value, state: Value, effect: Value, offset: Value) -> Corrected:
        """One step, given how the plant differs from its model. Training runs this too, with weights that vary."""
        reference, low, high = self.baseline.reference, self.baseline.low, self.baseline.high
        lqi = self.baseline.law(state, self.condition, self.goal, self.state_range)
        goals = range_of(self.goal.reshape(1), "goal")
        reference_now = lqi.reference[0]
        reference_rate = lqi.reference[1]
        lagged = tt.state("lagged", len(LAGS), low=-4, high=4)
        with tt.named("network"):
            # It sees no measured state, so it stays outside the feedback loop, which keeps the baseline's margins.
            middle, size = goals.middle.item(), goals.radius.item()
            to_goal = (self.goal - reference_now) / size
            given = [
                to_goal,
                reference_rate * (2 / size / reference.frequency),
                (reference_now - middle) / size,
                2.0 * (effect - 1.0),
            ]
            features = tt.concatenate([tt.stack([*given, self._schedule_position(), 1.0]), lagged])
            hidden = tt.tanh(features @ weights[: -self.units].reshape(-1, self.units))
            wanted = lqi.command + (hidden @ weights[-self.units :]) * ((high - low) / 8)
            next_lagged = lagged + (to_goal - lagged) * -np.expm1(-reference.frequency * reference.sample_time / LAGS)
        with tt.named("authority"):
            baseline = tt.clip(lqi.command, low, high)
            correction = tt.clip((wanted - offset) / effect - baseline, -self.authority, self.authority)
            command = tt.clip(baseline + correction, low, high)
        return Corrected(command, baseline, reference_now, lqi.integral, lqi.updates | {lagged: next_lagged})

    def _schedule_position(self) -> Value:
        """Where the condition lies among the baseline's knots, from -1 to 1."""
        knots = self.baseline.knots
        if self.condition is None or len(knots) == 1:
            return tt.lift(0.0)
        return tt.interp(self.condition, knots, np.linspace(-1, 1, len(knots)))


def least_squares_weights(jacobian: Array, noise: Array) -> Array:
    """From measurements with this Jacobian by a command, on the last axis, to the command that best explains them."""
    return np.asarray(jacobian / noise**2 / np.sum((jacobian / noise) ** 2, axis=-1, keepdims=True))


def _scalar_range(condition: Value) -> Interval:
    return range_of(condition.reshape(1), "condition")
