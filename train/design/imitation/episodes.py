"""Changes of set point and load on the controller's model, and a law flown through many of them at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .... import codegen as tt
from ....blocks.control.mpc.controller import Controller
from ....blocks.control.mpc.design import Design
from ....blocks.plants.signals import trained_range
from ....codegen import Array, InputError, Interval

# From the inputs of `step` and the last command, both physical and with a row for each episode, to the scaled command.
Law = Callable[[Array, Array], Array]

RESERVE = 0.9  # of a scaled command: the most that a set point may need
CANDIDATES = 8192
BEYOND = 0.1  # of the first set points are drawn with no regard to that
LOAD, GAINS = 0.2, (0.8, 1.5)


class Episodes(NamedTuple):
    """One row for each, scaled. It starts at rest in one condition, is sent to a second, and at `turn` to a third.

    conditions: [episode, 3, the tracked outputs and then the disturbances]. points: the x, u and d that hold them.
    gain, load: the plant feels u0 + gain (command - u0), where u0 held it at the start, and from `turn` the load too.
    noise: the seed of the sensors' noise, or zero for none.
    """

    conditions: Array
    points: Array
    turn: Array
    gain: Array
    load: Array
    noise: Array

    def at(self, rows: Array) -> Episodes:
        return Episodes(*(field[rows] for field in self))


class Sample(NamedTuple):
    """Scaled: y; and the terms whose squares add up to the controller's own cost."""

    outputs: Array
    residuals: Array


class Simulator:
    """set_points: the range of the scaled references. hold: the fewest samples between two changes."""

    def __init__(self, design: Design, set_points: Interval, hold: int) -> None:
        self.design, self._hold = design, hold
        problem, predictor = design.problem, design.predictor
        self._states, self._tracked = len(predictor.radius), len(problem.tracked)
        self._commands = slice(self._states, self._states + problem.command.size)
        self._disturbances = trained_range(problem.plant.disturbances)
        ends = np.outer([-1, 1], self._disturbances.radius > 0)
        self._box = Interval(*np.hstack([set_points, ends]))
        condition = tt.input("condition", len(self._box.low), low=self._box.low, high=self._box.high)
        self._holding = tt.evaluator([condition], design.equilibria.holding(condition, design.curved))
        controller = Controller(design)
        given = tt.join([controller.measured, controller.reference, *controller.held])
        self._order = np.argsort(tt.evaluator(controller.inputs, given)(np.arange(given.size)))

    def draw(self, count: int, random: np.random.Generator) -> Episodes:
        """A third of the set points are at an end of their range, where limits matter most."""
        problem, mpc = self.design.problem, self.design.mpc
        assert mpc.horizon
        shares = random.uniform(-1.5, 1.5, (CANDIDATES, len(self._box.low))).clip(-1, 1)
        conditions = self._box.middle + self._box.radius * shares
        points = np.hstack([self._holding(conditions), conditions[:, self._tracked :]])
        outputs = self.design.predictor.evaluate(points)[:, self._states + problem.limited]
        allowed = (problem.soft_limits.low <= outputs + 1e-6) & (outputs - 1e-6 <= problem.soft_limits.high)
        held = np.flatnonzero(allowed.all(axis=1) & (np.abs(points[:, self._commands]).max(axis=1) <= RESERVE))
        if len(held) < 8:
            raise InputError("the commands can hold almost none of the set points. Narrow them with `set_points`.")
        chosen = random.choice(held, (count, 3))
        chosen[:, 1] = np.where(random.random(count) < BEYOND, random.integers(CANDIDATES, size=count), chosen[:, 1])

        shape, unlike = (count, problem.command.size), bool(mpc.offset_gain) * (random.random((2, count, 1)) < 0.5)
        room = (1 + RESERVE) / 2 - np.abs(points[chosen[:, 2], self._commands])
        return Episodes(
            conditions[chosen],
            points[chosen],
            turn=random.integers(self._hold, max(self._hold, 2 * mpc.horizon), count, endpoint=True),
            gain=np.where(unlike[0], random.uniform(*GAINS, shape), 1),
            load=unlike[1] * np.minimum(LOAD, room) * random.uniform(-1, 1, shape),
            noise=random.integers(1, 2**32, count) * (random.random(count) < 0.5),
        )

    def fly(self, episodes: Episodes, law: Law) -> Iterator[Sample]:
        """Sample after sample, without end."""
        design, n = self.design, self._states
        problem, evaluate = design.problem, design.predictor.evaluate
        roots = [np.sqrt(weights) for weights in design.cost]
        steady = evaluate(episodes.points)[..., n:]
        steady[..., problem.tracked] = episodes.conditions[..., : self._tracked]
        point, lanes = episodes.points[:, 0].copy(), np.arange(len(steady))
        rest = episodes.points[:, 0, self._commands]
        issued, outputs = [rest] * (design.mpc.delay + 1), evaluate(point)[:, n:]
        for step, noise in enumerate(_noise(episodes.noise, problem.noise)):
            late = step >= episodes.turn
            goal, wanted = episodes.points[lanes, 1 + late], steady[lanes, 1 + late]
            signals = (
                (outputs[:, : len(problem.noise)] + noise, slice(len(problem.noise))),
                (wanted[:, problem.tracked], problem.tracked),
            )
            given = [values * problem.unit[rows] + problem.centre[rows] for values, rows in signals]
            given.append(goal[:, self._commands.stop :] * self._disturbances.radius + self._disturbances.middle)
            last = issued[-1]
            command = law(np.hstack(given)[:, self._order], last * problem.limits.radius + problem.limits.middle)
            issued = [*issued[1:], command]
            felt = rest + episodes.gain * (issued[0] - rest) + episodes.load * late[:, None]
            point[:, n:] = np.hstack([felt, goal[:, self._commands.stop :]])
            point[:, :n] = np.clip(evaluate(point)[:, :n], -1, 1)
            outputs = evaluate(point)[:, n:]
            terms = outputs - wanted, command - last, felt - goal[:, self._commands]
            yield Sample(outputs, np.hstack([(t * root)[:, root > 0] for t, root in zip(terms, roots, strict=True)]))


def _noise(seeds: Array, deviations: Array) -> Iterator[Array]:
    """An episode's noise is the same in any company: it is read from one table, from a place that its seed gives."""
    table = np.random.default_rng(0).normal(size=(2**16, len(deviations))) * deviations
    places = seeds.copy()
    while True:
        places += 1
        yield table[places % len(table)] * (seeds > 0)[:, None]
