"""Learners, filters and control laws: functions that build a Program."""

from .dithering import dither
from .ekf import Ekf
from .ensembles import ensemble
from .envelope import envelope_protection
from .estimator import Unknown, estimate_covariance, with_estimator
from .fast_model import FastModel
from .gradient import Momentum, Window
from .learner import Learner, learning_entry, with_learner
from .lqi import Lqi, ScheduledLqi
from .methods import learner_from
from .mismatch import Adaptation
from .mpc import Mpc, with_mpc
from .mrac import Mrac
from .online_models import GrayBox, linear_model, neural_model, quadratic_model
from .pid import Pid, pid_controller
from .plant_model import OperatingPoint, PlantModel
from .reference_model import ReferenceModel
from .spsa import Spsa, spsa_controller
from .supervising import Trip, supervisor
from .tracker import Tracker

__all__ = [
    "Adaptation",
    "Ekf",
    "FastModel",
    "GrayBox",
    "Learner",
    "Lqi",
    "Momentum",
    "Mpc",
    "Mrac",
    "OperatingPoint",
    "Pid",
    "PlantModel",
    "ReferenceModel",
    "ScheduledLqi",
    "Spsa",
    "Tracker",
    "Trip",
    "Unknown",
    "Window",
    "dither",
    "ensemble",
    "envelope_protection",
    "estimate_covariance",
    "learner_from",
    "learning_entry",
    "linear_model",
    "neural_model",
    "pid_controller",
    "quadratic_model",
    "spsa_controller",
    "supervisor",
    "with_estimator",
    "with_learner",
    "with_mpc",
]
