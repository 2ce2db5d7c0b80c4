"""A rough linear model of a plant's fast motion, and the network that learns its error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from .... import codegen as tt
from ....codegen import AdaptiveLayer, Array, InputError, Interval, Program, Signal, Value
from ...plants.model import OperatingPoint, PlantModel
from ...plants.realisation import Realisation
from ...plants.signals import as_input, part, spread, trained_range

WEIGHT_BOUND = 4.0  # how far a weight may move; a row of the linear model adds up to one in size
MAX_CORRECTION = 1.0  # it blunts an outlier, and keeps the updates' rounding fine in integers
MIN_LEAK = 1e-5  # in each update; without it, rounding makes weights creep where nothing excites them
MAX_UNITS = 32
INTEGRATING = 30.0  # ranges: a plant whose control would take it further is, for this block, an integrator
# Of the bias and the hat functions, as features. It is below one so that linear terms, which extrapolate, learn first.
HEIGHT = 0.25
CONTROL_UNIT = 0.4  # of what takes the first signal across its own unit; a smaller one learns its effect sooner


@dataclass(frozen=True, kw_only=True)
class FastModel:
    """states' = a states + b control, and outputs = c states + d control, all counted from `rest`.

    Each signal is a scalar made by `input`, and is measured. `slow` signals change the plant, but little within one of
    its transients. `rest` gives one equilibrium by name; what it leaves out is zero, or for a slow signal the middle
    of its range.
    """

    states: Sequence[Value]
    control: Value
    a: ArrayLike
    b: ArrayLike
    outputs: Sequence[Value] = ()
    c: ArrayLike = ()
    d: ArrayLike | None = None
    slow: Sequence[Value] = ()
    rest: Mapping[str, float] = field(default_factory=dict)


class FilteredStates:
    """A plant as a FastModel. Its hidden states are inputs there, until `attached` feeds them from their filter."""

    def __init__(self, plant: PlantModel, point: OperatingPoint | None) -> None:
        point = point or plant.trim()
        self.sample_time = plant.sample_time
        linear = Realisation(plant, point, np.arange(plant.outputs.size))
        command = replace(plant.commands, range=trained_range(plant.commands))
        outputs, (control,), slow = map(_scalar_inputs, (plant.outputs, command, plant.disturbances))
        identity = np.eye(len(linear.a))
        settled = np.linalg.solve(identity * (1 + 1e-12) - linear.a, linear.b * trained_range(command).radius)
        if np.abs(settled / linear.range.radius).max() > INTEGRATING:
            raise InputError("the plant all but integrates, so it has no trim. Model it with its stabiliser on.")
        self._hidden = [tt.input(f"(hidden {k})", low=-1, high=1) for k in range(linear.hidden)]
        self._filter = linear.filtered("hidden states", tt.concatenate([y.reshape(1) for y in outputs]), control)
        # The observer integrates by the trapezoidal rule, so this is the continuous model that it follows exactly.
        to_rates = 2 / plant.sample_time * np.linalg.inv(linear.a + identity)
        names = *plant.outputs.labels, *plant.commands.labels, *plant.disturbances.labels
        rest = dict(zip(names, np.hstack([point.outputs, point.commands, point.disturbances]), strict=True))
        a, b = to_rates @ (linear.a - identity), to_rates @ linear.b
        self.model = FastModel(states=[*outputs, *self._hidden], control=control, a=a, b=b, slow=slow, rest=rest)

    def attached(self, program: Program) -> Program:
        """`step` moves the filter on, and `adapt`, which follows it, reads what it left."""
        if not self._hidden:
            return program
        step = program.step
        adapt = program.entries["adapt"]
        hidden = set(self._hidden)
        inputs = [value for value in tt.inputs_of(step) if value not in hidden]
        step = tt.entry(inputs, tt.outputs_of(step), tt.updates_of(step) | self._filter.updates)
        entries = {
            name: tt.rewire(entry, inputs, spread(estimate, self._hidden))
            for name, entry, estimate in [("step", step, self._filter.hidden), ("adapt", adapt, self._filter.kept)]
        }
        return replace(program, entries=entries)


class ScaledModel:
    """A FastModel in units where one setting suits every plant.

    A *point* holds the states, the outputs and last the control. The model's *rows* are the states' rates and the
    outputs; they depend on its *regressors*, which are the states and the control.
    """

    def __init__(self, model: FastModel) -> None:
        self.signals = [*model.states, *model.outputs, model.control, *model.slow]
        if not (len(model.states) and all(isinstance(s, Value) and s.is_input and s.size == 1 for s in self.signals)):
            raise InputError(
                "a fast model needs at least one state, and each signal must be a scalar made by tt.input()."
            )
        self.names: list[str] = [signal.signal.name for signal in self.signals]
        n, p = len(model.states), len(model.outputs)
        self.states = n
        self.rows = n + p
        self.regressors = [*range(n), n + p]
        in_point = slice(self.rows + 1)

        ranges = Interval(*np.hstack([signal.range for signal in self.signals]))
        rest = np.where(np.arange(len(self.names)) > self.rows, ranges.middle, 0)
        unit = ranges.radius.copy()
        for name, value in model.rest.items():
            rest[self.index_of(name, len(self.names), "rest")] = value
        for name, value, low, high in zip(self.names, rest, *ranges, strict=True):
            if not (low <= value <= high and low < high):
                raise InputError(f"'{name}' rests at {value:g}, which is not inside its range. Correct one of them.")

        a, b, c = _matrix("a", model.a, n, n), _matrix("b", model.b, n, 1), _matrix("c", model.c, p, n)
        jacobian = np.block([[a, b], [c, _matrix("d", np.zeros(p) if model.d is None else model.d, p, 1)]])
        poles = np.linalg.eigvals(a)
        if poles.real.max() >= -1e-9 * np.abs(poles).max():
            raise InputError("the fast model is not stable, so it has no trim. Model the plant with its stabiliser on.")
        settled = -np.linalg.solve(a, b[:, 0])
        gain = np.concatenate([settled, jacobian[n:] @ np.append(settled, 1), [1]])
        if not gain[:-1].any():
            raise InputError("the control of the fast model moves nothing in the steady state. Check 'b'.")
        unit[self.rows] = CONTROL_UNIT / np.abs(gain[:-1] / unit[: self.rows]).max()

        self.natural_frequency = float(np.abs(poles).min())  # of the slowest mode, in rad/s
        self.rest, self.unit = rest[in_point], unit[in_point]
        self.jacobian = jacobian * unit[self.regressors] / unit[: self.rows, None]
        self.gain = gain * unit[self.rows] / self.unit  # from the control to each element, in the steady state
        self.box = Interval(*((side[in_point] - self.rest) / self.unit for side in ranges))
        scaled = (tt.concatenate([signal.reshape(1) for signal in self.signals]) - rest) / unit
        self.point = scaled[in_point]
        self.slow = [scaled[k : k + 1] for k in range(self.rows + 1, len(rest))]

    def index_of(self, name: str, among: int, what: str) -> int:
        if name not in self.names[:among]:
            raise InputError(f"'{what}' names '{name}'. Choose among {', '.join(map(repr, self.names[:among]))}.")
        return self.names.index(name)


class ModelNetwork:
    """The first network. It starts as the linear model, so its weights' change is the correction, Delta1."""

    def __init__(self, model: ScaledModel, units: Mapping[str, int]) -> None:
        if not all(count in range(1, MAX_UNITS + 1) for count in units.values()):
            raise InputError(f"a state takes 1 to {MAX_UNITS} units. Leave it out of 'units' to give it none.")
        self.model = model
        self._units = {model.index_of(name, model.states, "units"): n for name, n in units.items()}
        self.size: Array = np.abs(model.jacobian).sum(axis=1) + ~model.jacobian.any(axis=1)  # the unit of each row
        self.present = self._features(model.point[model.regressors])
        factory = np.zeros((model.rows, self.present.size + 1))
        factory[:, : len(model.regressors)] = model.jacobian / self.size[:, None]
        self.layer = AdaptiveLayer("model weights", factory, bound=WEIGHT_BOUND)

    def _features(self, regressors: Value) -> Value:
        local = [hat_basis(regressors[k], self.model.box, k, count) for k, count in self._units.items()]
        return tt.concatenate([regressors, *local, *scheduled(regressors, self.model.slow)])

    def __call__(self, regressors: Value) -> Value:
        """The model's rows."""
        return self.layer(self._features(regressors)) * self.size


