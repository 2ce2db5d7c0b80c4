"""Recursive least squares on one layer, whose outputs share their regressors and so one covariance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ... import codegen as tt
from ...codegen import Covariance, InputError, Measurement, Value
from ..memory import learner_state
from .base import Learner
from .ekf import check_drift
from .sample import Lesson, Steps

MAX_SMOOTHING = 0.95
# Integers round a step in proportion to the largest that it could be, so both of its factors are bounded.
LARGEST_ERROR = 32.0  # times the noise
LARGEST_GAIN = 0.5  # all that a variance of at most one allows


@dataclass(frozen=True, kw_only=True)
class LeastSquares(Learner):
    """The weights are in prior deviations, so a regressor is the outputs' slope with one, in units of their noise.

    Noise on a measured output enters two successive changes with opposite signs. Low-pass filtering both sides
    of the regression lets those cancel, while the signal adds up.
    """

    regressors: Value
    blocks: tuple[int, ...]
    drift: float
    smoothing: float

    def __post_init__(self) -> None:
        check_drift(self.drift)
        if not 0 <= self.smoothing <= MAX_SMOOTHING:
            raise InputError(f"a smoothing of {self.smoothing:g} is out of range. Use 0 to {MAX_SMOOTHING}.")

    @property
    def description(self) -> str:
        return "recursive least squares"

    def steps(self, lesson: Lesson) -> Steps:
        covariance = Covariance(Measurement(self.blocks, (0,), self.drift**2))
        memory = 1 / (1 - self.smoothing)
        most = np.full(lesson.target.size, memory * LARGEST_ERROR)
        largest = memory * tt.bounds([self.regressors])[0].magnitude
        past = learner_state("(past regressors)", len(largest), -largest, largest)
        unexplained = learner_state("(unexplained)", len(most), -most, most)
        # A wild or huge sample is scaled down as a whole, which leaves it a true equation of less weight.
        latest = (lesson.target - lesson.network.predicted) / lesson.noise
        trust = tt.minimum(tt.min(lesson.trust), LARGEST_ERROR / tt.maximum(tt.max(abs(latest)), LARGEST_ERROR))
        row = self.smoothing * past + trust * self.regressors
        errors = tt.clip(self.smoothing * unexplained + trust * latest, -most, most)

        # The correction for an innovation of one is the gain, which serves every output.
        correction, factors = covariance.updated(row, [1.0])
        gain = tt.clip(correction, -LARGEST_GAIN, LARGEST_GAIN)
        left = errors * (1 - tt.clip(gain @ row, 0.0, 1.0))
        kept = {covariance.factors: factors, past: row, unexplained: left}
        return Steps([errors[:, None] * gain], kept)
