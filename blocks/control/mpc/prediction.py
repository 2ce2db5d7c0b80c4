"""A plant model as a predictive controller steps and linearises it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from .... import codegen as tt
from ....codegen import Array, InputError, Interval, Value
from ...plants.jacobian_bounds import bounded_rows
from ...plants.signals import spread, trained_range
from ...plants.sources import peak_response
from .linear import Linear, kalman_gain
from .problem import Problem, nonzero

MAX_SENSITIVITY = 256.0  # widths of a state's range, for one width of the command's
EDGE = 1e-4  # of a range's radius
STATE_MARGIN = 8.0  # times what signals within their trained ranges lead to

Point = Mapping[Value, Value]  # a value for each of the model's inputs and states


class Predictor:
    """A plant's f and h at symbolic points, for the states x that the problem's y or the model's learning depend on.

    A point is x, the commands and the measured disturbances. `scale` takes one to scaled units.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.plant = plant = problem.plant
        self.held = plant.disturbance_inputs
        learners = [entry for entry in plant.program.entries.values() if entry.learns]
        learning = [
            value for entry in learners for value in (*tt.outputs_of(entry).values(), *tt.updates_of(entry).values())
        ]
        next_states = plant.memory_behind([problem.values, *learning])
        self._states = list(next_states)
        states = plant.state_signal(next_states)
        self._next = tt.join(next_states.values())
        if set(plant.command_inputs).isdisjoint(tt.variables_of([problem.values[problem.weighted], self._next])):
            raise InputError("the command has no effect on the tracked outputs. Check `command` and `weights`.")

        assert states.range and states.initial is not None
        self.range, self.initial = states.range, states.initial
        if problem.fitted:  # it starts as its log did, which may be nowhere near rest
            with suppress(InputError):
                edges = np.cumsum([x.size for x in plant.next_state])
                resting = dict(zip(plant.next_state, np.split(plant.trim().state, edges), strict=False))
                self.initial = np.hstack([resting.get(x, np.asarray(x.signal.initial).ravel()) for x in self._states])
            self.range = self._reachable()

    @property
    def radius(self) -> Array:
        return nonzero(self.range.radius)

    @property
    def inner(self) -> Interval:
        """At the very end of a hidden state's range, rounding would decide the slope of the model's own clip."""
        margin = EDGE * self.range.radius * (np.arange(len(self.radius)) >= len(self.problem.fed_back))
        return Interval(self.range.low + margin, self.range.high - margin)

    @property
    def scale(self) -> Interval:
        return Interval(*np.hstack([self.range, self.problem.limits, trained_range(self.plant.disturbances)]))

    @property
    def first_point(self) -> Array:
        return np.pad((self.initial - self.range.middle) / self.radius, (0, len(self.scale.low) - len(self.radius)))

    def _reachable(self) -> Interval:
        """The range of x, cut down where it is far wider than an observer could ever make of the inputs and outputs."""
        a, b, c, d = self.linearised(self.first_point).part(-1, np.arange(self.problem.sensors))
        gain = a @ kalman_gain(a, c, b @ b.T, np.eye(len(c)))
        reach = STATE_MARGIN * peak_response(a - gain @ c, np.hstack([b - gain @ d, gain]))
        near = np.clip(self.initial + np.outer([-1, 1], reach * self.radius), *self.range)
        return Interval(*np.where((reach > 0) & (reach < 0.1), near, self.range))

    def _jacobian(self, values: Value, units: Array) -> Jacobian:
        plant = self.plant
        variables = tt.variables_of([self.problem.values, self._next])
        calibration = None if all(variable.signal.range for variable in variables) else plant.calibration
        radius = np.append(self.radius, self.problem.limits.radius)
        return Jacobian(bounded_rows(values, units, [*self._states, *plant.command_inputs], radius, calibration))

    @cached_property
    def state_jacobian(self) -> Jacobian:
        return self._jacobian(self._next, self.radius)

    @cached_property
    def output_jacobian(self) -> Jacobian:
        return self._jacobian(self.problem.values, self.problem.unit)

    @cached_property
    def _functions(self) -> list[Callable[[Array], Array]]:
        """f and h side by side, and their Jacobian, of physical points."""
        point = tt.input("(point)", len(self.scale.low), low=self.scale.low, high=self.scale.high)
        given = spread(point, [*self._states, *self.plant.command_inputs, *self.held])
        both = tt.join(_evaluated([self._next, self.problem.values], given, packed=False))
        return [tt.evaluator([point], value) for value in (both, tt.jacobian(both, point))]

    def evaluate(self, points: Array) -> Array:
        """f and h side by side, of scaled points."""
        with np.errstate(all="ignore"):
            results = self._functions[0](points * nonzero(self.scale.radius) + self.scale.middle)
        centre, unit = np.append(self.range.middle, self.problem.centre), np.append(self.radius, self.problem.unit)
        return np.asarray(np.nan_to_num((results - centre) / unit, posinf=0, neginf=0))

    def linearised(self, point: Array) -> Linear:
        radius, count = nonzero(self.scale.radius), len(self.radius)
        with np.errstate(all="ignore"):
            slopes = np.nan_to_num(self._functions[1](point * radius + self.scale.middle), posinf=0, neginf=0)
        slopes = slopes * radius / np.append(self.radius, self.problem.unit)[:, None]
        rows = np.column_stack([slopes, self.evaluate(point) - slopes @ point])
        return Linear(*(block for side in np.vsplit(rows, [count]) for block in np.hsplit(side, [count])))

    def scaled(self, x: Value) -> Value:
        return (x - self.range.middle) / self.radius

    def scaled_held(self, held: Sequence[Value]) -> Value:
        scale = trained_range(self.plant.disturbances)
        return (tt.join(held) - scale.middle) / nonzero(scale.radius) if held else tt.lift([])

    def at(self, x: Value, u: Value, held: Sequence[Value]) -> Point:
        given = dict(zip(self.held, held, strict=True))
        return spread(x, self._states) | spread(u, self.plant.command_inputs) | given

    def memory(self, x: Value) -> Point:
        """The model's own states, as parts of x."""
        return {state: part for state, part in spread(x, self._states).items() if not state.is_input}

    def next_state(self, point: Point, packed: bool = False) -> Value:
        """A packed learned layer has the tuned kernels, but each use takes its own copy of the weights in RAM."""
        return _evaluated([self._next], point, packed)[0]

    def outputs(self, point: Point, packed: bool = False) -> Value:
        """Scaled."""
        return (_evaluated([self.problem.values], point, packed)[0] - self.problem.centre) / self.problem.unit

    def max_sensitivity(self, steps: int) -> float:
        """A bound on how far any scaled command can move any of the scaled x in so many steps."""
        a, b = np.hsplit(self.state_jacobian.bounds.magnitude, [len(self.radius)])
        bound = np.zeros(len(a))
        for _ in range(steps):
            bound = np.minimum(a @ bound + b.max(axis=1), MAX_SENSITIVITY)
        return float(bound.max())


