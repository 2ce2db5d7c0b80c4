"""Prints a lowered program as C. Every numeric decision was made before this."""

from .files import CODING, emit, host_driver, port_macros
from .text import checked_prefix, prefix_from

__all__ = ["CODING", "checked_prefix", "emit", "host_driver", "port_macros", "prefix_from"]
