"""The operating points that the commands can hold, found by following the equilibrium outwards from the middle."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import null_space

from .... import codegen as tt
from ....blocks.control.goals import Goals, physical, scaled
from ....codegen import Array, InputError, Interval, Value
from .dynamics import Dynamics

RESERVE = 0.9  # of a command's limits: what may go to holding an operating point
LOGGED = 0.94  # of an output's logged range, whose very ends were only touched in passing
STEPS, MAX_STRIDE, NEWTON_ITERATIONS = 30, 0.125, 5
AT_REST = 1e-7
MAX_CONDITION = 300  # of the scaled gain: beyond it, the log cannot tell the model from a singular one
MIN_EFFECT = 1e-3  # of an output's logged range, that the commands' whole range must give
MIN_REACH = 0.02
UNSTABLE = 1.002  # a fitted integrator's pole may lie a little outside the unit circle


@dataclass(frozen=True, eq=False)
class Region:
    """Equilibria along rays from a centre. A condition is the tracked outputs and the disturbances, scaled.

    spare: a row for each direction of the commands that is not needed, and stays at mid-range.
    ray, distance: where each point lies. The first point is the centre.
    """

    dynamics: Dynamics
    spare: Array
    directions: Array
    points: Array
    outputs: Array
    ray: Array
    distance: Array

    @property
    def commands(self) -> Array:
        return self.points[:, self.dynamics.states :][:, : self.dynamics.commands]

    @property
    def disturbances(self) -> Array:
        return self.points[:, self.dynamics.states + self.dynamics.commands :]

    @property
    def set_points(self) -> Array:
        return self.outputs[:, self.dynamics.goals.tracked]

    @property
    def conditions(self) -> Array:
        return np.hstack([self.set_points, self.disturbances])

    @property
    def reach(self) -> Array:
        return np.array([self.distance[self.ray == k].max(initial=0) for k in range(len(self.directions))])

    def spread(self, count: int) -> Array:
        """The centre, and then each time the point that is farthest from those before, in outputs and commands."""
        places = np.hstack([self.conditions, self.commands])
        chosen, gaps = [0], np.linalg.norm(places - places[0], axis=1)
        while len(chosen) < count and gaps.max() > 0:
            chosen.append(int(gaps.argmax()))
            gaps = np.minimum(gaps, np.linalg.norm(places - places[chosen[-1]], axis=1))
        return np.array(chosen)

    def of_member(self, member: Dynamics) -> Region | None:
        """The same rays on another model of the plant, as far as both can hold them."""
        with suppress(InputError):
            centre = _balanced(member, self.spare, _trimmed(member, self.conditions[0]))
            return _followed(member, self.spare, centre, self.directions, self.reach, RESERVE)
        return None

    def confined(self, share: float) -> Region:
        """This share of each ray, for a controller that takes no set point beyond it."""
        kept = self.distance <= share * self.reach[self.ray] + 1e-9
        goals, set_points = self.dynamics.goals, self.set_points[kept]
        ends = physical(np.array([set_points.min(axis=0), set_points.max(axis=0)]), goals.set_point_scale)
        dynamics = Dynamics(goals.within(Interval(*ends)), self.dynamics.plant)
        columns = (column[kept] for column in (self.points, self.outputs, self.ray, self.distance))
        return Region(dynamics, self.spare, self.directions, *columns)

    @cached_property
    def holding(self) -> Callable[[Value], Value]:
        """The commands that hold a condition: a polyline in each element, and their products, by least squares."""
        whole = _followed(self.dynamics, self.spare, self.points[0], self.directions, None, 1.0)
        conditions = whole.conditions
        count = conditions.shape[1]
        fractions = np.linspace(0, 1, 2 + max(2, 8 // count))[1:-1]
        places = np.repeat(np.arange(count), len(fractions))
        knots = np.quantile(conditions, fractions, axis=0).T.ravel()
        first, second = np.triu_indices(count, 1)

        def features(condition: Value) -> Value:
            products = [condition[first] * condition[second]] if count > 1 else []
            return tt.concatenate([condition, tt.relu(condition[places] - knots), *products])

        condition = tt.input("condition", count, low=-1, high=1)
        table = tt.evaluator([condition], features(condition))(conditions)
        weights = np.linalg.lstsq(np.c_[table, np.ones(len(table))], whole.commands, rcond=1e-5)[0].T
        return lambda condition: weights[:, :-1] @ features(condition) + weights[:, -1]


def find_region(dynamics: Dynamics, random: np.random.Generator) -> Region:
    goals = dynamics.goals
    tracked, count = len(goals.tracked), len(goals.tracked) + goals.plant.disturbances.size
    allowed = _allowed_outputs(goals, LOGGED).at(goals.tracked)
    for fraction in 0.0, None, *random.uniform(-0.7, 0.7, (4, tracked)):
        condition = (
            None if fraction is None else np.pad(physical(fraction + np.zeros(tracked), allowed), (0, count - tracked))
        )
        with suppress(InputError):
            point = _trimmed(dynamics, condition)
            gain = _steady_gain(dynamics, point)
            break
    else:
        raise InputError(_no_rest(goals))
    _check_gain(goals, gain)
    # With one output, every command takes the same share of its range, so all reach their limits together.
    spare = null_space(np.sign(gain) if tracked == 1 else gain).T
    centre = _balanced(dynamics, spare, point)

    directions = np.vstack([np.eye(count), -np.eye(count)])
    if count > 1:  # coupled outputs fill a thin region, whose long axis only the commands' directions find
        pushes = np.sign(random.normal(size=(4 * tracked, dynamics.commands))) @ gain.T
        others = np.vstack([np.pad(pushes, ((0, 0), (0, count - tracked))), random.normal(size=(3 * count, count))])
        others = np.unique(others[np.abs(others).max(axis=1) > 1e-9], axis=0)
        others /= np.abs(others).max(axis=1, keepdims=True)
        directions = np.unique(np.vstack([directions, others, -others]).round(6), axis=0)
    region = _followed(dynamics, spare, centre, directions, None, RESERVE)
    if np.ptp(region.set_points, axis=0).min() < MIN_REACH * allowed.radius.min():
        raise InputError(_no_rest(goals))
    return region


def is_unstable(region: Region) -> bool:
    n = region.dynamics.states
    slopes = region.dynamics.jacobian(region.points[region.spread(9)])[:, :n, :n]
    return bool(np.abs(np.linalg.eigvals(slopes)).max() > UNSTABLE)


def _no_rest(goals: Goals) -> str:
    names = ", ".join(goals.plant.outputs.labels[k] for k in goals.tracked)
    return (
        f"within their limits, the commands cannot hold {names} at any range of values that the log covered. Widen the "
        "limits, track other outputs, or record the plant where it is to run."
    )


def _allowed_outputs(goals: Goals, logged: float) -> Interval:
    """The range of an output that is not tracked says little, since it may rest at either end of it."""
    tracked, limits = np.isin(np.arange(goals.plant.outputs.size), goals.tracked), goals.scaled_limits
    bound = np.where(tracked, logged, 1.5)
    # A set point may lie on its limit. Another output needs room there, or a load would leave the set points unmet.
    inward = np.where(tracked, 0, np.minimum(1 - logged, (limits.high - limits.low) / 8))
    return Interval(np.maximum(limits.low + inward, -bound), np.minimum(limits.high - inward, bound))


def _trimmed(dynamics: Dynamics, condition: Array | None) -> Array:
    """With no condition, the commands are at mid-range."""
    goals, plant = dynamics.goals, dynamics.plant
    given = dict(zip(plant.commands.labels, goals.commands.middle, strict=True))
    if condition is not None:
        names = [*(plant.outputs.labels[k] for k in goals.tracked), *plant.disturbances.labels]
        scale = Interval(*np.hstack([goals.set_point_scale, goals.disturbance_scale]))
        given = dict(zip(names, physical(condition, scale), strict=True))
    point = plant.trim(given)
    commands = scaled(point.commands, goals.commands)
    if len(commands) == len(goals.tracked) and np.abs(commands).max() > RESERVE:
        raise InputError(_no_rest(goals))
    return np.hstack([point.state, commands, scaled(point.disturbances, goals.disturbance_scale)])


def _steady_gain(dynamics: Dynamics, point: Array) -> Array:
    """From the commands to the tracked outputs, over a time so long that only an integrator has not settled."""
    n = dynamics.states
    rows = dynamics.jacobian(point[None])[0][:, : n + dynamics.commands]
    settled = np.linalg.solve((1 + 1e-6) * np.eye(n) - rows[:n, :n], rows[:n, n:])
    return np.asarray((rows[n:, :n] @ settled + rows[n:, n:])[dynamics.goals.tracked])


def _check_gain(goals: Goals, gain: Array) -> None:
    names = [goals.plant.outputs.labels[k] for k in goals.tracked]
    sizes = np.abs(gain).max(axis=1)
    if sizes.min() < MIN_EFFECT:
        raise InputError(
            f"in the model, no command has a lasting effect on '{names[sizes.argmin()]}'. Do not track it."
        )
    # Integrating modes that several outputs share make the gain look singular, so those are left to the design.
    if sizes.max() < 1e3 and np.linalg.cond(gain / sizes[:, None]) > MAX_CONDITION:
        raise InputError(
            f"in the model, the commands can only move {', '.join(names)} together, and not each to its own set point. "
            "Choose fewer with --track."
        )


def _balanced(dynamics: Dynamics, spare: Array, point: Array) -> Array:
    """The equilibrium at the same condition, with the spare directions at mid-range."""
    n, goals = dynamics.states, dynamics.goals
    condition = np.r_[dynamics.advance(point)[n:][goals.tracked], point[n + dynamics.commands :]]
    points = point[None]
    for _ in range(4):
        points, at_rest, _ = _solved(dynamics, spare, points, condition[None])
    if not at_rest[0] or np.abs(points[0, n : n + dynamics.commands]).max() > RESERVE:
        raise InputError(_no_rest(goals))
    return np.asarray(points[0])


def _solved(dynamics: Dynamics, spare: Array, points: Array, conditions: Array) -> tuple[Array, Array, Array]:
    """Newton's method. Gives the points, which are at rest, and a sign that flips where the plant's gain does."""
    n, m, tracked = dynamics.states, dynamics.commands, dynamics.goals.tracked
    assert dynamics.plant.states.range
    unit = np.r_[np.maximum(dynamics.plant.states.range.radius, 1e-12), np.ones(m)]
    points = np.hstack([points[:, : n + m], conditions[:, len(tracked) :]])
    rows = np.r_[np.arange(n), n + tracked]
    for iteration in range(NEWTON_ITERATIONS + 1):
        result = dynamics.advance(points)[:, rows] - np.hstack([points[:, :n], conditions[:, : len(tracked)]])
        residuals = np.nan_to_num(np.hstack([result, points[:, n : n + m] @ spare.T]) / unit, nan=1e9)
        at_rest = np.abs(residuals).max(axis=1) < AT_REST
        if iteration and (at_rest.all() or iteration == NEWTON_ITERATIONS):
            break
        slopes = np.tile(np.pad(spare, ((len(rows), 0), (n, 0))), (len(points), 1, 1))
        slopes[:, : len(rows)] = dynamics.jacobian(points)[:, rows, : n + m]
        slopes[:, :n, :n] -= np.eye(n)
        slopes = np.nan_to_num(slopes * unit / unit[:, None]) - 1e-12 * np.eye(n + m)
        points[:, : n + m] -= unit * np.clip(np.linalg.solve(slopes, residuals[..., None])[..., 0], -2, 2)
    return points, at_rest, np.linalg.slogdet(slopes)[0]


def _followed(
    dynamics: Dynamics, spare: Array, centre: Array, directions: Array, reach: Array | None, reserve: float
) -> Region:
    """A ray ends at a limit, at the edge of the log, or where the gain vanishes. Strides shrink as they near that."""
    n, m, goals = dynamics.states, dynamics.commands, dynamics.goals
    allowed = _allowed_outputs(goals, LOGGED if reserve < 1 else 1.0)
    origin = np.r_[dynamics.advance(centre)[n:][goals.tracked], centre[n + m :]]
    sign = _solved(dynamics, spare, centre[None], origin[None])[2]
    points = np.tile(centre, (len(directions), 1))
    distance, stride = np.zeros(len(directions)), np.full(len(directions), MAX_STRIDE / 2)
    found = [(centre[None], np.array([-1]), np.zeros(1))]
    for _ in range(STEPS):
        rays = np.flatnonzero(stride > 0.002)
        if not len(rays):
            break
        farther = distance[rays] + stride[rays]
        trial, good, signs = _solved(dynamics, spare, points[rays], origin + farther[:, None] * directions[rays])
        moved = np.abs(trial - points[rays])[:, n : n + m].max(axis=1)
        good &= (signs == sign) & (np.abs(trial[:, n : n + m]).max(axis=1) <= reserve) & (moved < 2 * MAX_STRIDE)
        good &= allowed.holds(dynamics.advance(trial)[:, n:]).all(axis=1)
        good &= np.abs(trial[:, n + m :]).max(axis=1, initial=0) <= LOGGED
        good &= True if reach is None else farther <= reach[rays] + 1e-9
        points[rays[good]], distance[rays[good]] = trial[good], farther[good]
        found.append((trial[good], rays[good], farther[good]))
        stride[rays] = np.where(
            good, np.minimum(np.where(moved < MAX_STRIDE / 2, 1.5, 1) * stride[rays], MAX_STRIDE), stride[rays] / 3
        )
    points, ray, distance = (np.concatenate(column) for column in zip(*found, strict=True))
    return Region(dynamics, spare, directions, points, dynamics.advance(points)[:, n:], ray, distance)
