"""A test flight: set-point steps, loads and changes of the plant."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .process import Process, Row

Law = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (outputs and disturbances as measured, set points) -> commands


class Flight(NamedTuple):
    """Each is [samples, *batch, signals]."""

    errors: np.ndarray  # of the true outputs
    commands: np.ndarray


@dataclass(frozen=True)
class Scenario:
    samples: int
    steps: Mapping[int, Row]  # the set points from each sample on
    events: Mapping[int, tuple[str, float | Row]]  # an attribute of the plant, and its value from each sample on
    delay: int = 1  # samples before a command acts

    @property
    def set_points(self) -> np.ndarray:
        starts = sorted(self.steps)
        return np.repeat([self.steps[start] for start in starts], np.diff([*starts, self.samples]), axis=0).astype(
            float
        )

    @property
    def stretches(self) -> list[range]:
        """The samples from each step or event to the next, without the rest before the first."""
        starts = sorted({*self.steps, *self.events} - {0})
        return [range(start, end) for start, end in pairwise([*starts, self.samples])]

    def fly(self, plant: Process, law: Law, extra_delay: int = 0) -> Flight:
        """Unlike trimtab's `closed_loop`, this takes a batch of plants."""
        waiting = deque([plant.for_each_copy(plant.rest_command)] * (self.delay + extra_delay))
        measured = plant.measure()
        errors, commands = [], []
        for sample, set_point in enumerate(self.set_points):
            if sample in self.events:
                setattr(plant, *self.events[sample])
            errors.append(plant.truth - set_point)
            commands.append(np.array(law(measured, set_point), float))
            waiting.append(commands[-1])
            measured = plant.step(waiting.popleft())
        return Flight(np.array(errors), np.array(commands))
