"""How an engineer would log a plant: random steps of the commands, or of a rough PID's set point."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from .pid import Gains, Pid
from .process import Process

WANDER_SAMPLES = 200  # the time constant of a wandering load


class Steps(NamedTuple):
    """Uniform random levels, each held for a random number of samples."""

    low: float
    high: float
    shortest: int
    longest: int

    def draw(self, rng: np.random.Generator, samples: int, signals: int) -> np.ndarray:
        count = samples // self.shortest + 1
        levels = rng.uniform(self.low, self.high, (signals, count))
        holds = rng.integers(self.shortest, self.longest, (signals, count))
        return np.transpose([np.repeat(level, hold)[:samples] for level, hold in zip(levels, holds, strict=True)])


class Feedback(NamedTuple):
    gains: Gains
    set_points: Steps


@dataclass(frozen=True)
class Experiment:
    excitation: Steps  # the commands or, under feedback, the dither on them
    feedback: Feedback | None = None
    wander: float = 0.0  # standard deviation of an unmeasured load
    disturbance: Steps | None = None
    samples: int = 3000

    def run(self, plant: Process) -> np.ndarray:
        """Rows of time, commands, disturbances and outputs. A row's command acts after its outputs were measured."""
        rng = plant.rng
        outputs = len(plant.output_columns)
        excitation = self.excitation.draw(rng, self.samples, len(plant.command_columns))
        pole = np.exp(-1 / WANDER_SAMPLES)
        loads = lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(0, self.wander, self.samples))
        if self.disturbance:
            disturbances = self.disturbance.draw(rng, self.samples, len(plant.disturbance_columns))
        if self.feedback:
            set_points = self.feedback.set_points.draw(rng, self.samples, outputs)
            set_points[0] = plant.truth
            pid = Pid(self.feedback.gains, plant.rest_command, plant.low, plant.high)

        measured = plant.measure()
        rows = []
        for sample in range(self.samples):
            plant.load = loads[sample]
            if self.disturbance:
                plant.disturbance = tuple(disturbances[sample])
            correction = pid(measured, set_points[sample]) if self.feedback else 0.0
            command = np.clip(excitation[sample] + correction, plant.low, plant.high)
            rows.append([sample * plant.sample_time, *command, *plant.disturbance, *measured[:outputs]])
            measured = plant.step(command)
        return np.array(rows)
