"""A law that gives the change of the commands: a PID, a linear law, or one whose gains a small network schedules.

The change is gains times terms, and every term is zero at rest on the set point. So a loop that settles has no offset,
and the only integrator is the limited command itself, which cannot wind up.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ... import codegen as tt
from ...codegen import Array, Program, Value
from .goals import Goals, physical, scaled

MAX_EXCESS = 8.0  # of a scaled command
SCHEDULED_RANGE = 1.1  # beyond it, the gains stay as they are there


class Lags(NamedTuple):
    """For each kind of signal, a chain of first-order lags: the fraction of its gap that each closes in a sample."""

    outputs: tuple[float, ...]
    commands: tuple[float, ...]
    set_points: tuple[float, ...]
    disturbances: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Terms:
    """The errors; the spare commands' distance from mid-range; and the gap that each lag has still to close.

    They are linear in the signals: the outputs, the last commands, the set points, the disturbances, and the lags.
    spare: a row for each direction of the commands that the set points leave free.
    """

    goals: Goals
    lags: Lags
    spare: Array

    @cached_property
    def _counts(self) -> list[int]:
        plant = self.goals.plant
        return [plant.outputs.size, plant.commands.size, len(self.goals.tracked), plant.disturbances.size]

    @cached_property
    def spans(self) -> list[Array]:
        """Where each of the four kinds lies among the signals."""
        return np.split(np.arange(sum(self._counts)), np.cumsum(self._counts)[:-1])

    @cached_property
    def _chains(self) -> Array:
        """For each lag: its kind, the signal that its chain starts from, the one that it follows, and its rate."""
        rows: list[tuple[float, ...]] = []
        for kind, (span, rates) in enumerate(zip(self.spans, self.lags, strict=True)):
            for stage, rate in enumerate(rates):
                followed = sum(self._counts) + len(rows) - len(span) + np.arange(len(span)) if stage else span
                rows += [(kind, origin, source, rate) for origin, source in zip(span, followed, strict=True)]
        return np.array(rows).T

    @property
    def lag_kinds(self) -> Array:
        return np.asarray(self._chains[0], int)

    @property
    def origins(self) -> Array:
        return np.asarray(self._chains[1], int)

    @property
    def rates(self) -> Array:
        return np.asarray(self._chains[3])

    @property
    def size(self) -> int:
        return self._counts[1] + len(self.rates)

    @cached_property
    def scheduled(self) -> Array:
        """All but the terms of the commands, so that the law's own poles are the same at every operating point."""
        return np.flatnonzero(np.r_[np.arange(self._counts[1]) < self._counts[2], self.lag_kinds != 1])

    @cached_property
    def conditions(self) -> Array:
        """The signals that the network reads."""
        return np.concatenate([self.goals.tracked, self.spans[2], self.spans[3]])

    def of(self, signals: Value) -> Value:
        errors = signals[self.spans[2]] - signals[self.goals.tracked]
        spare = [self.spare @ signals[self.spans[1]]] if len(self.spare) else []
        return tt.concatenate([errors, *spare, signals[self._chains[2].astype(int)] - signals[sum(self._counts) :]])

    @cached_property
    def matrix(self) -> Array:
        signals = tt.input("signals", sum(self._counts) + len(self.rates), low=-1, high=1)
        return tt.evaluator([signals], self.of(signals))(np.eye(signals.size)).T


class Memory(NamedTuple):
    commands: Value
    excess: Value
    lags: Value


@dataclass(frozen=True, eq=False)
class IncrementalLaw:
    """gains: [command, term], to which each tanh unit adds its value times its own [command, scheduled term].

    carry: the fraction of a change that the limits cut off which is tried again a sample later.
    layer: for each unit, its weights on the conditions and then its bias.
    """

    terms: Terms
    gains: Array
    carry: float
    unit_gains: Array
    layer: Array

    def advance(self, outputs: Value, set_points: Value, disturbances: Value, memory: Memory) -> Memory:
        """One sample, on scaled signals."""
        terms, max_move = self.terms, self.terms.goals.max_move
        with tt.named("terms"):
            signals = tt.concatenate([outputs, memory.commands, set_points, disturbances, memory.lags])
            values = terms.of(signals)
            lags = memory.lags + terms.rates * values[len(self.gains) :]
        with tt.named("gains"):
            move = self.gains @ values
        if len(self.layer):
            with tt.named("schedule"):
                conditions = tt.clip(signals[terms.conditions], -SCHEDULED_RANGE, SCHEDULED_RANGE)
                units = tt.tanh(self.layer[:, :-1] @ conditions + self.layer[:, -1])
            with tt.named("scheduled gains"):
                moves = self.unit_gains.reshape(-1, len(terms.scheduled)) @ values[terms.scheduled]
                move += tt.sum(moves.reshape(units.size, -1) * units[:, None], axis=0)
        with tt.named("limits"):
            wanted = move + memory.excess
            allowed = tt.clip(wanted, *np.clip([-max_move, max_move], -2, 2)) if max_move.min() < 2 else wanted
            commands = tt.clip(memory.commands + allowed, -1, 1)
            made = tt.clip(allowed, -1 - memory.commands, 1 - memory.commands)
            excess = tt.clip(self.carry * (wanted - made), -MAX_EXCESS, MAX_EXCESS)
        return Memory(commands, excess, lags)

    def at_rest(self, outputs: Value, disturbances: Value, commands: Value) -> Memory:
        """As if the set points were the outputs, and nothing had ever moved."""
        signals = tt.concatenate([outputs, commands, outputs[self.terms.goals.tracked], disturbances])
        return Memory(commands, tt.lift(np.zeros(commands.size)), signals[self.terms.origins])

    def program(self, holding: Callable[[Value], Value]) -> Program:
        """`holding` gives the commands that hold the tracked outputs against the disturbances, all scaled."""
        goals = self.terms.goals
        outputs, set_points, disturbances = goals.scaled_inputs()
        ranges = tt.bounds([tt.concatenate([outputs, scaled(goals.applied, goals.commands), set_points, disturbances])])
        reach = np.maximum(ranges[0].magnitude, np.max(tt.bounds([outputs])[0].magnitude))[self.terms.origins]
        memory = Memory(
            tt.state("last commands", len(self.gains), low=-1, high=1),
            tt.state("excess", len(self.gains), low=-MAX_EXCESS, high=MAX_EXCESS),
            tt.state("lags", len(reach), low=-1.01 * reach, high=1.01 * reach),
        )
        started = tt.state("started", low=0, high=1)

        def first() -> Memory:
            with tt.named("start"):
                held = tt.clip(holding(tt.concatenate([outputs[goals.tracked], disturbances])), -1, 1)
                return self.at_rest(outputs, disturbances, held)

        def updates(after: Memory) -> dict[Value, Value]:
            return dict(zip(memory, after, strict=True)) | {started: tt.lift(1.0)}

        running = self.advance(outputs, set_points, disturbances, memory)
        after = Memory(*(tt.where(started, new, start) for new, start in zip(running, first(), strict=True)))
        step = tt.entry(goals.inputs, {goals.command_signal: physical(after.commands, goals.commands)}, updates(after))

        with tt.named("manual"):
            applied = scaled(goals.applied, goals.commands)
            rest = self.at_rest(outputs, disturbances, applied)
            following = self.advance(outputs, outputs[goals.tracked], disturbances, memory)
            followed = rest._replace(lags=tt.where(started, following.lags, rest.lags))
            manual = tt.entry([*goals.inputs, goals.applied], updates=updates(followed))
        return Program({"step": step, "manual": manual}, goals.plant.sample_time, wide=True)
