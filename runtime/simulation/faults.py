"""Faults that any plant can be given."""

from collections import deque
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ...codegen import InputError
from ...codegen.ir.graph import Array
from .loop import Plant


class Faulty:
    """A plant that is healthy for `at` seconds, and from then on has these faults.

    `changes` sets attributes of the plant. `delay` holds commands back by that many further samples. `bias` is added
    to the measurements, and `dropout` is the chance that one reads NaN; give one value for all, or one for each.
    """

    def __init__(
        self,
        plant: Plant,
        *,
        at: float = 0.0,
        changes: Mapping[str, object] | None = None,
        delay: int = 0,
        bias: ArrayLike = 0.0,
        dropout: ArrayLike = 0.0,
        seed: int | np.random.Generator = 0,
    ) -> None:
        self.plant = plant
        self.sample_time = plant.sample_time
        self._changes = dict(changes or {})
        self._bias, self._dropout = np.asarray(bias, np.float64), np.asarray(dropout, np.float64)
        if unknown := [name for name in self._changes if not hasattr(plant, name)]:
            raise InputError(f"the plant has no attribute '{unknown[0]}' to change. Check its spelling.")
        if not 0 <= at < np.inf or delay < 0 or not np.all((self._dropout >= 0) & (self._dropout <= 1)):
            raise InputError("a fault needs a time and a delay of zero or more, and a dropout between 0 and 1.")
        self._in_sensors = bool(self._bias.any() or self._dropout.any())
        self._commands: deque[Array] = deque(maxlen=delay + 1)
        self._random = np.random.default_rng(seed)
        self._healthy_steps = round(at / plant.sample_time)
        self._change_if_due()

    @property
    def truth(self) -> Array:
        return self.plant.truth

    def measure(self) -> Array:
        return self._sensed(self.plant.measure())

    def step(self, command: Array) -> Array:
        self._commands.append(np.array(command))
        measured = self.plant.step(self._commands[-1 if self._healthy_steps > 0 else 0])
        self._healthy_steps -= 1
        self._change_if_due()
        return self._sensed(measured)

    def _change_if_due(self) -> None:
        if self._healthy_steps == 0:
            for name, value in self._changes.items():
                setattr(self.plant, name, value)

    def _sensed(self, measured: Array) -> Array:
        if self._healthy_steps > 0 or not self._in_sensors:
            return measured
        if {self._bias.size, self._dropout.size} - {1, len(measured)}:
            raise InputError(f"the plant has {len(measured)} sensors. Give one bias and dropout for each, or for all.")
        return np.where(self._random.random(len(measured)) < self._dropout, np.nan, measured + self._bias)
