"""Predictive control on any model: its entries and their signals."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

import numpy as np

from .... import codegen as tt
from ....codegen import Array, Entry, Interval, Program, Signal, Value
from ...plants.model import PlantModel
from ...plants.signals import as_input
from .design import Design
from .estimator import Estimator, Situation
from .gauss_newton import GaussNewtonPlanner
from .linear_planner import LinearPlanner
from .settings import Mpc
from .tuning import tuned

__all__ = ["Mpc", "tuned_mpc", "with_mpc"]

TOLERANCE = 0.01  # of the command's span; feedback and the warm start correct what rounding leaves


def with_mpc(model: Program | PlantModel, mpc: Mpc | None = None) -> Program:
    """A controller whose `step` gives the next command. The model's `learn`, if it has one, is kept.

    `step` takes the model's inputs but for the command; `measured`, the outputs with a weight or a limit that are not
    fed back; `reference`; and `applied`, if that is asked for. `outputs_first` chooses another order.
    """
    return Controller(designed(model, mpc or Mpc())).program()


def tuned_mpc(model: Program | PlantModel, mpc: Mpc | None = None) -> Mpc:
    """The same settings, with what `with_mpc` would choose filled in."""
    return designed(model, mpc or Mpc()).mpc


def designed(model: Program | PlantModel, mpc: Mpc) -> Design:
    return tuned(Design(PlantModel(model, commands=mpc.command, feedback=mpc.feedback), mpc))


class Planner(Protocol):
    def planned(self, now: Situation, references: Value) -> tuple[Value, dict[Value, Value]]:
        """Rows of scaled commands, of which the first is issued; and the updates of its own states."""

    def at_rest(self, command: Value) -> dict[Value, Value]:
        """Its own states while this command is held from elsewhere."""


class Controller:
    def __init__(self, design: Design, planner: Planner | None = None) -> None:
        self.design, self.estimator = design, Estimator(design)
        self.planner = planner or (LinearPlanner(design) if design.linear else GaussNewtonPlanner(design))
        mpc, problem, plant = design.mpc, design.problem, design.problem.plant
        commanded = set(plant.command_inputs)
        given = {value: _present(value.signal) for value in tt.inputs_of(plant.program.step) if value not in commanded}
        self.held = [given[value] for value in plant.disturbance_inputs]
        self.reference = _input_like(
            problem.signal, "reference", problem.tracked, design.plan.horizon if mpc.preview else 1
        )
        if mpc.outputs_first:
            self.measured = as_input(replace(plant.outputs, name="measured"))
            self.inputs = [self.measured, self.reference, *self.held]
        else:
            sensed = [_input_like(problem.signal, "measured", problem.sensed)] if len(problem.sensed) else []
            readings = tt.join([*(given[value] for value in plant.fed_back), *sensed])
            self.measured = readings[np.argsort(np.append(problem.fed_back, problem.sensed))]
            self.inputs = [*given.values(), *sensed, self.reference]
        self.applied = _input_like(problem.command, "applied")

    def program(self) -> Program:
        problem, mpc = self.design.problem, self.design.mpc
        entries = {name: self.learning(e) for name, e in problem.plant.program.entries.items() if e.learns}
        outputs, updates = self.step()
        # With no offsets, delay or change penalty, say, most of the observer's memory is never read.
        learned = [
            value for e in entries.values() for value in (*tt.outputs_of(e).values(), *tt.updates_of(e).values())
        ]
        read: dict[Value, Value] = {}
        while found := set(tt.variables_of([*outputs.values(), *learned, *read.values()])) & set(updates) - set(read):
            read = {state: update for state, update in updates.items() if state in found or state in read}
        entries = {"step": tt.entry([*self.inputs, *[self.applied] * mpc.applied], outputs, read), **entries}
        if mpc.manual:
            followed = {state: update for state, update in self.manual().items() if state in read}
            entries["manual"] = tt.entry([*self.inputs, self.applied], updates=followed)
        if mpc.on_off:
            entries["switch"] = _switch(problem.command, problem.limits)
        return Program(entries, problem.plant.program.sample_time, TOLERANCE, wide=True)

    def learning(self, entry: Entry) -> Entry:
        """The model's entry, on the controller's estimate of the model's memory."""
        # A target is coded like the outputs of `step`, which are now commands, so it joins the other inputs.
        return tt.rewire(entry, tt.inputs_of(entry), self.design.predictor.memory(self.estimator.state))

    def step(self) -> tuple[dict[str | Signal, Value], dict[Value, Value]]:
        mpc, problem = self.design.mpc, self.design.problem
        applied = problem.scaled(self.applied) if mpc.applied else None
        now, updates = self.estimator.corrected(
            self.measured, self.held, applied if mpc.initial is None else None, applied
        )
        wanted, limits = self.reference.reshape(-1, len(problem.tracked)), problem.bounds.at(problem.tracked)
        if np.isfinite(limits).any():
            wanted = tt.clip(wanted, *np.clip(limits, *self.reference.range.at(np.arange(len(problem.tracked)))))
        plan, kept = self.planner.planned(
            now, (wanted - problem.centre[problem.tracked]) / problem.unit[problem.tracked]
        )
        command = replace(problem.command, name="command", role="output", range=None, trained=None)
        outputs: dict[str | Signal, Value] = {command: problem.physical(plan[0])}
        if mpc.diagnostics:
            outputs |= {"plan": problem.physical(plan), "estimate": now.state, "offset": self._offsets(now)}
        return outputs, updates | kept | self.estimator.issuing(now, plan[0])

    def _offsets(self, now: Situation) -> Value:
        """A fed-back state's is in its own units."""
        fed = len(self.design.problem.fed_back)
        return now.offsets * np.append(self.design.predictor.radius[:fed], np.ones(now.offsets.size - fed))

    def manual(self) -> dict[Value, Value]:
        """The observer follows commands from elsewhere, so that `step` takes over from them with no bump."""
        command = self.design.problem.scaled(self.applied)
        now, updates = self.estimator.corrected(self.measured, self.held, command, None)
        return updates | self.planner.at_rest(command) | self.estimator.issuing(now, command)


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
