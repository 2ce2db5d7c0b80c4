"""The dense-layer kernels: a class for each family, which owns its layout, cost and templates."""

from .base import Cost, Kernel, Plan, Shape
from .formats import Formats

__all__ = ["Cost", "Formats", "Kernel", "Plan", "Shape"]
