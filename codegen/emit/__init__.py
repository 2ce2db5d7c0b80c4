"""Prints a lowered program as C. Every numeric decision was made before this."""

from .files import emit, host_driver
from .text import checked_prefix, prefix_from

__all__ = ["checked_prefix", "emit", "host_driver", "prefix_from"]
