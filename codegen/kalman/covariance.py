"""A Kalman filter's covariance, as the builder offers it."""

from __future__ import annotations

import numpy as np

from ..builder.value import Operand, Value, declare, join, lift
from ..errors import InputError
from ..ir.entries import Signal
from ..ir.graph import Array
from . import fixed, floating
from .operations import kalman_predict, kalman_update
from .settings import Measurement, Transition


class Covariance:
    """Unknowns are in units of their largest deviation, and measurements in units of their noise.

    `factors` is a state. Its update must be what `updated` or `predicted` gives.
    """

    def __init__(self, settings: Measurement, variances: Array | float = 1.0) -> None:
        self._settings, initial = settings, settings.initial_factors(variances)
        self.factors = declare(Signal("(covariance)", initial.shape, "covariance", initial=initial))

    def updated(self, jacobian: Value, innovations: Operand) -> tuple[Value, Value]:
        """The correction to the unknowns, and the next factors. The Jacobian is [measurement, unknown]."""
        settings, innovations = self._settings, lift(innovations)
        if (jacobian.size, innovations.size) != (settings.rows * settings.size, settings.rows):
            raise InputError(f"this filter takes {settings.rows} innovations, each with {settings.size} derivatives.")
        correction, factors = kalman_update(settings, self.factors.node, jacobian.node, innovations.node)
        return Value(correction, (settings.size,)), Value(factors, self.factors.shape)

    def predicted(self, rows: list[Value], nonzero: Array, drift: Array) -> Value:
        """The factors of F P F' + diag(drift)^2. Of F's rows, only the entries marked `nonzero` are computed."""
        size = self._settings.size
        if self._settings.blocks != (size,) or (np.shape(nonzero), np.shape(drift)) != ((size, size), (size,)):
            raise InputError(f"a prediction needs one block, {size} x {size} derivatives and {size} drifts.")
        pattern = np.array(nonzero, bool)
        pattern[0, 0] = True  # C has no empty arrays
        entries = join(row[kept] for row, kept in zip(rows, pattern, strict=True))
        transition = Transition(tuple(drift.tolist()), tuple(pattern.ravel().astype(int).tolist()))
        return Value(kalman_predict(transition, self.factors.node, entries.node), self.factors.shape)

    @staticmethod
    def matrix(factors: Array, size: int) -> Array:
        """From the factors in a runner's state."""
        return (floating.covariance if factors.dtype.kind == "f" else fixed.covariance)(factors, size)
