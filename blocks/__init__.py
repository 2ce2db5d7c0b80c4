"""Learners, filters and control laws: functions that build a Program."""

from .ekf import Ekf
from .estimator import Unknown, estimate_covariance, with_estimator
from .gradient import Momentum, Window
from .learner import Learner, with_learner
from .lqi import Lqi, ScheduledLqi
from .methods import learner_from
from .reference_model import ReferenceModel

__all__ = [
    "Ekf",
    "Learner",
    "Lqi",
    "Momentum",
    "ReferenceModel",
    "ScheduledLqi",
    "Unknown",
    "Window",
    "estimate_covariance",
    "learner_from",
    "with_estimator",
    "with_learner",
]