def hat_basis(x: Value, box: Interval, index: int, count: int) -> Value:
    """Triangles spread evenly inside an element's range. With a line, they make any curve that bends at their tips."""
    spacing = 2 * box.radius[index] / (count + 1)
    from_tips = (x - box.low[index]) / spacing - np.arange(1, count + 1)
    return HEIGHT * tt.maximum(1 - tt.maximum(from_tips, -from_tips), 0.0)


def scheduled(features: Value, slow: Sequence[Value]) -> list[Value]:
    """Products that let gains and biases move with the slow signals."""
    return [piece for signal in slow for piece in (features * signal, HEIGHT * signal)]


def weight_update(corrections: Value, features: Value) -> Value:
    """The change of a layer's weights, from a correction to each of its rows at each of several points."""
    directions = tt.concatenate([features, np.full((len(features), 1), HEIGHT**2)], 1)
    return tt.clip(corrections.reshape(len(features), -1), -MAX_CORRECTION, MAX_CORRECTION).transpose() @ directions


def leaky_update(layer: AdaptiveLayer, change: Value, leak: Value | float = 0.0) -> Value:
    """The next weights, drawn toward the factory's by the fraction `leak`."""
    return layer.weights + (change - (leak + MIN_LEAK) * (layer.weights - layer.initial))


def normalised(features: Value) -> Value:
    """The correction that removes a unit of error."""
    return 1 / (HEIGHT**2 + features @ features)


def _scalar_inputs(signal: Signal) -> list[Value]:
    return [as_input(replace(part(signal, [k]), shape=())) for k in range(signal.size)]


def _matrix(name: str, given: ArrayLike, rows: int, columns: int) -> Array:
    """Unlike a setting, a matrix is never broadcast."""
    values = np.asarray(given, np.float64)
    fits = values.shape == (rows, columns) or (values.size == rows * columns and min(rows, columns) <= 1)
    if not (fits and np.isfinite(values).all()):
        raise InputError(f"'{name}' of the fast model must be {rows} x {columns} finite numbers, to suit its signals.")
    return values.reshape(rows, columns)
