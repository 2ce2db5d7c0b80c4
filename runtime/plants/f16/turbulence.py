"""Dryden turbulence, in the form that MIL-F-8785C gives for flight well clear of the ground."""

import math

import numpy as np

SCALE_LENGTH = 533.4  # m
_ROOT_THREE = math.sqrt(3.0)


class Dryden:
    """Gusts along and across the flight path, each of `intensity` m/s rms: about 1.5 is light and 3 moderate."""

    def __init__(self, intensity: float, seed: int | np.random.Generator = 0) -> None:
        self.intensity = intensity
        self._random = np.random.default_rng(seed)
        self._along = self._first = self._second = 0.0

    def advance(self, distance: float) -> tuple[float, float]:
        """The headwind and the updraught, in m/s, after flying `distance` metres further."""
        travelled = distance / SCALE_LENGTH
        decay = math.exp(-travelled)
        along, across = (math.sqrt(1.0 - decay * decay) * self._random.standard_normal(2)).tolist()
        # Across the path, (1 + sqrt(3) s) / (1 + s)^2 is written as two equal lags in a row.
        self._along = decay * self._along + along
        self._second = decay * (self._second + travelled * self._first) + travelled / 2 * across
        self._first = decay * self._first + across
        updraught = (_ROOT_THREE * self._first + (1.0 - _ROOT_THREE) * self._second) / math.sqrt(2.0)
        return self.intensity * self._along, self.intensity * updraught
