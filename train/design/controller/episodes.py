"""Steps of the set points and of loads, from rest, and a law flown through many of them at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from ....blocks.control.goals import scaled
from ....blocks.plants.signals import trained_range
from ....codegen import Array
from .margins import MORE_GAIN
from .region import RESERVE, Region

Law = Callable[[Array, Array, Array], Array]  # scaled outputs, set points and disturbances, to scaled commands

EXTRAPOLATION = 1.25  # of a command's logged range: the most that a model is given, however high the gain
LOADS = 0.1, 0.4  # of a scaled command
GENTLER = 0.6  # for an unstable plant, whose command must overshoot a load several times to catch it
# Of the region's radius. Small steps show the loop's linear behaviour, and long ones its limits.
USUAL, LONG = (1.2, 0.5, 0.25, 0.1, 0, 0), (2.0, 1.4, 1.0)
START = 2  # the sample at which things change


@dataclass(frozen=True, eq=False)
class Episodes:
    """One row for each. The plant feels rest + gain (command - rest) + load.

    start: the point that it starts from, with the outputs there.
    later: whether the commands act a sample later than they should.
    size: about how far the outputs are moved. weight: in training.
    """

    start: Array
    outputs: Array
    set_points: Array
    disturbances: Array
    load: Array
    gain: Array
    later: Array
    size: Array
    weight: Array

    @property
    def disturbed(self) -> Array:
        return np.asarray(
            (self.start[:, self.start.shape[1] - self.disturbances.shape[1] :] != self.disturbances).any(axis=1)
        )

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Array) -> Episodes:
        return Episodes(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: Episodes) -> Episodes:
        return Episodes(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))


def draw(
    region: Region, count: int, changed: float, random: np.random.Generator, sizes: tuple[float, ...] = USUAL
) -> Episodes:
    """Steps of these sizes in turn, with a load for a size of zero. The fraction `changed` has more gain and delay."""
    places = region.spread(24)
    first = places[np.resize(random.permutation(len(places)), count)]
    kind = np.arange(count) % len(sizes)
    wanted = np.array(sizes)[kind] * random.uniform(0.7, 1.4, count) * region.reach.max()
    distances = np.abs(region.conditions[first, None] - region.conditions).max(axis=-1)
    misfit = np.abs(np.log((distances + 1e-9) / (wanted[:, None] + 1e-9))) + random.uniform(0, 0.7, distances.shape)
    second = misfit.argmin(axis=1)

    commands = region.commands[first]
    load = (wanted == 0)[:, None] * random.uniform(*LOADS, commands.shape) * random.choice([-1, 1], commands.shape)
    load *= GENTLER if region.dynamics.goals.is_confined else 1
    load *= np.where(np.abs(commands - load) > np.abs(commands + load) + 0.6, -1, 1)
    room = (1 + RESERVE) / 2 - np.abs(commands)
    load = np.where(load * commands > 0, np.clip(load, -0.5, 0.5), np.clip(load, -room / 2, room / 2))
    steps = np.abs(region.set_points[second] - region.set_points[first]).max(axis=1)
    later = (np.arange(count) // len(sizes) + kind) % round(1 / changed) == 0 if changed else np.zeros(count, bool)
    return Episodes(
        region.points[first],
        region.outputs[first],
        region.set_points[second],
        region.disturbances[second],
        load,
        np.where(later, MORE_GAIN, 1.0),
        later,
        steps,
        np.where(later, 0.7, 1.0),
    )


class Sample(NamedTuple):
    """One instant of every episode. The plant leaves it from `point`."""

    outputs: Array
    measured: Array
    set_points: Array
    commands: Array
    point: Array


def fly(region: Region, episodes: Episodes, law: Law, noise: np.random.Generator | None = None) -> Iterator[Sample]:
    """For ever. The sensors have their noise if there is a generator for it."""
    dynamics, goals = region.dynamics, region.dynamics.goals
    n, m = dynamics.states, dynamics.commands
    deviation = goals.plant.noise / goals.output_scale.radius
    low, high = trusted_commands(region)
    state, rest, disturbances = np.split(episodes.start, [n, n + m], axis=1)
    outputs, set_points = episodes.outputs, episodes.outputs[:, goals.tracked]
    sent = [rest] * (goals.delay + 1)
    gain, later = episodes.gain[:, None], episodes.later[:, None]
    idle = rest - gain * rest
    for time in itertools.count():
        if time == START:
            set_points, disturbances, idle = episodes.set_points, episodes.disturbances, idle + episodes.load
        measured = outputs + deviation * noise.standard_normal(outputs.shape) if noise else outputs
        sent.append(law(measured, set_points, disturbances))
        felt = idle + gain * np.where(later, sent.pop(0), sent[0])
        point = np.concatenate([state, np.minimum(np.maximum(felt, low), high), disturbances], axis=1)
        yield Sample(outputs, measured, set_points, sent[-1], point)
        result = dynamics.advance(point)
        state, outputs = result[:, :n], result[:, n:]


def trusted_commands(region: Region) -> tuple[Array, Array]:
    goals = region.dynamics.goals
    low, high = scaled(
        np.array(trained_range(goals.plant.commands).hull(goals.commands).widened(EXTRAPOLATION)), goals.commands
    )
    return low, high


def flown(samples: Iterator[Sample], count: int) -> Sample:
    """The next samples, [time, episode, element]."""
    return Sample(*map(np.array, zip(*(next(samples) for _ in range(count)), strict=True)))
