"""A controller's settings, checked against its plant.

Design works in scaled units: a command runs from -1 to 1 between its limits, and any other signal does so over
its trained range.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .... import codegen as tt
from ....codegen import Array, InputError, Interval, Signal, Value
from ...arguments import broadcast_setting, looked_up
from ...plants.model import PlantModel
from ...plants.signals import joined, part, trained_range
from .settings import Mpc


class Cost(NamedTuple):
    """The weights of each sample's squared, scaled errors, changes of command, and commands."""

    outputs: Array
    change: Array
    command: Array


class Problem:
    """y is the outputs that the controller measures, in the plant's order, and then any states that have limits.

    `signal` describes y, and `values` computes it. `tracked`, `weighted`, `limited`, `fed_back` and `sensed` index it.
    """

    def __init__(self, plant: PlantModel, mpc: Mpc) -> None:
        self.plant = plant
        self.learns = any(entry.learns for entry in plant.program.entries.values())
        if mpc.linear and self.learns:
            raise InputError("a fixed linearisation would ignore what the model learns. Leave `linear` out.")
        if not plant.command_inputs:
            raise InputError("the model has no command to choose. Name an input in `command`.")
        only, *others = plant.command_inputs
        self.command: Signal = plant.commands if others else replace(only.signal, trained=plant.commands.trained)
        self.limits = _command_limits(self.command, mpc)
        radius = self.limits.radius
        rate = 2 * radius if mpc.rate is None else broadcast_setting(mpc.rate, radius.size, "`rate`", "positive")
        self.rate = rate / radius
        self.preferred = (np.clip(0.0, *self.limits) - self.limits.middle) / radius

        outputs = plant.outputs
        self.fitted = any(not np.array_equal(trained_range(s), np.array(s.range)) for s in (outputs, plant.commands))
        tracked, weights = _tracked_and_weights(outputs, mpc)
        everything = joined("y", [outputs, plant.states]) if mpc.limits else outputs
        bounds = _soft_limits(everything, mpc)
        limited = np.isfinite(bounds.low) | np.isfinite(bounds.high)
        fed_back = np.hstack([[signal.role != "output"] * signal.size for signal in plant.observed])
        wanted = limited.copy()
        wanted[: outputs.size] |= (weights > 0) | fed_back | mpc.outputs_first
        rows = np.flatnonzero(wanted)
        sensors = rows[rows < outputs.size]
        self.signal = part(everything, rows, "y")
        self.values = tt.join([*plant.observed.values(), *(plant.next_state if mpc.limits else [])])[rows]
        self.centre, self.unit = trained_range(self.signal).middle, nonzero(trained_range(self.signal).radius)
        self.noise = plant.noise[sensors] / self.unit[: len(sensors)]
        self.weights = np.append(weights[sensors], np.zeros(len(rows) - len(sensors)))
        self.tracked, self.weighted = np.flatnonzero(tracked[sensors]), np.flatnonzero(self.weights)
        self.limited, self.bounds = np.flatnonzero(limited[rows]), bounds.at(rows)
        self.sensors, self.all_weights = len(sensors), tuple(weights.tolist())
        self.sensed = np.flatnonzero(~fed_back[sensors])
        given = [label for value in plant.fed_back for label in value.signal.element_names()]
        self.fed_back = np.array([self.signal.labels.index(label) for label in given], int)  # in the order of x

    def cost(self, mpc: Mpc) -> Cost:
        count, calm = self.command.size, self.limits.radius**2 / mpc.aggressiveness**4
        command = broadcast_setting(mpc.command_penalty, count, "`command_penalty`", "zero or positive")
        assert mpc.change_penalty is not None
        change = broadcast_setting(
            mpc.change_penalty, count, "`change_penalty`", "zero or positive" if command.all() else "positive"
        )
        return Cost(self.weights * self.unit**2, change * calm, command * calm)

    @property
    def soft_limits(self) -> Interval:
        """Of the limited signals, scaled. A side with no limit is put well beyond the signal's range."""
        assert self.signal.range
        bounds = np.clip(self.bounds, *self.signal.range.widened(2))
        return Interval(*(bounds - self.centre) / self.unit).at(self.limited)

    def physical(self, commands: Value) -> Value:
        return commands * self.limits.radius + self.limits.middle

    def scaled(self, commands: Value) -> Value:
        return tt.clip((commands - self.limits.middle) / self.limits.radius, -1.0, 1.0)


def nonzero(radius: Array) -> Array:
    return np.where(radius > 0, radius, 1.0)


def _tracked_and_weights(outputs: Signal, mpc: Mpc) -> tuple[Array, Array]:
    tracked = np.full(outputs.size, mpc.track is None)
    indices = {label: k for k, label in enumerate(outputs.labels)}
    for name in [mpc.track] if isinstance(mpc.track, str) else mpc.track or ():
        tracked[looked_up(name, indices, "output")] = True
    default: ArrayLike = tracked / nonzero(trained_range(outputs).radius) ** (2 * (mpc.change_penalty is None))
    given = default if mpc.weights is None else mpc.weights
    weights = broadcast_setting(given, outputs.size, "`weights`", "zero or positive")
    if not weights.any():
        raise InputError("no output has a weight, so there is nothing to control. Give one a positive weight.")
    if mpc.track is not None and not (tracked.any() and weights[tracked].all()):
        raise InputError("`track` must name at least one output, and each of those needs a positive weight.")
    return tracked & (weights > 0), weights


def _soft_limits(signal: Signal, mpc: Mpc) -> Interval:
    assert signal.range
    bounds = np.outer([-np.inf, np.inf], np.ones(signal.size))
    indices = {label: signal.labels.index(label) for label in signal.labels}
    for name, sides in mpc.limits.items():
        k = looked_up(name, indices, "output or state")
        if np.array(sides, object).shape != (2,):
            raise InputError(f"the limits of '{name}' are {sides!r}. Give (low, high), with None for no limit.")
        for side, given in enumerate(sides):
            if given is not None and given != bounds[side, k]:
                bounds[side, k] = broadcast_setting(given, (), f"a limit of '{name}'")
        low, high = signal.range.low[k], signal.range.high[k]
        if not max(bounds[0, k], low) < min(bounds[1, k], high):
            raise InputError(f"the limits of '{name}' leave it no room in its range, {low:g} to {high:g}. Widen them.")
    return Interval(*bounds)


def _command_limits(command: Signal, mpc: Mpc) -> Interval:
    assert command.range
    sides = zip(trained_range(command), (mpc.low, mpc.high), strict=True)
    low, high = (trained if given is None else given for trained, given in sides)
    limits = Signal.checked(command.name, command.size, "input", low, high).range
    assert limits
    if np.any(limits.low < command.range.low) or np.any(limits.high > command.range.high) or not limits.radius.all():
        raise InputError(
            f"the limits of '{command.name}' must differ, and lie within the range that the model declares for it. "
            "Change `low` and `high`, or that range."
        )
    return limits
