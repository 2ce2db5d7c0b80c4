"""Predictive control on any model: Gauss-Newton steps on a plan that is carried from one call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .... import codegen as tt
from ....codegen import Array, Entry, InputError, Interval, Program, Signal, Turn, Value
from ...arguments import broadcast_setting
from ...memory import kept_within
from ...plants.model import PlantModel
from .admm import MAX_JACOBIAN, repeated
from .plan import Mpc, Planner
from .prediction import Point, Predictor

__all__ = ["Mpc", "with_mpc"]

MAX_OFFSET = 0.25  # in one step, of the radius of a fed-back input
TOLERANCE = 0.01  # of the command's span; feedback and the warm start correct what rounding leaves


def with_mpc(model: Program | PlantModel, mpc: Mpc) -> Program:
    """A controller whose `step` gives the next command. The model's `learn`, if it has one, is kept.

    `step` takes the model's inputs but for the command; `measured`, the tracked outputs that are not fed back;
    `reference`; and `applied`, if that is asked for.
    """
    plant = PlantModel(model, commands=mpc.command, feedback=mpc.feedback)
    controller = _Controller(plant, mpc)
    model = plant.program
    learning = {name: controller.learning(entry) for name, entry in model.entries.items() if entry.learns}
    switch = {"switch": _switch(controller.command, controller.planner.limits)} if mpc.on_off else {}
    return Program({"step": controller.step(), **learning, **switch}, model.sample_time, TOLERANCE, wide=True)


class _Estimate(NamedTuple):
    state: Value
    drift: Value  # the model's error in each step of the inputs that are fed back
    bias: Value  # and in each tracked output that is not
    updates: dict[Value, Value]


class _Controller:
    def __init__(self, plant: PlantModel, mpc: Mpc) -> None:
        weights = broadcast_setting(mpc.weights, plant.outputs.size, "`weights`", "zero or positive")
        if not weights.any():
            raise InputError("no output has a weight, so there is nothing to control. Give one a positive weight.")
        self.mpc = mpc
        self.model = Predictor(plant, np.flatnonzero(weights))
        only, *others = plant.command_inputs
        self.command: Signal = plant.commands if others else replace(only.signal, trained=plant.commands.trained)
        self.planner = Planner(mpc, self.command)
        self.gains = np.sqrt(weights[weights > 0] / self.planner.unit)
        inputs = tt.inputs_of(plant.program.step)
        commanded = set(plant.command_inputs)
        self.given = {value: _present(value.signal) for value in inputs if value not in commanded}
        self.held = [self.given[value] for value in self.model.held]
        first, (low, high) = self.model.initial, self.model.range
        self.estimated = tt.state("estimated state", len(first), initial=first, low=low, high=high)

    def learning(self, entry: Entry) -> Entry:
        """The model's entry, on the controller's estimate of the model's memory."""
        # A target is coded like the outputs of `step`, which are now commands, so it joins the other inputs.
        return tt.rewire(entry, tt.inputs_of(entry), self.model.memory(self.estimated))

    def step(self) -> Entry:
        mpc, model, planner = self.mpc, self.model, self.planner
        issued, plan = (
            tt.state(name, (rows, self.command.size), initial=np.tile(planner.start, rows), low=-1, high=1)
            for name, rows in (("issued commands", mpc.delay + 1), ("planned commands", mpc.moves))
        )
        measured = [_input_like(model.tracked, "measured", model.sensed)] if len(model.sensed) else []
        reference = _input_like(model.tracked, "reference", rows=mpc.horizon if mpc.preview else 1)
        applied = [_input_like(self.command, "applied")] if mpc.applied else []
        line = tt.concatenate([issued[:-1], planner.scaled(applied[0])[None]]) if applied else issued  # oldest first
        last = issued[-1] if mpc.on_off else line[-1]

        with tt.named("estimate"):
            estimate = self._estimate(measured, planner.physical(line[0]))

        def wait(iteration: Turn, x: list[Value]) -> tuple[list[Value], list[Value]]:
            point = model.at(x[0], planner.physical(iteration.rows(line, 1)), self.held)
            return [model.next_state(point, estimate.drift)], []

        with tt.named("delay"):
            ahead = tt.loop(mpc.delay, wait, [estimate.state])[0][0] if mpc.delay else estimate.state
        indices = np.full(model.tracked.size, len(model.sensed))
        indices[model.sensed] = np.arange(len(model.sensed))
        targets = reference.reshape(-1, len(indices)) - tt.concatenate([estimate.bias, [0.0]])[indices]

        def improve(knots: Value) -> Value:
            with tt.named("predict"):
                jacobian, residuals = self._rollout(knots, ahead, estimate.drift, targets)
            return planner.improved(knots, last, jacobian, residuals)

        best = repeated(mpc.linearisations, improve, plan)
        command = replace(self.command, name="command", role="output", range=None, trained=None)
        offset = tt.concatenate([estimate.drift, estimate.bias])
        diagnostics = {"plan": planner.physical(best), "estimate": estimate.state, "offset": offset}
        outputs: dict[str | Signal, Value] = {command: planner.physical(best[0])}
        return tt.entry(
            [*self.given.values(), *measured, reference, *applied],
            outputs | diagnostics if mpc.diagnostics else outputs,
            estimate.updates | {issued: tt.concatenate([line[1:], best[:1]]), plan: planner.shifted(best)},
        )

    def _estimate(self, measured: Sequence[Value], acted: Value) -> _Estimate:
        """The model's step from the last estimate, corrected. The first call takes the measurements as they are."""
        mpc, model = self.mpc, self.model
        readings = [self.given[value] for value in model.fed_back]
        count = sum(value.size for value in readings)
        started = tt.state("started", low=0, high=1)
        earlier = [kept_within(f"last {value.signal.name}", value.range) for value in model.held]
        updates = {started: tt.lift(1.0)} | dict(zip(earlier, self.held, strict=True))
        bound = MAX_OFFSET * model.radius[:count]
        drift = kept_within("state offset", Interval(-bound, bound)) if count else tt.lift([])
        x = model.next_state(model.at(self.estimated, acted, earlier), drift)
        bias = tt.lift([])
        if count:
            innovation = (tt.join(readings) - x[:count]) * started
            updates[drift] = drift = tt.clip(drift + mpc.offset_gain * innovation, -bound, bound)
            x = tt.concatenate([tt.join(readings) - (1 - mpc.measurement_gain) * innovation, x[count:]])
        updates[self.estimated] = x = tt.clip(x, *model.range)
        if measured:
            bound = 2 * measured[0].range.radius
            bias = kept_within("output offset", Interval(-bound, bound))
            innovation = measured[0] - model.outputs(model.at(x, acted, self.held))[model.sensed] - bias
            updates[bias] = bias = tt.clip(bias + tt.maximum(1 - started, mpc.offset_gain) * innovation, -bound, bound)
        return _Estimate(x, drift, bias, updates)

    def _rollout(self, knots: Value, start: Value, drift: Value, targets: Value) -> tuple[Value, Value]:
        """The Jacobian, with respect to the knots, of the weighted residuals along the plan; and those residuals."""
        mpc, model, limits = self.mpc, self.model, self.planner.limits
        table = mpc.shares(np.arange(mpc.horizon))
        sensitivity = tt.lift(np.zeros((start.size, knots.size)))
        commands = self.planner.physical(knots)
        bound = model.max_sensitivity(mpc.horizon, limits.radius)

        def linearised(sensitivity: Value, basis: Value, before: Point, after: Point) -> list[Value]:
            sensitivity = tt.clip(
                model.state_jacobian.chained(before, sensitivity, basis, limits.radius), -bound, bound
            )
            jacobian = model.output_jacobian.chained(after, sensitivity, basis, limits.radius) * self.gains[:, None]
            return [sensitivity, tt.clip(jacobian, -MAX_JACOBIAN, MAX_JACOBIAN)]

        def predict(iteration: Turn, carried: list[Value]) -> tuple[list[Value], list[Value]]:
            basis = iteration.rows(table) if mpc.moves > 1 else tt.lift([1.0])
            u = tt.clip(basis @ commands, *limits) if mpc.moves > 1 else commands[0]
            before = model.at(carried[0], u, self.held)
            x = model.next_state(before, drift, packed=True)
            after = model.at(x, u, self.held)
            residuals = model.outputs(after, packed=True) - (iteration.rows(targets) if mpc.preview else targets[0])
            derivatives = [] if model.linear else linearised(carried[1], basis, before, after)
            return [x, *derivatives[:1]], [residuals * self.gains, *derivatives[1:]]

        _, (residuals, *jacobian) = tt.loop(mpc.horizon, predict, [start] if model.linear else [start, sensitivity])
        if model.linear:  # the Jacobian is constant, and so is all that follows from it alone
            for basis in table:
                sensitivity, row = linearised(sensitivity, tt.lift(basis), {}, {})
                jacobian.append(row)
        return tt.stack(jacobian).reshape(-1, knots.size), residuals.reshape(-1)


