"""An incremental law as the Program that firmware runs: `step`, with a bumpless start, and `manual`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ... import codegen as tt
from ...codegen import Array, Program, Value
from .goals import physical, scaled
from .incremental import IncrementalLaw
from .lag_chains import LagChains


def incremental_program(law: IncrementalLaw, holding: Callable[[Value], Value]) -> Program:
    """`holding` gives the commands that hold the tracked outputs against the disturbances, all scaled."""
    return _Builder(law, holding).program()


class _Builder:
    """It computes what `IncrementalLaw.advance` does, but keeps the lags' gaps in place of the lags."""

    def __init__(self, law: IncrementalLaw, holding: Callable[[Value], Value]) -> None:
        self._law, self._holding, self._goals = law, holding, law.terms.goals
        terms, count = law.terms, len(law.gains)
        self._outputs, self._set_points, self._disturbances = self._goals.scaled_inputs()
        self._tracked = self._outputs[self._goals.tracked]
        self._inputs = tt.concatenate([self._outputs, self._set_points, self._disturbances])
        self._resting = tt.concatenate([self._outputs, self._tracked, self._disturbances])

        self._input_lags = LagChains("input gaps", [terms.lags[kind] for kind in (0, 2, 3) for _ in terms.spans[kind]])
        self._command_lags = (
            LagChains("command gaps", [terms.lags.commands] * count, 2) if terms.lags.commands else None
        )
        self._started = tt.state("started", low=0, high=1)
        self._last_inputs = tt.state("last inputs", self._inputs.size)
        self._last_commands = tt.state("last commands", count, low=-1, high=1)
        self._last_moves = tt.state("last moves", count, low=-2, high=2)
        most = law.max_excess(tt.bounds([self._inputs])[0].hull(tt.bounds([self._resting])[0]).magnitude.max())
        self._excess = tt.state("excess", count, low=-most, high=most)

    def program(self) -> Program:
        goals, nothing = self._goals, tt.lift(np.zeros(self._excess.size))
        with tt.named("terms"):
            # At the start, the set points count as having been the outputs.
            inputs = tt.where(self._started, self._inputs, self._resting)
            changes = self._changes(inputs)
        commands, moves, excess = tt.switch(
            self._started, [lambda: (self._held(), nothing, nothing), lambda: self._running(changes)]
        )
        step = tt.entry(
            goals.inputs,
            {goals.command_signal: physical(commands, goals.commands)},
            self._updates(inputs, changes, commands, moves, excess),
        )
        with tt.named("manual"):
            applied = scaled(goals.applied, goals.commands)
            moves = tt.where(self._started, applied - self._last_commands, 0)
            updates = self._updates(self._resting, self._changes(self._resting), applied, moves, nothing)
            manual = tt.entry([*goals.inputs, goals.applied], updates=updates)
        return Program({"step": step, "manual": manual}, goals.plant.sample_time, wide=True)

    def _changes(self, inputs: Value) -> Value:
        return tt.where(self._started, inputs - self._last_inputs, 0)

    def _held(self) -> Value:
        with tt.named("start"):
            return tt.clip(self._holding(tt.concatenate([self._tracked, self._disturbances])), -1, 1)

    def _running(self, changes: Value) -> tuple[Value, Value, Value]:
        law, spans, tracked = self._law, self._law.terms.spans, self._tracked.size
        conditions = tt.concatenate([self._tracked, self._set_points, self._disturbances])
        with tt.named("terms"):
            values = tt.concatenate([self._set_points - self._tracked, self._input_lags.gaps(changes)])
        columns = np.r_[np.arange(tracked), self._columns(self._input_lags, np.r_[spans[0], spans[2], spans[3]])]
        move = law.move(values, columns, conditions)
        if lags := self._command_lags:
            move += law.move(lags.gaps(self._last_moves), self._columns(lags, spans[1]), conditions)
        if len(law.terms.spare):
            move += law.move(law.terms.spare @ self._last_commands, np.arange(tracked, move.size), conditions)
        return law.limited(move + self._excess, self._last_commands)

    def _columns(self, lags: LagChains, signals: Array) -> Array:
        """Of the gains, for the gaps of lags on these signals."""
        origins = self._law.terms.origins
        return np.array([self._excess.size + np.flatnonzero(origins == signals[k])[stage] for stage, k in lags.places])

    def _updates(
        self, inputs: Value, changes: Value, commands: Value, moves: Value, excess: Value
    ) -> dict[Value, Value]:
        with tt.named("lags"):
            updates = self._input_lags.updates(changes)
            if self._command_lags:
                updates |= self._command_lags.updates(self._last_moves) | {self._last_moves: moves}
        kept = {self._last_inputs: inputs, self._last_commands: commands, self._excess: excess}
        return updates | kept | {self._started: tt.lift(1.0)}
