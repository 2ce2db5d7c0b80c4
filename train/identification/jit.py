"""Loops that numba compiles on first use."""

from collections.abc import Callable
from typing import Any

from numba import njit

Loop = Callable[..., Any]


def compiled(function: Loop, inline: str = "never") -> Loop:
    loop: Loop
    try:
        loop = njit(function, cache=True, inline=inline, error_model="numpy")
    except RuntimeError:  # no folder can be written, so each process compiles for itself
        loop = njit(function, inline=inline, error_model="numpy")
    return loop


def inlined(function: Loop) -> Loop:
    return compiled(function, "always")
