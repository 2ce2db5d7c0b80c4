"""Lowering: from a calibrated Program to statements whose every scale, shift, layout and buffer is settled."""

from .context import Analysis
from .driver import lower

__all__ = ["Analysis", "lower"]
