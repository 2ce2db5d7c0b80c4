"""Lowering: from a calibrated Program to statements whose every scale, shift, layout and buffer is settled."""

from .assemble import lower
from .context import Analysis

__all__ = ["Analysis", "lower"]
