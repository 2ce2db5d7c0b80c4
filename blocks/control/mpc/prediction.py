"""A plant model as a predictive controller steps and linearises it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .... import codegen as tt
from ....codegen import Array, InputError, Interval, Value
from ...plants.jacobian_bounds import bounded_rows
from ...plants.model import PlantModel
from ...plants.signals import part, spread

MAX_SENSITIVITY = 256.0  # widths of a state's range, for one width of the command's

Point = Mapping[Value, Value]  # a value for each of the model's inputs and states


class Predictor:
    """A plant's f and h at symbolic points, for the states x that the tracked outputs y or its learning depend on.

    `tracked` picks y from the plant's outputs. One that is fed back is that element of x; `sensed` lists the others.
    """

    def __init__(self, plant: PlantModel, tracked: Array) -> None:
        self.plant = plant
        self.fed_back = plant.fed_back
        self.held = plant.disturbance_inputs
        outputs = tt.join(plant.observed.values())[tracked]
        self.sensed = np.flatnonzero(np.hstack([[s.role == "output"] * s.size for s in plant.observed])[tracked])
        learners = [entry for entry in plant.program.entries.values() if entry.learns]
        learning = [
            value for entry in learners for value in (*tt.outputs_of(entry).values(), *tt.updates_of(entry).values())
        ]
        next_states = plant.memory_behind([outputs, *learning])
        self._states = list(next_states)
        states = plant.state_signal(next_states)
        unknowns = [*self._states, *plant.command_inputs]
        self._outputs = outputs
        self._next = tt.join(next_states.values())
        variables = tt.variables_of([self._outputs, self._next])
        if set(plant.command_inputs).isdisjoint(variables):
            raise InputError("the command has no effect on the tracked outputs. Check `command` and `weights`.")

        assert states.range and states.initial is not None
        self.range = states.range
        self.initial = states.initial
        self.tracked = part(plant.outputs, tracked, "tracked")
        self.radius = np.where(self.range.radius > 0, self.range.radius, 1.0)
        calibration = None if all(variable.signal.range for variable in variables) else plant.calibration
        radius = np.append(self.radius, np.ones(plant.commands.size))
        self.state_jacobian = Jacobian(bounded_rows(self._next, self.radius, unknowns, radius, calibration))
        self.output_jacobian = Jacobian(
            bounded_rows(self._outputs, np.ones(len(tracked)), unknowns, radius, calibration)
        )
        self.linear = all(np.array_equal(*each.bounds) for each in (self.state_jacobian, self.output_jacobian))

    def at(self, x: Value, u: Value, held: Sequence[Value]) -> Point:
        given = dict(zip(self.held, held, strict=True))
        return spread(x, self._states) | spread(u, self.plant.command_inputs) | given

    def memory(self, x: Value) -> Point:
        """The model's own states, as parts of x."""
        return {state: part for state, part in spread(x, self._states).items() if not state.is_input}

    def next_state(self, point: Point, drift: Value, packed: bool = False) -> Value:
        """f, with a drift added to the inputs that are fed back.

        A packed learned layer has the tuned kernels, but each use of one takes its own copy of the weights in RAM.
        """
        (x,) = _evaluated([self._next], point, packed)
        return tt.clip(tt.concatenate([x[: drift.size] + drift, x[drift.size :]]), *self.range)

    def outputs(self, point: Point, packed: bool = False) -> Value:
        return _evaluated([self._outputs], point, packed)[0]

    def max_sensitivity(self, steps: int, unit: Array) -> float:
        """A bound on how far any command, of this radius, can move any of x over its own radius in so many steps."""
        a, b = np.hsplit(self.state_jacobian.bounds.magnitude, [len(self.radius)])
        bound = np.zeros(len(a))
        for _ in range(steps):
            bound = np.minimum(a @ bound + (b * unit).max(axis=1), MAX_SENSITIVITY)
        return float(bound.max())


class Jacobian:
    """The rows of a Jacobian [A B], with respect to x over its radius and to u."""

    def __init__(self, rows: Iterable[tuple[Value, Interval]]) -> None:
        self._rows, bounds = zip(*rows, strict=True)
        self.bounds = Interval(*np.swapaxes(bounds, 0, 1))
        if not np.isfinite(self.bounds).all():
            raise InputError(
                "the model's Jacobian may be infinite inside its ranges, as that of sqrt(u) is at zero. Move the "
                "singularity outside them, or clip the argument."
            )

    def chained(self, point: Point, sensitivity: Value, basis: Value, unit: Array) -> Value:
        """A @ sensitivity + B @ du, for u = unit * (basis @ knots). There is a column for each element of each knot.

        Rows with the same zeros are multiplied together, so a delay line or a block structure wastes no products.
        """
        count = len(sensitivity)
        alike = defaultdict(list)
        for number, nonzero in enumerate(self.bounds.magnitude > 0):
            alike[tuple(np.flatnonzero(nonzero[:count])), nonzero[count:].any()].append(number)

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
                direct = block(numbers, count + np.arange(len(unit))) * unit
                total += (direct[:, None] * basis[:, None]).reshape(*total.shape)
            products.append(total)
        return tt.concatenate(products)[np.argsort(np.concatenate(list(alike.values())))]


def _evaluated(values: list[Value], point: Point, packed: bool) -> list[Value]:
    return tt.substitute(values if packed else tt.on_master_weights(values), point)
