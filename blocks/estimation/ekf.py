"""An extended Kalman filter on a model's states and parameters, with Jacobians derived from the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ... import codegen as tt
from ...codegen import Array, InputError, Interval, Program, Signal, Value
from ..arguments import broadcast_setting, looked_up
from ..plants.jacobian_bounds import bounded_rows
from ..plants.model import PlantModel

MAX_UNKNOWNS = 64
LOAD_DRIFT, STATE_DRIFT = 2e-3, 1e-4  # by default, of the radius of a range in each step
MIN_NOISE = 1e-7  # of a sensor's range; 32 bits resolve no more


@dataclass(frozen=True, kw_only=True)
class Unknown:
    """An input or a state of the model that is to be estimated. Values are physical, for all elements or for each.

    drift: the standard deviation of the model's error in one step.
    next: the output that gives its next value. A state follows its own update; an input with none is a parameter.
    initial: the first estimate; by default, the middle of an input's range, or where a state starts.
    deviation: that estimate's standard deviation; by default, a quarter of the width of its range.
    """

    drift: ArrayLike
    next: str | None = None
    initial: ArrayLike | None = None
    deviation: ArrayLike | None = None


def with_estimator(
    model: Program | PlantModel,
    unknowns: Mapping[str, Unknown] | None = None,
    sensors: Mapping[str, ArrayLike] | None = None,
    *,
    gate: float = 5.0,
    patience: int = 2,
) -> Program:
    """Adds `predict` and `update`; `step` stays the model itself.

    `unknowns` are by default a load on each command. The plant's states that they leave out follow them, and then
    `observe` is added too, which gives the plant's outputs at the estimate.
    `sensors` names the outputs or unknowns that are measured, with the standard deviation of each one's noise; by
    default, the plant's outputs with its noise.
    A measurement more than `gate` deviations from its prediction is refused (0 takes them all). When one sensor
    is refused more than `patience` times in a row, the plant has changed, and the covariance opens to its bound.
    """
    plant = PlantModel(model)
    if unknowns is None:
        plant = plant.with_loads()
        loads = plant.disturbance_inputs[-len(plant.command_inputs) :]
        unknowns = {load.signal.name: Unknown(drift=LOAD_DRIFT * load.range.radius) for load in loads}
    if sensors is None:
        noises = np.split(plant.noise, np.cumsum([signal.size for signal in plant.observed])[:-1])
        sensors = {signal.name: noise for signal, noise in zip(plant.observed, noises, strict=True)}
    if not sensors:
        raise InputError("an estimator needs at least one sensor.")
    if not (0 <= gate <= 100 and 1 <= patience <= 10_000):
        raise InputError("the gate must be from 0 to 100 deviations, and the patience from 1 to 10,000 samples.")
    plant = plant.addressing([*unknowns, *sensors, *(unknown.next for unknown in unknowns.values() if unknown.next)])
    model, calibration = plant.program, plant.calibration
    variables = {value.signal.name: value for value in (*tt.inputs_of(model.step), *tt.states_of(model))}
    outputs = {signal.name: value for signal, value in tt.outputs_of(model.step).items()}
    if learned := [n for n, v in variables.items() if v.signal.role not in ("input", "state") and n not in unknowns]:
        raise InputError(f"the model learns '{learned[0]}', which a filter cannot follow. Give it the plain model.")
    mentioned = [value for name, value in (variables | outputs).items() if name in unknowns or name in sensors]
    unlisted = {
        value.signal.name: Unknown(drift=STATE_DRIFT * calibration.limits_of(value).radius)
        for value in plant.memory_behind([*mentioned, *outputs.values()])
        if value.signal.name not in unknowns
    }
    unknowns = {**unknowns, **unlisted}
    if not unknowns:
        raise InputError("an estimator needs at least one unknown, and the model has no state. Name an input.")
    originals = [looked_up(name, variables, "input or state") for name in unknowns]
    estimates = [
        _estimate(value.signal, calibration.limits_of(value), unknown)
        for value, unknown in zip(originals, unknowns.values(), strict=True)
    ]
    radius = np.concatenate([estimate.range.radius for estimate in estimates])
    if len(radius) > MAX_UNKNOWNS:
        raise InputError(f"{len(radius)} unknowns are past the limit of {MAX_UNKNOWNS}. Use --learn for weights.")
    estimated = dict(zip(originals, estimates, strict=True))
    updates = {**tt.updates_of(model.step), **plant.next_state}
    drifts, deviations, transitions = [], [], {}
    for (name, unknown), (value, estimate) in zip(unknowns.items(), estimated.items(), strict=True):
        drifts.append(broadcast_setting(unknown.drift, estimate.size, f"the drift of '{name}'", "zero or positive"))
        deviation = estimate.range.radius / 2 if unknown.deviation is None else unknown.deviation
        deviations.append(broadcast_setting(deviation, estimate.size, f"the deviation of '{name}'", "positive"))
        next_value = looked_up(unknown.next, outputs, "output") if unknown.next else updates.get(value, value)
        if next_value.size != value.size:
            raise InputError(f"'{name}' has {value.size} elements, but '{unknown.next}' has {next_value.size}.")
        if next_value is not value:
            (transitions[estimate],) = tt.substitute([next_value], estimated)
    next_states = [transitions.get(estimate, estimate) for estimate in estimates]
    drift, deviation = (np.minimum(np.concatenate(given) / radius, 1) for given in (drifts, deviations))

    labelled = {name: value.signal for name, value in variables.items()} | {s.name: s for s in model.step.outputs}
    sensed = [looked_up(name, {**variables, **outputs}, "output or unknown") for name in sensors]
    samples = [_sample(labelled[name], calibration.limits_of(n)) for name, n in zip(sensors, sensed, strict=True)]
    noises = [
        broadcast_setting(sensors[name], n.size, f"the noise of '{name}'", "positive")
        for name, n in zip(sensors, sensed, strict=True)
    ]
    noise = np.maximum(np.concatenate(noises), MIN_NOISE * np.hstack([s.range.radius for s in samples]))
    (expected,) = tt.substitute([tt.join(sensed)], estimated)

    with tt.named("update"):
        rows, nonzero = _jacobian(expected, noise, estimates, radius)
        settings = tt.Measurement((len(radius),), tuple(nonzero.argmax(axis=1).tolist()), gate=gate, patience=patience)
        covariance = tt.Covariance(settings, deviation**2)
        correction, factors = covariance.updated(tt.join(rows), (tt.join(samples) - expected) / noise)
        corrected = {
            estimate: estimate + step * estimate.range.radius.reshape(estimate.shape)
            for estimate, step in zip(estimates, tt.split(correction, estimates), strict=True)
        }
        results = {replace(e.signal, role="output", initial=None): value for e, value in corrected.items()}
        update = tt.entry([*_used(model, [expected]), *samples], results, {covariance.factors: factors} | corrected)
    with tt.named("predict"):
        rows, nonzero = _jacobian(tt.join(next_states), radius, estimates, radius)
        unused = [tt.input("(unused)", 1, low=-1, high=1)]  # an entry needs an input
        predicted = {covariance.factors: covariance.predicted(rows, nonzero, drift)} | transitions
        added = {"predict": tt.entry(_used(model, next_states) or unused, updates=predicted), "update": update}
    if unlisted:
        filtered = tt.substitute(plant.observed.values(), estimated)
        signals = (replace(s, name=f"filtered {s.name}", role="output", trained=None) for s in plant.observed)
        added["observe"] = tt.entry(_used(model, filtered) or unused, dict(zip(signals, filtered, strict=True)))
    return replace(model, entries={**model.entries, **added})


def estimate_covariance(program: Program, state: Mapping[str, Array]) -> Array:
    """The covariance of a filter's unknowns in physical units, from a runner's `state()`."""
    radius = np.concatenate([signal.range.radius for signal in program.entries["update"].outputs if signal.range])
    factors = next(values for name, values in state.items() if name.startswith("covariance"))
    return np.asarray(tt.Covariance.matrix(factors, len(radius)) * np.outer(radius, radius))


def _estimate(signal: Signal, limits: Interval, unknown: Unknown) -> Value:
    if not np.all(limits.radius > 0):
        raise InputError(f"the range of '{signal.name}' has no width, so there is nothing to estimate. Widen it.")
    start = next(value for value in (unknown.initial, signal.initial, limits.middle) if value is not None)
    name = f"estimated {signal.name}"
    return tt.declare(Signal.checked(name, signal.shape, "estimate", *limits, signal.units, signal.labels, start))


def _sample(signal: Signal, limits: Interval) -> Value:
    """Its range is wider than what is measured, so that noise at the edge is not cut off."""
    name = f"measured {signal.name}"
    return tt.declare(replace(signal, name=name, role="input", range=limits.widened(1.25), initial=None, optional=True))


def _used(model: Program, values: Sequence[Value]) -> list[Value]:
    used = set(tt.variables_of(values))
    return [value for value in tt.inputs_of(model.step) if value in used]


def _jacobian(values: Value, units: Array, unknowns: Sequence[Value], radius: Array) -> tuple[list[Value], Array]:
    """The rows in the filter's units, and which entries are not proved to be zero throughout the ranges."""
    rows, nonzero = [], []
    for row, (low, high) in bounded_rows(values, units, unknowns, radius):
        known = low == high
        if known.any():  # taken one by one, so that no work is left that only fed a known entry
            row = tt.join(tt.lift(low[k]) if known[k] else row[k] for k in range(row.size))
        rows.append(row)
        nonzero.append(~known | (low != 0))
    return rows, np.array(nonzero)
