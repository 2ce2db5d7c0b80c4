"""A PID in NumPy, independent of the product's, that runs many sets of gains at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Gains(NamedTuple):
    """Per sample. Each is a scalar, or has a value for each command along its last axis."""

    kp: ArrayLike
    ki: ArrayLike
    kd: ArrayLike = 0.0
    set_point_weight: ArrayLike = 1.0
    filter_pole: ArrayLike = 0.3
    pairing: tuple[int, ...] = (0,)  # the output that each command controls


class Pid:
    """A set-point weight, a filtered derivative of the measurement, conditional integration and a bumpless start."""

    def __init__(self, gains: Gains, first_command: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        self.gains = gains
        self.low, self.high = np.asarray(low), np.asarray(high)
        self.integral = np.asarray(first_command)
        self.derivative = 0.0
        self.previous: np.ndarray | None = None

    def __call__(self, measured: np.ndarray, set_point: np.ndarray) -> np.ndarray:
        kp, ki, kd, weight, pole, pairing = self.gains
        y, r = measured.take(pairing, axis=-1), set_point.take(pairing)
        if self.previous is None:
            self.previous = y
            self.integral = self.integral - kp * (weight - 1) * r
        self.derivative = pole * self.derivative + (1 - pole) * (y - self.previous)
        self.previous = y
        wanted = kp * (weight * r - y) + self.integral - kd * self.derivative
        command = np.minimum(np.maximum(wanted, self.low), self.high)
        increment = ki * (r - y)
        self.integral = self.integral + np.where((wanted - command) * increment > 0, 0, increment)
        return command
