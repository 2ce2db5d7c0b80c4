"""Recursive least squares on one layer, whose outputs share their regressors and so one covariance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ... import codegen as tt
from ...codegen import Covariance, InputError, Measurement, Value
from ..memory import learner_state
from .base import Learner
from .ekf import check_drift
from .sample import Sample, Steps

MAX_SMOOTHING = 0.95
# Integers round a step in proportion to the largest that it could be, so both of its factors are bounded.
MAX_RESIDUAL = 32.0  # times the noise
MAX_GAIN = 0.5  # all that a variance of at most one allows


@dataclass(frozen=True, kw_only=True)
class LeastSquares(Learner):
    """The weights are in prior deviations, so a regressor is the outputs' derivative by one, in units of their noise.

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

    def steps(self, sample: Sample) -> Steps:
        covariance = Covariance(Measurement(self.blocks, (0,), self.drift**2))
        memory = 1 / (1 - self.smoothing)
        max_residual = np.full(sample.target.size, memory * MAX_RESIDUAL)
        max_regressor = memory * tt.bounds([self.regressors])[0].magnitude
        past = learner_state("(past regressors)", len(max_regressor), -max_regressor, max_regressor)
        past_residuals = learner_state("(unexplained)", len(max_residual), -max_residual, max_residual)
        # An outlier or a huge sample is scaled down as a whole, which leaves it a true equation of less weight.
        latest = (sample.target - sample.network.predicted) / sample.noise
        huber_weight = tt.minimum(
            tt.min(sample.huber_weight), MAX_RESIDUAL / tt.maximum(tt.max(abs(latest)), MAX_RESIDUAL)
        )
        row = self.smoothing * past + huber_weight * self.regressors
        residuals = tt.clip(self.smoothing * past_residuals + huber_weight * latest, -max_residual, max_residual)

        # The correction for an innovation of one is the gain, which serves every output.
        correction, factors = covariance.updated(row, [1.0])
        gain = tt.clip(correction, -MAX_GAIN, MAX_GAIN)
        posterior_residuals = residuals * (1 - tt.clip(gain @ row, 0.0, 1.0))
        kept = {covariance.factors: factors, past: row, past_residuals: posterior_residuals}
        return Steps([residuals[:, None] * gain], kept)
