"""From a plant model to an `Mrac`: its baseline law, its model, and settings that suit the plant's noise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import control
import numpy as np
from scipy.linalg import block_diag

from ... import codegen as tt
from ...blocks.arguments import looked_up
from ...blocks.control.lqi import Lqi, ScheduledLqi
from ...blocks.control.mrac.controller import Mrac, least_squares_weights
from ...blocks.control.mrac.uncertainty import Adaptation
from ...blocks.control.reference_model import ReferenceModel
from ...blocks.learning.ekf import MAX_DRIFT
from ...blocks.plants.model import OperatingPoint, PlantModel
from ...blocks.plants.realisation import Realisation, reduced
from ...blocks.plants.signals import as_input, part, trained_range
from ...codegen import InputError, Program, Value
from ...codegen.ir.graph import Array, Interval
from ...runtime.runners import ReferenceRunner
from ...runtime.simulation.loop import SimulatedPlant, closed_loop
from .lqi import Loop, tuned_lqi

KNOTS = 5  # of a schedule
CHECKED_GOALS, MIDDLE = 5, 2  # the margins must hold at all of them; the design is at the middle one
CHECKED_ORDER, CHECKED_DETAIL = 60, 1e-6  # of the plant that those margins are found on
COMMAND_NOISE = 0.02  # of its range: the most that sensor noise may move the command
MAX_DEAD_ZONE = 0.25
SPARE_GAIN = 1.1
FADE, RECOVERY, SETTLING = 0.6, 6.0, 16.0  # in time constants of the reference model
LINEAR_ENOUGH = 1.8  # the most that learning may change the effect on the design's own model
SETTLED = 0.05  # of a step
ATTEMPTS = 5  # each with half the gain of the last


class _Local(NamedTuple):
    """A sampled linear model about an equilibrium, and the plants on which its law must keep the margins."""

    a: Array
    b: Array
    state: Array
    command: float
    checked: list[control.StateSpace]


class _Form(NamedTuple):
    """A plant on a state that the law can feed back."""

    model: Program
    locals: list[_Local]  # one for each knot
    jacobian: Array  # of the model's error in the outputs, with respect to an error in the command
    knots: Sequence[float] = (0.0,)
    condition: Value | None = None
    realisation: Realisation | None = None


def design_mrac(
    plant: PlantModel,
    reference: ReferenceModel,
    goals: tuple[float, float],
    *,
    track: str | None = None,
    schedule: str | None = None,
    disturbances: Mapping[str, float] | None = None,
    delay: int = 1,
    **lqi: float,
) -> Mrac:
    """An adaptive law that makes the output `track`, by default the first, follow goals between these two.

    The baseline keeps its margins over those goals, with `delay` samples in the loop; further keywords are the margins
    and weights of `design_lqi`. It is scheduled on the disturbance `schedule`, if one is named. The others are taken to
    stay at `disturbances`, or else at the middle of their trained range.
    """
    if not np.isclose(reference.sample_time, plant.sample_time):
        raise InputError(f"the reference model must have the plant's sample time, {plant.sample_time:g} s.")
    if not goals[0] < goals[1]:
        raise InputError(f"the goals are {goals}. Give them as (low, high).")
    labels = plant.outputs.labels
    track = track or plant.outputs.labels[0]
    first = looked_up(track, {name: k for k, name in enumerate(labels)}, "output")
    order = np.array([first, *np.delete(np.arange(len(labels)), first)])
    travel = trained_range(plant.commands)

    def rests(held: Mapping[str, float]) -> list[OperatingPoint]:
        return [plant.trim({**(disturbances or {}), **held, track: x}) for x in np.linspace(*goals, CHECKED_GOALS)]

    if plant.measured_states is not None and plant.commands.size == 1:
        form = _measured_form(plant, order, rests, schedule)
    elif schedule:
        raise InputError("a schedule needs one command, and outputs that are the whole state. Leave `schedule` out.")
    else:
        form = _filtered_form(plant, order, rests({}))

    # Learning is smoothed over the reference model's time constant, and ignores what the noise leaves after that.
    noise = plant.noise[order]
    smoothing = float(np.exp(-reference.frequency * reference.sample_time))
    scatter = np.linalg.norm(least_squares_weights(form.jacobian, noise) * noise) * (1 - smoothing) / travel.radius[0]
    dead_zone = float(np.clip(scatter, Adaptation.dead_zone, MAX_DEAD_ZONE))
    state_noise = np.pad(noise, (0, form.realisation.hidden if form.realisation else 0))
    command_noise = COMMAND_NOISE * 2 * travel.radius[0]
    for _ in range(ATTEMPTS):
        laws = [_baseline(local, reference, delay, state_noise / command_noise, lqi) for local in form.locals]
        # A load can pass for a loss of effect, so the gain that makes up for one must stay inside the margin.
        least_effect = np.clip(SPARE_GAIN / control.db2mag(min(law.margins.gain for law in laws)), 0.25, 1)
        design = Mrac(
            baseline=ScheduledLqi(form.knots, laws, travel.low[0], travel.high[0]),
            state=as_input(part(plant.outputs, order, "outputs")),
            condition=form.condition,
            goal=tt.input("goal", low=goals[0], high=goals[1], units=plant.outputs.units[first]),
            model=form.model,
            noise=noise.tolist(),
            authority=travel.radius[0],
            error_limit=goals[1] - goals[0],
            fade=FADE / reference.frequency,
            recovery=RECOVERY / reference.frequency,
            adaptation=Adaptation(
                dead_zone=dead_zone, drift=MAX_DRIFT, smoothing=smoothing, least_effect=float(least_effect)
            ),
            realisation=form.realisation,
        )
        if _settles(design, plant, order, rests({}), schedule, delay):
            return design
        command_noise = max(np.linalg.norm(law.feedback * state_noise) for law in laws) / 2
    raise InputError(
        f"no baseline with these margins settles on the model after steps from {goals[0]:g} to {goals[1]:g}. Lower "
        "the reference model's frequency, or narrow the goals."
    )


def _measured_form(
    plant: PlantModel, order: Array, rests: Callable[[Mapping[str, float]], list[OperatingPoint]], schedule: str | None
) -> _Form:
    """The plant's own equations, on its outputs."""
    assert plant.measured_states is not None and plant.outputs.range
    indices = plant.measured_states[order]
    ranges = [plant.outputs.range.at(order), trained_range(plant.commands)]
    names = plant.disturbances.labels
    condition = None
    knots = [0.0]
    local_models = []
    if schedule:
        signal = part(plant.disturbances, [looked_up(schedule, {n: k for k, n in enumerate(names)}, "disturbance")])
        ranges.append(trained_range(signal))
        condition = as_input(replace(signal, shape=(), range=ranges[-1]))
        knots = np.linspace(*ranges[-1], KNOTS)[:, 0].tolist()
    for knot in knots:
        points = rests({schedule: knot} if schedule else {})
        checked = [plant.linearise(point)[order.tolist(), 0] for point in points]
        nominal = checked[MIDDLE]
        rest = points[MIDDLE]
        a, b = nominal.A[np.ix_(indices, indices)], nominal.B[indices, 0]
        local_models.append(_Local(a, b, rest.outputs[order], rest.commands[0], checked))

    def change(z: Value, u: Value, *scheduled: Value) -> Value:
        held = [scheduled[0] if name == schedule else x for name, x in zip(names, rest.disturbances, strict=True)]
        return plant.equations(z[np.argsort(indices)], u, tt.stack(held) if held else ())[0][indices] - z

    jacobian = local_models[len(knots) // 2].b
    return _Form(_change_model(change, ranges), local_models, jacobian, knots, condition)


def _filtered_form(plant: PlantModel, order: Array, points: list[OperatingPoint]) -> _Form:
    """One linear model, whose hidden states are filters."""
    linear = Realisation(plant, points[MIDDLE], order)
    checked = [_observed(reduced(plant, point, CHECKED_ORDER, CHECKED_DETAIL), linear, order) for point in points]
    model = _change_model(linear.change, [linear.range, trained_range(plant.commands)])
    local = _Local(linear.a, linear.b, linear.rest, linear.command, checked)
    return _Form(model, [local], linear.load_response, realisation=linear)


def _baseline(local: _Local, reference: ReferenceModel, delay: int, noise: Array, lqi: Mapping[str, float]) -> Lqi:
    identity = np.eye(len(local.a))
    period = reference.sample_time
    sampled = control.ss(local.a, local.b[:, None], identity, 0, period)
    rates = control.ss((local.a - identity) / period, sampled.B / period, identity, 0)
    loops = [Loop(plant, delay) for plant in local.checked]
    return tuned_lqi(rates, sampled, reference, loops, trim=(local.state, local.command), noise=noise, **lqi)


def _settles(
    design: Mrac, plant: PlantModel, order: Array, points: list[OperatingPoint], schedule: str | None, delay: int
) -> bool:
    """Whether the baseline comes to rest on the whole model, which friction or a limit can prevent despite margins."""
    reference = design.baseline.reference
    runner = ReferenceRunner(design.program(np.zeros(design.weight_count)))
    hold = round(SETTLING / (reference.frequency * reference.sample_time))
    low, high = (points[k].outputs[order[0]] for k in (1, -2))
    goals = np.repeat([high, low], hold)
    simulated = SimulatedPlant(plant, points[MIDDLE])
    simulated.noise = 0 * simulated.noise
    condition = [
        x for name, x in zip(plant.disturbances.labels, simulated.disturbances, strict=True) if name == schedule
    ]
    sent = [points[MIDDLE].commands[0]] * (delay + 1)

    def law(step: int, measured: Array) -> Array:
        given = [sent[step]] if design.realisation else condition
        outputs = runner.step([*measured[order], *given, goals[step], 1])
        if design.realisation:
            runner.call("learn", measured[order])
        sent.append(outputs[0])
        return outputs

    trace = closed_loop(simulated, law, len(goals), first_command=sent[0], delay=delay)
    if not 1 / LINEAR_ENOUGH < (effect := np.median(trace.outputs[:, -1])) < LINEAR_ENOUGH:
        raise InputError(
            f"in steps between the goals, the command has {effect:.2g} times the effect that it has at rest, so one "
            "linear model cannot stand for the hidden states. Measure them, narrow the goals, or use with_mpc."
        )
    errors = np.abs(trace.truth[:, order[0]] - goals).reshape(2, -1)[:, -hold // 4 :]
    return bool(errors.max() < SETTLED * (high - low))


def _observed(plant: control.StateSpace, model: Realisation, order: Array) -> control.StateSpace:
    """The plant with the model's filter behind it: from the command to the outputs, in order, and the hidden states."""
    count = model.outputs
    sensed = plant.C[order]
    a = np.block(
        [
            [plant.A, np.zeros((plant.nstates, model.hidden))],
            [model.a[count:, :count] @ sensed, model.a[count:, count:]],
        ]
    )
    return control.ss(
        a, np.vstack([plant.B, model.b[count:, None]]), block_diag(sensed, np.eye(model.hidden)), 0, plant.dt
    )


def _change_model(change: Callable[..., Value], ranges: list[Interval]) -> Program:
    """As `Mrac` takes it: from one row of the state, the command and any condition."""
    low, high = np.hstack(ranges)
    count = len(ranges[0].low)
    row = tt.input("row", len(low), low=low, high=high)
    return tt.program([row], {"change": change(row[:count], *(row[k] for k in range(count, len(low))))})
