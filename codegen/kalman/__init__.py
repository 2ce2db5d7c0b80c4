"""Kalman filters on a factored covariance, which rounding cannot make indefinite."""

from .operations import KALMAN, kalman_predict, kalman_update
from .settings import Measurement, Transition

__all__ = ["KALMAN", "Measurement", "Transition", "kalman_predict", "kalman_update"]
