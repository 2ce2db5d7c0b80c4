"""Random steps on top of a controller's commands, so that a model can tell the actuators apart."""

from __future__ import annotations

from numpy.typing import ArrayLike

from ... import codegen as tt
from ...codegen import InputError, Program, Value
from ..arguments import broadcast_setting, range_of
from ..memory import wrapping_counter

MAX_SAMPLES = 30_000


def dither(
    commands: Value, size: ArrayLike, *, hold: int, fade: int | None = None, balanced: bool = False, seed: int = 0
) -> Program:
    """`step` adds `size` with a random sign to each command, inside its range. `commands` is made by input().

    The signs are drawn every `hold` samples, and the size falls evenly to nothing over `fade` samples.
    Balanced steps have their mean taken off, and so leave the commands' sum alone.
    """
    limits = range_of(commands, "commands")
    sizes = broadcast_setting(size, commands.shape, "the size", "positive")
    if not (1 <= hold <= MAX_SAMPLES and (fade is None or 1 <= fade <= MAX_SAMPLES)):
        raise InputError(f"a dither's hold and fade must be from 1 to {MAX_SAMPLES:,} samples.")
    with tt.named("dither"):
        generator = tt.random_state("generator", seed)
        clock, next_clock = wrapping_counter("clock", hold)
        held_signs = tt.state("signs", commands.shape, low=-1, high=1)
        new_signs, next_generator = tt.random_signs(generator, len(sizes))
        signs = tt.where(clock == 0, new_signs, held_signs)
        updates = {generator: next_generator, held_signs: signs, clock: next_clock}
        steps = sizes * signs - (tt.mean(sizes * signs) if balanced else 0)
        if fade:
            remaining = tt.state("samples left", initial=fade, low=0, high=fade)
            steps = steps * (remaining / fade)
            updates[remaining] = tt.maximum(remaining - 1, 0)
        dithered = tt.clip(commands + steps, *limits)
    return tt.program([commands], {f"dithered {commands.signal.name}": dithered}, updates)
