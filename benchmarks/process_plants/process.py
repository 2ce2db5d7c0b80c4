"""What the plants share: limits, a gain factor, a load, dead time and noisy sensors."""

from abc import ABC, abstractmethod
from collections import deque

import numpy as np

Row = tuple[float, ...]


class Process(ABC):
    """A trimtab `Plant` that starts at rest under `rest_command`.

    It feels rest_command + gain (command - rest_command) + load, so a change of `gain` leaves it at rest. `truth` is
    the outputs, and `measure` gives them with noise, followed by the measured `disturbance`. With a `batch` shape, that
    many copies run side by side under the same noise, and every row gains that leading axis.
    """

    sample_time: float
    command_columns: tuple[str, ...]  # as a log heads them
    output_columns: tuple[str, ...]
    disturbance_columns: tuple[str, ...] = ()
    rest_command: Row
    low: Row  # of the actuators
    high: Row
    noise: float  # standard deviation of each output's sensor
    dead_time = 0  # samples
    disturbance: Row = ()

    def __init__(self, rng: np.random.Generator, batch: tuple[int, ...] = ()) -> None:
        self.rng = rng
        self.batch = batch
        self.gain = 1.0
        self.load: float | Row | np.ndarray = 0.0
        self._in_transit = deque([self.for_each_copy(self.rest_command)] * self.dead_time)
        self.start()

    @abstractmethod
    def start(self) -> None:
        """Put the plant at rest."""

    @abstractmethod
    def advance(self, felt: np.ndarray) -> None:
        """Hold the command, as the plant feels it, for one sample."""

    @property
    @abstractmethod
    def truth(self) -> np.ndarray: ...

    def sense(self) -> np.ndarray:
        return self.truth + self.rng.normal(0, self.noise, len(self.output_columns))

    def measure(self) -> np.ndarray:
        if not self.disturbance_columns:
            return self.sense()
        return np.concatenate([self.sense(), self.for_each_copy(self.disturbance)], axis=-1)

    def step(self, command: np.ndarray) -> np.ndarray:
        limited = np.minimum(np.maximum(command, self.low), self.high)
        self._in_transit.append(self.rest_command + self.gain * (limited - self.rest_command) + self.load)
        self.advance(self._in_transit.popleft())
        return self.measure()

    def for_each_copy(self, row: Row | np.ndarray) -> np.ndarray:
        return np.zeros((*self.batch, 1)) + row


class OdeProcess(Process):
    """Differential equations, integrated by the midpoint rule. In `state`, the copies run along the last axis."""

    rest_state: Row
    sensed_states: tuple[int, ...] = (0,)
    substeps = 2

    @abstractmethod
    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The state's derivative, per second."""

    def start(self) -> None:
        self.state = self.for_each_copy(self.rest_state).T

    def advance(self, felt: np.ndarray) -> None:
        x, u = self.state, felt.T
        h = self.sample_time / self.substeps
        for _ in range(self.substeps):
            x = x + h * self.rates(x + h / 2 * self.rates(x, u), u)
        self.state = x

    @property
    def truth(self) -> np.ndarray:
        return self.state.take(self.sensed_states, axis=0).T