class Jacobian:
    """The rows of a Jacobian [A B], with respect to the scaled x and u."""

    def __init__(self, rows: Iterable[tuple[Value, Interval]]) -> None:
        self._rows, bounds = zip(*rows, strict=True)
        self.bounds = Interval(*np.swapaxes(bounds, 0, 1))
        if not np.isfinite(self.bounds).all():
            raise InputError(
                "the model's Jacobian may be infinite inside its ranges, as that of sqrt(u) is at zero. Move the "
                "singularity outside them, or clip the argument."
            )

    def chained(self, point: Point, sensitivity: Value, basis: Value, fed: Value | None = None) -> Value:
        """A @ sensitivity + B @ du, where du is `basis` on the knots, plus `fed`. A column is an element of a knot.

        Rows with the same zeros are multiplied together, so a delay line or a block structure wastes no products.
        """
        count = len(sensitivity)
        alike = defaultdict(list)
        for number, used in enumerate(self.bounds.magnitude > 0):
            alike[tuple(np.flatnonzero(used[:count])), used[count:].any()].append(number)

        def block(numbers: list[int], columns: Array) -> Value:
            low, high = (side[numbers][:, columns] for side in self.bounds)
            if np.array_equal(low, high):
                return tt.lift(low)
            return tt.stack(_evaluated([self._rows[number][columns] for number in numbers], point, packed=True))

        products = []
        for (columns, commanded), numbers in alike.items():
            total = tt.lift(np.zeros((len(numbers), sensitivity.shape[1])))
            if columns:
                total += tt.sum(block(numbers, np.array(columns))[:, None] * sensitivity[list(columns)].transpose(), -1)
            if commanded:
                direct = block(numbers, np.arange(count, self.bounds.low.shape[1]))
                total += (direct[:, None] * basis[:, None]).reshape(*total.shape)
                if fed is not None:
                    total += tt.sum(direct[:, None] * fed.transpose(), -1)
            products.append(total)
        return tt.concatenate(products)[np.argsort(np.concatenate(list(alike.values())))]


def _evaluated(values: list[Value], point: Point, packed: bool) -> list[Value]:
    return tt.substitute(values if packed else tt.on_master_weights(values), point)
