"""The design of an ensemble of tracking controllers for a family of plants."""

from .design import Design, EnsembleDesigner
from .modes import Mode
from .task import Task

__all__ = ["Design", "EnsembleDesigner", "Mode", "Task"]
