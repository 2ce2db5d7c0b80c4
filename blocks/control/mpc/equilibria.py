"""Where a model can rest: the points at which a controller is designed, and from which it starts."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from .... import codegen as tt
from ....codegen import Array, Value
from .linear import Linear, solve_in_order, times
from .prediction import Predictor

AT_REST = 1e-7
STRIDE, STEPS = 0.125, 16  # along a ray, in the scaled commands and conditions
MAX_RAYS = 20
INNER = 0.9  # of the scaled commands and conditions: the points that a design answers for
MAX_SEGMENTS = 12
PUSH, PUSHED_SAMPLES = 0.5, 20


class Equilibria:
    """Points are scaled. A condition is the tracked outputs and the measured disturbances."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._tracked = predictor, predictor.problem.tracked
        self._states = n = len(predictor.radius)
        self._commands = slice(n, n + predictor.problem.command.size)
        start = predictor.first_point
        found = (self._settled(start, wanted, 40) for wanted in (np.zeros(len(self._tracked)), None))
        centre = next((point for point in found if self._holds(point, 0.9)), None)
        self.found = centre is not None
        self.centre = start if centre is None else centre
        self._at_centre = predictor.linearised(self.centre)

    def _step(self, model: Linear, motion: Array, errors: Array | None, commands: Array) -> Array:
        """The change of x and u that takes away the motion, then the tracked errors, and then the spare commands."""
        n, unknowns = self._states, self._commands.stop
        a, b, c, d = model.part(unknowns - n, self._tracked)
        tracking = [] if errors is None else [(np.hstack([c, d]), -errors)]
        return solve_in_order((np.hstack([a - np.eye(n), b]), -motion), *tracking, (np.eye(unknowns)[n:], -commands))

    def _settled(self, point: Array, wanted: Array | None, iterations: int) -> Array:
        """Newton's method, towards these tracked outputs, or else towards the middle of the commands."""
        point, n = point.copy(), self._states
        for _ in range(iterations):
            result = self._predictor.evaluate(point)
            errors = None if wanted is None else result[n:][self._tracked] - wanted
            step = self._step(self._predictor.linearised(point), result[:n] - point[:n], errors, point[self._commands])
            point[: len(step)] += step / max(1, 2 * np.abs(step).max())
            if np.abs(step).max() < 1e-6:
                break
        return point

    def _holds(self, point: Array, reach: float) -> bool:
        motion = self._predictor.evaluate(point)[: self._states] - point[: self._states]
        inside = np.abs(point[: self._states]).max() < 1 + AT_REST and np.abs(point[self._commands]).max() <= reach
        return bool(inside and np.abs(motion).max() < AT_REST)

    def _conditions(self, points: Array) -> Array:
        outputs = self._predictor.evaluate(points)[..., self._states + self._tracked]
        return np.concatenate([outputs, points[..., self._commands.stop :]], axis=-1)

    def resting(self, model: Linear) -> Array:
        """A linear model's equilibrium, as a matrix on the condition and a one."""
        count, held = len(self._tracked), self._commands.stop - self._states
        errors = np.hstack([-np.eye(count), model.d[self._tracked, held:]])
        motion = np.pad(model.b[:, held:], ((0, 0), (count, 0)))
        moved = self._step(model, motion, errors, np.zeros((held, errors.shape[1])))
        return np.vstack([moved, np.eye(errors.shape[1])[count:-1]])

    def _slopes(self, model: Linear) -> Array:
        return self.resting(model)[:, :-1]

    def _orientation(self, model: Linear) -> Array:
        """A matrix that loses rank where the steady gain changes its sign."""
        a, b, c, d = model.part(self._commands.stop - self._states, self._tracked)
        return np.block([[a - np.eye(len(a)), b], [c, d]])

    @cached_property
    def points(self) -> Array:
        """The centre, and equilibria along rays from it, to a limit, the edge of the log or a reversal of the gain."""
        points = [self.centre]
        if not self.found or self._predictor.problem.learns:
            return np.array(points)
        slopes = self._slopes(self._at_centre)
        count, tracked = slopes.shape[1], len(self._tracked)
        # Coupled outputs fill a thin region, so directions are even in the commands and conditions together.
        root = np.linalg.qr(np.vstack([slopes[self._commands], np.eye(count)]), mode="r")
        spread = np.random.default_rng(0).normal(size=(min(4 * (count - 1) + 1, MAX_RAYS // 2), count))
        directions = np.linalg.solve(root, spread.T).T
        reference = self._orientation(self._at_centre)
        for direction in np.vstack([directions, -directions]):
            point, model = self.centre, self._at_centre
            for _ in range(STEPS):
                tangent = self._slopes(model) @ direction
                stride = STRIDE * min(count, 2) / np.abs(np.append(tangent[self._commands], direction)).max()
                wanted = self._conditions(point) + stride * direction
                point = self._settled(point + stride * tangent, wanted[:tracked], 4)
                model = self._predictor.linearised(point)
                here = self._orientation(model)
                aligned = here @ reference.T if len(here) <= len(here.T) else here.T @ reference
                if np.abs(wanted).max() > 1 or np.linalg.slogdet(aligned)[0] <= 0 or not self._holds(point, 1.0):
                    break
                points.append(point)
        return np.array(points)

    @cached_property
    def models(self) -> list[Linear]:
        """Linearisations to design on. The first is the centre's."""
        places = np.hstack([self.points[:, self._commands], self._conditions(self.points)])
        inner = np.flatnonzero(np.abs(places).max(axis=1) <= INNER)
        chosen = [0]
        if len(inner):
            gains = [self.liveliness(self._predictor.linearised(point)) for point in self.points[inner]]
            chosen.append(inner[np.argmax(gains)])
        for _ in range(min(2, len(inner))):
            gaps = np.linalg.norm(places[inner, None] - places[chosen], axis=-1).min(axis=1)
            chosen.append(inner[gaps.argmax()])
        moving = [self._pushed(side) for side in (-PUSH, PUSH)] if len(self.points) > 1 else []
        return [self._predictor.linearised(point) for point in (*self.points[list(dict.fromkeys(chosen))], *moving)]

    def liveliness(self, model: Linear) -> float:
        """The size of the tracked outputs' early response to a step."""
        response = model.part(self._commands.stop - self._states, self._tracked).step_response(self._states + 4)
        return float(np.abs(response).sum())

    def _pushed(self, step: float) -> Array:
        """Where a step of the commands has got the centre moving. With friction, say, rest is nothing like that."""
        point, n = self.centre.copy(), self._states
        point[self._commands] = np.clip(point[self._commands] + step, -1, 1)
        for _ in range(PUSHED_SAMPLES):
            if np.abs(self._conditions(point) - self._conditions(self.centre)).max() > PUSH / 2:
                break
            point[:n] = self._predictor.evaluate(point)[:n]
        return point

    def holding(self, condition: Value, curved: bool) -> Value:
        """The x and u that hold a condition. If `curved`, polylines and products of its elements bend the plane."""
        unknowns = self._commands.stop
        if not self.found:
            return tt.lift(np.append(self.centre[: self._states], self._predictor.problem.preferred))
        slopes, origin = self._slopes(self._at_centre)[:unknowns], self._conditions(self.centre)
        if not curved or len(self.points) < 4:
            return times(slopes, condition - origin) + self.centre[:unknowns]
        known = self._conditions(self.points)
        count = condition.size
        knots = np.quantile(known, np.linspace(0, 1, max(2, MAX_SEGMENTS // count) + 1), axis=0)
        left, right = np.triu_indices(count, 1)

        def basis(values: Value) -> Value:
            segments = tt.clip(values[None], knots[:-1], knots[1:]) - np.clip(origin, knots[:-1], knots[1:])
            inside = tt.sum(segments, 0)
            return tt.concatenate([segments.reshape(-1), *([inside[left] * inside[right]] if count > 1 else [])])

        given = tt.input("(condition)", count, low=-1, high=1)
        table = tt.evaluator([given], basis(given))(known)
        missed = (self.points - self.centre)[:, :unknowns] - (known - origin) @ slopes.T
        weights = np.linalg.lstsq(table, missed, rcond=1e-3)[0].T
        terms = tt.concatenate([condition - origin, basis(condition)])
        return times(np.hstack([slopes, weights]), terms) + self.centre[:unknowns]