def _present(signal: Signal) -> Value:
    """The model's own input under another name, since its `learn` keeps the first."""
    named = replace(signal, name=f"present {signal.name}", labels=tuple(signal.element_names()))
    return tt.declare(named)


def _input_like(signal: Signal, name: str, elements: Array | slice = slice(None), rows: int = 1) -> Value:
    """An input with the range and units of some of a signal's elements, once for each row."""
    assert signal.range
    names, units = np.array(signal.element_names())[elements], np.array(signal.units or [""] * signal.size)[elements]
    labels = [f"{name} {label}" + f" {row + 1}" * (rows > 1) for row in range(rows) for label in names]
    low, high = np.tile(signal.range.at(elements), rows)
    return tt.input(name, len(labels), low=low, high=high, units=[*units] * rows, labels=labels)


def _switch(command: Signal, limits: Interval) -> Entry:
    """Sum-up rounding: each source is on whenever it is owed over half a sample, so its mean follows the command."""
    duty = _input_like(replace(command, range=limits), "duty")
    # Staggered, so that equal duties do not switch together.
    owed = tt.state("owed", command.size, initial=(np.arange(command.size) + 0.5) / command.size - 0.5, low=-1, high=1)
    with tt.named("switch"):
        due = owed + (duty - limits.low) / (2 * limits.radius)
        on = due > 0.5
        return tt.entry([duty], {"switched": limits.low + 2 * limits.radius * on}, {owed: due - on})
