"""The flights that the report shows: a step of each set point, of each load and disturbance, and one to the limits."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from .....codegen import Array
from ..checks import NewLaw
from ..episodes import START, Episodes, Sample, draw, flown, fly
from ..margins import MORE_GAIN
from ..region import Region

STEP = LOAD = 0.2  # of a scaled signal, and so a tenth of its range
NEAR_LIMIT = 0.1  # of a scaled output
BEYOND = 1.4  # times the way to the edge of what the commands can hold


class Trial(NamedTuple):
    """kind: step, load, disturbance or limits. signal: which set point, command or disturbance moves, and by `size`.

    The same flight, [time, element]: on the model, with the sensors' noise, and with more gain and delay.
    """

    kind: str
    signal: int
    size: float
    clean: Sample
    noisy: Sample
    changed: Sample


def at_rest(region: Region, indices: Array) -> Episodes:
    """Episodes in which nothing happens."""
    episodes = draw(region, len(indices), 0, np.random.default_rng(0))
    return replace(
        episodes,
        start=region.points[indices],
        outputs=region.outputs[indices],
        set_points=region.set_points[indices],
        disturbances=region.disturbances[indices],
        load=0 * episodes.load,
    )


def fly_trials(region: Region, new_law: NewLaw, length: int) -> list[Trial]:
    """From the centre, for twice the length. Half way, the set points of the last trial come back."""
    goals = region.dynamics.goals
    tracked = len(goals.tracked)
    sizes = [_step_along(region, axis) for axis in range(region.conditions.shape[1])]
    plan = [("step", k, size) for k, size in enumerate(sizes[:tracked])]
    plan += [("load", k, float(np.copysign(LOAD, held))) for k, held in enumerate(region.commands[0])]
    plan += [("disturbance", k, size) for k, size in enumerate(sizes[tracked:])]
    episodes = at_rest(region, np.zeros(len(plan) + 1, int))
    moved = {"step": episodes.set_points, "load": episodes.load, "disturbance": episodes.disturbances}
    for lane, (kind, signal, size) in enumerate(plan):
        moved[kind][lane, signal] += size
    plan.append(("limits", 0, 0.0))
    episodes.set_points[-1] = _far_set_points(region)

    lanes, version = np.tile(np.arange(len(plan)), 3), np.repeat(np.arange(3), len(plan))
    episodes = replace(episodes[lanes], gain=np.where(version == 2, MORE_GAIN, 1.0), later=version == 2)
    deviation = np.outer(version == 1, goals.plant.noise / goals.output_scale.radius)
    law, random, clock, wanted = new_law(region, episodes), np.random.default_rng(0), count(), []

    def scheduled(outputs: Array, set_points: Array, disturbances: Array) -> Array:
        back = (lanes == len(plan) - 1) & (next(clock) >= length)
        wanted.append(np.where(back[:, None], region.set_points[0], set_points))
        return law(random.normal(outputs, deviation), wanted[-1], disturbances)

    flight = flown(fly(region, episodes, scheduled), 2 * length)._replace(set_points=np.array(wanted))
    each = [Sample(*(signal[:, lane] for signal in flight)) for lane in range(len(lanes))]
    return [Trial(*planned, *each[lane :: len(plan)]) for lane, planned in enumerate(plan)]


def _step_along(region: Region, axis: int) -> float:
    """Towards the side with more room, and at most half way to its end."""
    offsets = region.conditions - region.conditions[0]
    along = offsets[np.abs(np.delete(offsets, axis, axis=1)).max(axis=1, initial=0) < 1e-4, axis]
    room = along[np.abs(along).argmax()]
    return float(np.copysign(np.clip(abs(room) / 2, STEP / 20, STEP), room))


def _far_set_points(region: Region) -> Array:
    """Out of reach if the log went that far, unless a plant whose commands stay at their limits would run away."""
    offsets = region.set_points - region.set_points[0]
    undisturbed = np.abs(region.disturbances - region.disturbances[0]).max(axis=1, initial=0) < 1e-4
    room = np.abs(region.outputs[:, None] - np.array(region.dynamics.goals.scaled_limits)).min(axis=(1, 2))
    effort = np.abs(offsets).max(axis=1) + np.abs(region.commands).max(axis=1) + 2 * (room < NEAR_LIMIT)
    far = int(np.argmax(undisturbed * effort))
    n = region.dynamics.states
    settles = np.abs(np.linalg.eigvals(region.dynamics.jacobian(region.points[[0, far]])[:, :n, :n])).max() < 1
    return np.asarray(np.clip(region.set_points[0] + (BEYOND if settles else 1) * offsets[far], -1, 1))


class StepResponse(NamedTuple):
    """Samples until 63% of the step and until it stays within 5%, or None for never. Overshoot is of the step."""

    response: int | None
    settling: int | None
    overshoot: float


def step_response(outputs: Array, size: float) -> StepResponse:
    done = (outputs[START:] - outputs[0]) / size
    risen = np.flatnonzero(done >= 0.63)
    return StepResponse(int(risen[0]) if len(risen) else None, recovery(done - 1, 0.05), max(done.max() - 1, 0))


def recovery(errors: Array, band: float) -> int | None:
    """Samples until they stay within the band."""
    outside = np.flatnonzero(~(np.abs(errors) <= band))
    return 0 if not len(outside) else None if outside[-1] == len(errors) - 1 else int(outside[-1]) + 1
