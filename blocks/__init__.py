"""Learners, filters and control laws: functions that build a Program."""

from .ekf import Ekf, with_ekf

__all__ = ["Ekf", "with_ekf"]
