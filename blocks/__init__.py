"""Learners, filters and control laws: functions that build a Program."""

from .ekf import Ekf
from .estimator import Unknown, estimate_covariance, with_estimator
from .gradient import Momentum, Window
from .learner import Learner, with_learner
from .methods import learner_from

__all__ = [
    "Ekf",
    "Learner",
    "Momentum",
    "Unknown",
    "Window",
    "estimate_covariance",
    "learner_from",
    "with_estimator",
    "with_learner",
]
