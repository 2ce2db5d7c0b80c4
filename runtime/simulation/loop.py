"""A control law and a plant in closed loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ...blocks.plants.model import OperatingPoint, PlantModel
from ...blocks.plants.signals import trained_range
from ...codegen import InputError
from ...codegen.ir.graph import Array


class Plant(Protocol):
    """All that a closed loop asks of a simulator. Each array is one row of physical values."""

    @property
    def sample_time(self) -> float: ...

    @property
    def truth(self) -> Array:
        """Whatever should be recorded free of noise. No law sees it."""

    def measure(self) -> Array:
        """What the sensors read now, with NaN for a lost sample."""

    def step(self, command: Array) -> Array:
        """Hold a command for one sample, then measure."""


class SimulatedPlant:
    """A plant model as a `Plant`. It measures the outputs, with the model's noise, and then the disturbances.

    It starts at the point, or else from the model's initial state. `disturbances` and `noise` may be changed as it
    runs, and so may `effect` and `load`: the model is given effect * command + load. `truth` is the outputs.
    """

    def __init__(
        self, model: PlantModel, start: OperatingPoint | None = None, *, seed: int | np.random.Generator = 0
    ) -> None:
        self.model, self.sample_time, self.noise = model, model.sample_time, model.noise
        self.effect: ArrayLike = 1.0
        self.load: ArrayLike = 0.0
        middles = (trained_range(signal).middle for signal in (model.commands, model.disturbances))
        self.state, commands, self.disturbances = start[:3] if start else (np.array(model.states.initial), *middles)
        self.truth = model.observe(self.state, commands, self.disturbances)
        self._random = np.random.default_rng(seed)

    def measure(self) -> Array:
        return np.append(self._random.normal(self.truth, self.noise), self.disturbances)

    def step(self, command: Array) -> Array:
        felt = np.multiply(self.effect, command) + self.load
        self.state, self.truth = self.model.advance(self.state, felt, self.disturbances)
        return self.measure()


class Trace(NamedTuple):
    """Row k is the instant at which the law ran for the kth time."""

    time: Array
    measured: Array
    truth: Array
    commands: Array  # what the plant was given from that instant on
    outputs: Array  # all that the law gave at that instant


def closed_loop(
    plant: Plant | PlantModel,
    law: Callable[[int, Array], ArrayLike],
    steps: int,
    *,
    first_command: ArrayLike,
    delay: int = 1,
    events: Mapping[int, Callable[[], object]] | None = None,
) -> Trace:
    """Run law(step, measured) on the plant. Commands arrive `delay` samples late; `first_command` holds until then.

    The law gives a row that starts with the command; any further elements are only recorded. A command with a NaN
    in it, which is how a runner refuses a step, repeats the last one, as firmware would. events[k]() runs before the
    plant leaves instant k.
    """
    if steps < 1 or delay < 0:
        raise InputError(f"a closed loop needs at least one step and no negative delay, not {steps} and {delay}.")
    plant = SimulatedPlant(plant) if isinstance(plant, PlantModel) else plant
    latest = np.array(first_command, np.float64, ndmin=1)
    waiting = deque([latest] * delay)
    width = len(latest)
    measured = np.array(plant.measure())
    rows = []
    events = events or {}
    for step in range(steps):
        outputs = np.array(law(step, measured), np.float64, ndmin=1)
        if outputs.ndim > 1 or len(outputs) < width:
            raise InputError(f"the law gave an array shaped {outputs.shape}; the plant takes a row of {width}.")
        if not np.isnan(outputs[:width].sum()):
            latest = outputs[:width]
        waiting.append(latest)
        command = waiting.popleft()
        rows.append((measured, np.array(plant.truth), command, outputs))
        if step in events:
            events[step]()
        measured = np.array(plant.step(command))
    return Trace(plant.sample_time * np.arange(steps), *map(np.array, zip(*rows, strict=True)))
