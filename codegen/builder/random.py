"""Seeded random numbers that are the same in float64, in ONNX and in the C at every precision.

The generator is the additive one of Mitchell and Moore, x[n] = x[n - 24] + x[n - 55] modulo a power of two. It needs
only small integers, which every arithmetic here keeps exactly. It is for dither and search, not for secrets.
"""

from __future__ import annotations

import numpy as np

from ..errors import InputError
from ..ir.graph import named
from .value import Turn, Value, concatenate, loop, state, where

LONG_LAG, SHORT_LAG, MODULUS = 55, 24, 4096


def random_state(name: str, seed: int = 0) -> Value:
    """The state of a generator. Each draw gives its next value, which belongs in the entry's updates."""
    start = np.random.default_rng(seed).integers(MODULUS, size=LONG_LAG)
    start[0] |= 1  # the period is only long if some number is odd
    return state(name, LONG_LAG, initial=start, low=0, high=MODULUS - 1)


def _draw(generator: Value, count: int) -> tuple[Value, Value]:
    if generator.shape != (LONG_LAG,) or count < 1:
        raise InputError("a draw needs a generator from random_state(), and a count of at least one.")
    iterations = -(-count // SHORT_LAG)
    each = -(-count // iterations)

    def advance(_: Turn | None, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        (history,) = carried
        total = history[:each] + history[LONG_LAG - SHORT_LAG :][:each]
        drawn = where(total > MODULUS - 1, total - MODULUS, total)
        return [concatenate([history[each:], drawn])], [drawn]

    with named("random"):
        (next_state,), (drawn,) = (
            advance(None, [generator]) if iterations == 1 else loop(iterations, advance, [generator])
        )
    return drawn.reshape(-1)[:count], next_state


def random_uniform(generator: Value, count: int) -> tuple[Value, Value]:
    """Numbers spread evenly between -1 and 1, and the generator's next state."""
    drawn, next_state = _draw(generator, count)
    return (drawn + 0.5) * (2 / MODULUS) - 1.0, next_state


def random_signs(generator: Value, count: int) -> tuple[Value, Value]:
    """Numbers that are -1 or 1, and the generator's next state."""
    drawn, next_state = _draw(generator, count)
    return 2.0 * (drawn > MODULUS // 2 - 1) - 1.0, next_state
