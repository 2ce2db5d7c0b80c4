"""What a controller is asked to do with a plant, and the signals that every such controller has."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from ... import codegen as tt
from ...codegen import Array, InputError, Interval, Signal, Value
from ..arguments import broadcast_setting, looked_up
from ..plants.model import PlantModel
from ..plants.signals import as_input, part, trained_range

Limits = Mapping[str, tuple[float | None, float | None]]
Signals = TypeVar("Signals", Array, Value)

MAX_SIGNALS = 8  # of each kind
MAX_DELAY = 100
SENSED = 3.0  # times an output's logged range
MAX_SAMPLES = 1000  # of a response


class Goals:
    """Laws work on scaled signals: -1 and 1 are a command's limits, and the ends of what the log held of the others.

    tracked: the outputs' indices, in the model's order.
    commands, outputs: their limits, which are infinite for an output that has none.
    max_move: of each scaled command in a sample.
    response: in samples, or None for as fast as is safe.
    """

    def __init__(
        self,
        plant: PlantModel,
        track: Sequence[str] | None = None,
        limits: Limits | None = None,
        rates: Mapping[str, float] | None = None,
        response: float | None = None,
        delay: int = 1,
    ) -> None:
        self.plant, self.delay = plant, delay
        if not (isinstance(delay, int | np.integer) and 0 <= delay <= MAX_DELAY):
            raise InputError(f"a delay of {delay} samples is out of range. Use a whole number from 0 to {MAX_DELAY}.")
        for signal in plant.commands, plant.outputs, plant.disturbances:
            _check_signal(signal)
        self.response = None
        if response is not None:
            self.response = float(broadcast_setting(response, (), "the response", "positive")) / plant.sample_time
            if self.response > MAX_SAMPLES:
                raise InputError(
                    f"a response of {response:g} s is over {MAX_SAMPLES:,} samples. Ask for a faster one, or fit the "
                    "model again with a longer --sample-time."
                )
        self._set_point_range: Interval | None = None
        self.tracked = _tracked(plant, track)
        self.commands, self.outputs = _limits(plant, limits or {})
        self.output_scale, self.disturbance_scale = trained_range(plant.outputs), trained_range(plant.disturbances)
        self.max_move = np.full(plant.commands.size, math.inf)
        for name, rate in (rates or {}).items():
            k = looked_up(name, _indices(plant.commands), "command")
            per_second = broadcast_setting(rate, (), f"the rate of '{name}'", "positive")
            self.max_move[k] = per_second * plant.sample_time / self.commands.radius[k]
            if self.max_move[k] < 0.5 / MAX_SAMPLES:
                raise InputError(
                    f"at {rate:g} a second, '{name}' needs over {4 * MAX_SAMPLES:,} samples to cross its range. Allow "
                    "a faster rate, or fit the model again with a longer --sample-time."
                )

    def within(self, set_point_range: Interval) -> Goals:
        """The same goals, with set points that saturate at these ends."""
        confined = copy(self)
        vars(confined).pop("inputs", None)
        confined._set_point_range = set_point_range
        return confined

    @property
    def is_confined(self) -> bool:
        return self._set_point_range is not None

    @property
    def set_point_scale(self) -> Interval:
        return self.output_scale.at(self.tracked)

    @property
    def scaled_limits(self) -> Interval:
        """Of the outputs."""
        return Interval(*scaled(np.array(self.outputs), self.output_scale))

    @property
    def limits_untracked(self) -> bool:
        return bool(np.isfinite(np.delete(self.outputs, self.tracked, axis=1)).any())

    @cached_property
    def inputs(self) -> list[Value]:
        """Of `step`: the measured outputs, the set points, and any measured disturbances."""
        wanted = part(self.plant.outputs, self.tracked, "set points")
        wanted = replace(wanted, labels=tuple(f"{label} set point" for label in wanted.labels))
        wanted = replace(wanted, range=self._set_point_range or wanted.range)
        disturbances = [as_input(self.plant.disturbances)] if self.plant.disturbances.size else []
        # A reading that is clipped hides a runaway just when the law must act.
        sensed = self.output_scale.widened(SENSED).hull(self.plant.measured.range)
        return [as_input(replace(self.plant.measured.signal, range=sensed)), as_input(wanted), *disturbances]

    @cached_property
    def applied(self) -> Value:
        """What `manual` takes after the inputs of `step`."""
        return as_input(replace(self.plant.commands, name="applied", range=self.commands))

    @property
    def command_signal(self) -> Signal:
        return replace(self.plant.commands, role="output", range=self.commands, trained=None)

    def step_inputs(self, outputs: Array, set_points: Array, disturbances: Array) -> Array:
        """Rows for `step`, from scaled signals."""
        scales = self.output_scale, self.set_point_scale, self.disturbance_scale
        return np.hstack(list(map(physical, (outputs, set_points, disturbances), scales)))

    def scaled_inputs(self) -> tuple[Value, Value, Value]:
        """The outputs, the set points within the outputs' limits, and the disturbances."""
        measured, wanted, *disturbances = self.inputs
        limits = self.outputs.at(self.tracked)
        if np.isfinite(limits).any():
            wanted = tt.clip(wanted, *np.clip(limits, *wanted.range))
        return (
            scaled(measured, self.output_scale),
            scaled(wanted, self.set_point_scale),
            scaled(disturbances[0], self.disturbance_scale) if disturbances else tt.lift(np.zeros(0)),
        )


