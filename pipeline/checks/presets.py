"""Calls from a state that is set directly, since inputs may take days to drive an integrator to its bounds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

import numpy as np

from ...codegen.ir.graph import Array, Interval
from ...codegen.lir.state_bounds import state_bounds
from ...codegen.lir.statements import Assign, Call, Lowered, Port
from ...codegen.lir.strict_interpreter import StrictExact
from ...codegen.ranges import sampling
from ...runtime.runners import ExactRunner
from .test_vectors import EFFORT, Calls, Script

FEWEST_MIXED, MAX_MIXED = 4, 32  # trials of an entry in which each element is placed at random
ROW_COST = 100  # of a trial, in rows of a script that calls its function on many at once


def preset_scripts(lowered: Lowered, golden: list[Calls], seed: int) -> list[list[Calls]]:
    """The golden calls give values to the states that have no bounds."""
    rng = np.random.default_rng(seed)
    bounds = state_bounds(lowered)
    if not (bounds or "reset" in lowered.functions):
        return []
    weights = sum(buffer.size for buffer in lowered.buffers("constant", "state"))
    mixed = int(np.clip(EFFORT / (ROW_COST * weights + 1), FEWEST_MIXED, MAX_MIXED))
    exact = ExactRunner(lowered, StrictExact)
    scripts = []
    encoder = ExactRunner(lowered)
    for call in lowered.calls.values():
        for choice, fraction in [*product(range(4), (0.0, 1.0)), *[(None, None)] * mixed]:
            usual = golden[rng.integers(len(golden))].state
            preset = {b.name: _placed(usual[b.name], ends, choice, rng) for b, ends in bounds.items()}
            # The bounds are read from the program. A state that they allow may still be one that it cannot reach.
            with suppress(OverflowError):
                script = Script(exact)
                script.record(call.name, *_arguments(encoder, call, fraction, rng), preset=preset)
                script.record("step", *_arguments(encoder, lowered.calls["step"], None, rng))
                scripts.append(script.calls)
    return [*scripts, *_over_dirty_state(lowered, rng)]


def _over_dirty_state(lowered: Lowered, rng: np.random.Generator) -> Iterator[list[Calls]]:
    """`reset` and `restore` must replace every element of what is learned."""
    if "reset" not in lowered.functions:
        return
    exact = ExactRunner(lowered)
    saved, factory = exact.raw("save").outputs, exact.state()
    written = {s.target.buffer.name for s in lowered.functions["reset"].body if isinstance(s, Assign)}
    for function, *arguments in ("reset",), ("restore", saved):
        script = Script(exact)
        script.record(function, *arguments, preset={name: factory[name] + 1 for name in factory if name in written})
        script.record("step", *_arguments(exact, lowered.calls["step"], None, rng))
        yield script.calls


def _arguments(exact: ExactRunner, call: Call, fraction: float | None, rng: np.random.Generator) -> Iterator[Array]:
    """One row of codes for each argument: at this fraction of its range, or anywhere."""
    ports = call.inputs, exact.lowered.calls["step"].outputs
    for encoder, port in zip(call.encoders, ports, strict=False):
        assert port
        yield exact.raw(encoder, _point(port, fraction, rng)).outputs


def _point(port: Port, fraction: float | None, rng: np.random.Generator) -> Array:
    if fraction is not None:
        return np.asarray(port.low * (1 - fraction) + port.high * fraction)
    return np.asarray(rng.choice(sampling.uniform_with_corners(Interval(port.low, port.high), 2, rng)))


def _placed(usual: Array, ends: Interval, choice: int | None, rng: np.random.Generator) -> Array:
    """Choices 0 to 3 are the two bounds and their neighbours. None chooses for each element, between them too."""
    low, high = (np.where(np.isfinite(end), end, usual).astype(usual.dtype) for end in ends)
    if usual.dtype == np.float32:
        inside = np.nextafter(low, high), np.nextafter(high, low)
    else:
        inside = low + (low < high), high - (low < high)
    fractions = rng.random(len(usual))
    candidates = np.array([low, high, *inside, (low * (1 - fractions) + high * fractions).astype(usual.dtype), usual])
    return np.asarray(
        candidates[rng.integers(len(candidates), size=len(usual)) if choice is None else choice, range(len(usual))]
    )
