"""The observer as it runs, with its start and its memory of the commands that are still on their way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .... import codegen as tt
from ....codegen import Signal, Value
from ...memory import kept_within
from .design import Design
from .linear import times


class Situation(NamedTuple):
    """What a plan starts from. The state and the held disturbances are physical, and the rest scaled."""

    state: Value
    offsets: Value
    held: Sequence[Value]
    waiting: Value  # [delay, command], oldest first
    last: Value
    started: Value


class Estimator:
    def __init__(self, design: Design) -> None:
        self.design = design
        mpc, predictor, command = design.mpc, design.predictor, design.problem.command
        first, (low, high), bound = predictor.initial, predictor.range, design.observer.bound
        self.state = tt.state("estimated state", len(first), initial=first, low=low, high=high)
        self._offsets = tt.state("offsets", len(bound), low=-bound, high=bound) if mpc.offset_gain else None
        self._issued = tt.state("issued commands", (mpc.delay + 1, command.size), low=-1, high=1)
        self._started = tt.state("started", low=0, high=1)
        self._earlier = [kept_within(f"last {value.signal.name}", value.range) for value in predictor.held]
        self._initial = None
        if mpc.initial is not None:
            checked = Signal.checked(command.name, command.size, "state", *design.problem.limits, initial=mpc.initial)
            self._initial = design.problem.scaled(tt.lift(np.asarray(checked.initial)))

    def _model(self, x: Value, u: Value, held: Sequence[Value], outputs: bool) -> Value:
        """The next state, or the scaled outputs."""
        design, predictor = self.design, self.design.predictor
        if not design.linear:
            point = predictor.at(x, design.problem.physical(u), held)
            return predictor.outputs(point) if outputs else predictor.next_state(point)
        a, b, c, d = design.models[0]
        rows = np.hstack([c, d] if outputs else [a, b])
        result = times(rows[:, :-1], tt.join([predictor.scaled(x), u, predictor.scaled_held(held)])) + rows[:, -1]
        return result if outputs else result * predictor.radius + predictor.range.middle

    def _rest(self, condition: Value) -> tuple[Value, Value]:
        """The command that holds a condition, and the x and u at which the model that is planned on rests there."""
        design, states = self.design, self.state.size
        rest = tt.clip(design.equilibria.holding(condition, design.curved), -1.0, 1.0)
        if not (design.linear and design.equilibria.found):
            return rest[states:], rest
        matrix = design.equilibria.resting(design.models[0])[: rest.size]
        return rest[states:], times(matrix[:, :-1], condition) + matrix[:, -1]

    def corrected(
        self, measured: Value, held: Sequence[Value], first: Value | None, applied: Value | None
    ) -> tuple[Situation, dict[Value, Value]]:
        """The model's step from the last estimate, corrected by the measured outputs.

        The first call finds the plant at rest under `first`, or else under the command that the model says holds it.
        `applied` stands in for the last command that was issued.
        """
        design, started = self.design, self._started
        mpc, problem, predictor, observer = design.mpc, design.problem, design.predictor, design.observer
        states, fed = len(predictor.radius), len(problem.fed_back)
        seen = (measured - problem.centre[: problem.sensors]) / problem.unit[: problem.sensors]
        with tt.named("start"):
            holding, rest = self._rest(tt.join([seen[problem.tracked], predictor.scaled_held(held)]))
            first = next(u for u in (first, self._initial, holding) if u is not None)
            issued = tt.where(started, self._issued, first[None])
        line = issued if applied is None else tt.concatenate([issued[:-1], applied[None]])

        with tt.named("estimate"):
            offsets = tt.lift(0 * observer.bound) if self._offsets is None else self._offsets
            drift = times(observer.on_state * predictor.radius[:, None], offsets)
            predicted = self._model(self.state, line[0], self._earlier, outputs=False) + drift
            predicted = tt.clip(predicted, *predictor.range)
            direct, filtered = design.corrections
            parts = []
            if fed:
                readings, gain = measured[direct.rows], direct.gain / problem.unit[direct.rows]
                innovation = (readings - predicted[:fed]) * started
                offsets += times(gain[states:], innovation)
                untaken = 1 - gain.diagonal() * predictor.radius[:fed]
                parts.append(readings if mpc.measurement_gain == 1 else readings - untaken * innovation)
            if states > fed:
                resting = rest[:states] * predictor.radius + predictor.range.middle
                parts.append(tt.where(started, predicted[fed:], resting[fed:]))
            x = tt.concatenate(parts)
            if len(problem.sensed):
                expected = self._model(x, line[0], held, outputs=True) + times(observer.on_outputs, offsets)
                innovation = seen[problem.sensed] - expected[problem.sensed]
                surplus = tt.concatenate([innovation, line[0] - rest[states:]])
                start = observer.start * bool(mpc.offset_gain)
                change = tt.where(started, times(filtered.gain, innovation), times(start, surplus))
                x, offsets = x + change[:states] * predictor.radius, offsets + change[states:] * bool(mpc.offset_gain)
            x = tt.clip(x, *(predictor.range if design.linear else predictor.inner))
            offsets = tt.clip(offsets, -observer.bound, observer.bound)
        updates = {started: tt.lift(1.0), self.state: x} | dict(zip(self._earlier, held, strict=True))
        if self._offsets is not None:
            updates[self._offsets] = offsets
        return Situation(x, offsets, held, line[1:], (issued if mpc.on_off else line)[-1], started), updates

    def issuing(self, now: Situation, command: Value) -> dict[Value, Value]:
        return {self._issued: tt.concatenate([now.waiting, command[None]])}