def scaled(values: Signals, scale: Interval) -> Signals:
    return (values - scale.middle) / scale.radius  # type: ignore[no-any-return]


def physical(values: Signals, scale: Interval) -> Signals:
    return values * scale.radius + scale.middle  # type: ignore[no-any-return]


def _indices(signal: Signal) -> dict[str, int]:
    return {label: k for k, label in enumerate(signal.labels)}


def _check_signal(signal: Signal) -> None:
    if signal.size > MAX_SIGNALS:
        raise InputError(
            f"the model has {signal.size} {signal.name}, and the limit is {MAX_SIGNALS}. Fit a model for each group of "
            "loops that interact."
        )
    for label, radius in zip(signal.labels, trained_range(signal).radius, strict=True):
        if radius <= 0:
            raise InputError(f"'{label}' never moved in the log. Fit the model without it, or record it moving.")


def _tracked(plant: PlantModel, track: Sequence[str] | None) -> Array:
    names = [track] if isinstance(track, str) else list(dict.fromkeys(track or plant.outputs.labels))
    tracked = np.sort([looked_up(name, _indices(plant.outputs), "output") for name in names])
    if not plant.commands.size:
        raise InputError("every input of the model is a disturbance, so there is nothing to command. Name fewer.")
    if len(tracked) > plant.commands.size:
        raise InputError(
            f"{len(tracked)} outputs ({', '.join(names)}) cannot each be held at a set point by "
            f"{plant.commands.size} command{'s' * (plant.commands.size > 1)} ({', '.join(plant.commands.labels)}). "
            f"Choose at most {plant.commands.size} with --track."
        )
    return tracked


def _limits(plant: PlantModel, given: Limits) -> tuple[Interval, Interval]:
    count = plant.commands.size
    logged = np.hstack([trained_range(plant.commands), trained_range(plant.outputs)])
    limits = np.hstack([logged[:, :count], np.outer([-math.inf, math.inf], np.ones(plant.outputs.size))])
    indices = {label: k for k, label in enumerate([*plant.commands.labels, *plant.outputs.labels])}
    for name, sides in given.items():
        k = looked_up(name, indices, "command or output")
        for side, limit in enumerate(sides):
            if limit is not None:
                limits[side, k] = broadcast_setting(limit, (), f"the limit of '{name}'")
        low, high = limits[:, k]
        if low >= high:
            raise InputError(f"the limits of '{name}' are {low:g} and {high:g}. The first must be the lower.")
        if low >= logged[1, k] or high <= logged[0, k]:
            raise InputError(
                f"the log held '{name}' from {logged[0, k]:g} to {logged[1, k]:g}, so the model knows nothing between "
                f"{low:g} and {high:g}. Change the limits, or record the plant there."
            )
    assert plant.commands.range
    for name, low, high, *known in zip(plant.commands.labels, *limits, *plant.commands.range, strict=False):
        if low < known[0] or high > known[1]:
            raise InputError(
                f"the model takes '{name}' only from {known[0]:g} to {known[1]:g}. Keep its limits within that, or "
                "record the plant over a wider range."
            )
    return Interval(*limits[:, :count]), Interval(*limits[:, count:])
