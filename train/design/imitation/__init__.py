"""A small network in place of a predictive controller's solver."""

from .check import Comparison
from .imitate import Imitation, imitate_mpc

__all__ = ["Comparison", "Imitation", "imitate_mpc"]
