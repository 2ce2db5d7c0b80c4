"""Inputs drawn from a box of ranges, for calibrating and for measuring."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..ir.graph import Array, Interval
from ..ir.program import Program

SPAN_SAMPLES = 2000
HORIZON = 200


def _placed(box: Interval, fractions: Array) -> Array:
    """Fractions from 0 to 1 as points, with both ends exact."""
    return np.asarray(np.clip(box.low * (1 - fractions) + box.high * fractions, *box))


def uniform_with_corners(box: Interval, count: int, rng: np.random.Generator) -> Array:
    """Uniform samples, every fifth of them a corner: what an output's span is defined on."""
    fractions = rng.random((count, len(box.low)))
    fractions[::5] = fractions[::5].round()
    return _placed(box, fractions)


def thorough(box: Interval, shapes: Sequence[tuple[int, ...]], count: int, rng: np.random.Generator) -> Array:
    """The interior, faces and corners, with the centre, the point nearest zero and the two extreme corners."""
    pieces = []
    for shape in shapes:
        fractions = rng.random((count, *shape))
        # A window that holds still along its time axis drives a recurrent layer far harder than noise does.
        axes = [axis for axis in range(1, fractions.ndim) if fractions.shape[axis] > 1]
        for k, axis in enumerate(axes if len(axes) > 1 else []):
            held = slice(k, None, 2 * len(axes) + 1)
            fractions[held] = fractions[held].take([0], axis)
        pieces.append(fractions.reshape(count, -1))
    fractions = np.hstack(pieces)
    pinned = rng.random(fractions.shape) < np.resize([0.0, 0.5, 0.9, 1.0], count)[:, None]
    points = _placed(box, np.where(pinned, fractions.round(), fractions))
    return np.vstack([box.middle, np.clip(0, *box), box.low, box.high, points])


def clouds(box: Interval, centres: Array, count: int, rng: np.random.Generator) -> Array:
    """Points around the centres, at distances from a thousandth of the ranges to all of them."""
    sizes = 1000.0 ** -rng.random((count, 1))
    around = centres[np.arange(count) % len(centres)]
    return np.asarray(np.clip(around + sizes * box.radius * rng.uniform(-1, 1, around.shape), *box))


def held_steps(box: Interval, lanes: int, horizon: int, rng: np.random.Generator) -> Array:
    """Runs shaped [step, lane, element]: random steps and full-scale square waves, from fast to constant."""
    holds = np.rint(np.geomspace(1, horizon, lanes)).astype(int)
    segment = np.arange(horizon)[:, None] // holds
    fractions = rng.random((horizon, lanes, len(box.low)))[segment, np.arange(lanes)]
    fractions[:, 1::3] = fractions[:, 1::3].round()
    fractions[:, 2::3] = np.abs(fractions[0, 2::3].round() - segment[:, 2::3, None] % 2)
    return _placed(box, fractions)


def hovering(box: Interval, centres: Array, lanes: int, horizon: int, rng: np.random.Generator) -> Array:
    """Runs that each stay near a centre, as a loop does near its operating point."""
    sizes = 0.3 * 300.0 ** -rng.random((lanes, 1))
    offsets = held_steps(Interval(-box.radius, box.radius), lanes, horizon, rng)
    return np.asarray(np.clip(centres[np.arange(lanes) % len(centres)] + sizes * offsets, *box))


def later_runs(box: Interval, held: Array) -> Array:
    """Short runs near inputs that have long been held."""
    return hovering(box, held, len(held), HORIZON // 4, np.random.default_rng(0))


def slow_runs(box: Interval, horizon: int, periods: Sequence[float]) -> Array:
    """Runs that a slow state can follow: long steps, and a full-scale square wave at each period of resonance."""
    rng = np.random.default_rng(0)
    ends = np.array([box.low, box.high, box.middle + box.radius * rng.uniform(-1, 1, len(box.low))])
    time = np.arange(horizon)[:, None]
    halves = np.array([horizon / 2, horizon / 3, *np.divide(periods, 2)])
    waves = ends[(time // halves).astype(int) % 2]
    steps = held_steps(box, 6, 24, rng)[time[:, 0] * 24 // horizon]
    return np.hstack([np.broadcast_to(ends, (horizon, *ends.shape)), waves, steps])


def free_run(program: Program, runs: Array, rng: np.random.Generator) -> Iterator[tuple[str, Array]]:
    """Calls that take `step` through the runs, after a few of each other entry that moves the state."""
    for name, entry in program.signal_entries.items():
        if name != "step":
            for arguments in held_steps(entry.box, runs.shape[1], 8, rng):
                yield name, arguments
    for arguments in runs:
        yield "step", arguments
