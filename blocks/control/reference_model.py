"""How a tracked signal should answer a change of its goal."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ...codegen import Array, InputError


@dataclass(frozen=True)
class ReferenceModel:
    """r'' = frequency^2 (goal - r) - 2 damping frequency r', with the frequency in rad/s. Its state is (r, r')."""

    frequency: float
    damping: float
    sample_time: float

    def __post_init__(self) -> None:
        if not all(0 < value < np.inf for value in (self.frequency, self.damping, self.sample_time)):
            raise InputError("a reference model's frequency, damping and sample time must all be above zero.")

    @cached_property
    def transition(self) -> Array:
        """The next state is transition @ (r, r', goal), exactly, for a goal held over the sample."""
        from scipy.linalg import expm  # here, since every compile imports the blocks

        stiffness = self.frequency**2
        rates = np.array([[0, 1, 0], [-stiffness, -2 * self.damping * self.frequency, stiffness], [0, 0, 0]])
        return np.asarray(expm(rates * self.sample_time)[:2])

    def response(self, goals: ArrayLike, start: float) -> Array:
        """r at the instant at which each goal is given, from rest at `start`."""
        from scipy.signal import lfilter, ss2tf

        numerator, denominator = ss2tf(self.transition[:, :2], self.transition[:, 2:], [[1, 0]], [[0]])
        return np.asarray(start + lfilter(numerator[0], denominator, np.asarray(goals, np.float64) - start))
