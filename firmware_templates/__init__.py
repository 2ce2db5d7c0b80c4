"""The C kernels and the Jinja templates that print generated files."""

from .environment import render

__all__ = ["render"]
