"""Predictive control of an F-16's angle of attack on a neural model, within the elevator's travel and rate."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import LinearConstraint, minimize
from scipy.signal import cont2discrete

from ... import codegen as tt
from ...blocks import Mpc, with_mpc
from ...pipeline import compile_model, replay
from ...runtime import F16Longitudinal, Recording, Runner, Trace, closed_loop
from ...runtime.plants.f16 import short_period
from ...train import Regressor, read_module
from . import common
from .common import CLOCK, REFERENCE, SAMPLE_TIME, Array

STEPS, CHECKED_EVERY = 2000, 19
LARGE = -2.0, 20.0  # deg of commanded angle of attack
TRAVEL, RATE = short_period.ELEVATOR_LIMIT, short_period.ELEVATOR_RATE_LIMIT * SAMPLE_TIME
LOW, HIGH = [-15, -80], [35, 80]  # of alpha and q
TRIM = F16Longitudinal().state
HORIZON, MOVES = 30, 6
MPC = Mpc(
    command="elevator",
    feedback={"motion": "next motion"},
    weights=[1, 0],
    horizon=HORIZON,
    moves=MOVES,
    change_penalty=1.0,  # at which the elevator is about as busy as the baseline makes it
    rate=RATE,
    delay=1,
    initial=TRIM.elevator,
    measurement_gain=0.5,
    offset_gain=0.05,
    terminal=False,
    iterations=64,
    preview=True,
    diagnostics=True,
)
QUIET_COST = HORIZON * 0.01**2  # of an error as small as the noise; in level flight a cost can be nearly zero
GOALS = {
    "rms on large commands is no worse than the baseline's": lambda m: m["rms"] <= m["rms_baseline"],
    "the plans cost within 5% of scipy's": lambda m: max(m["cost_ratio"], m["cost_ratio_worst"]) <= 1.05,
    "a step takes at most 336,000 cycles": lambda m: m["cycles"] <= 336_000,
}
SUMMARY = (
    "Each rms is the error of the angle of attack from the reference model, in deg, at 150 m/s and 3,000 m with speed "
    "and altitude held. Commands are steps between -2 and 20 deg, or between 0 and 12 deg for 'small'. Activity is the "
    "elevator's rms rate, in deg/s. The cost ratios compare the plans that the C gave in flight with converged SLSQP "
    "solutions of the same problems: in total, and at the worst of the checked steps, which include each new command. "
    "There, a cost below that of an error of 0.01 deg, the sensor's noise, counts as that."
)

# The plan is for the surface, whose limits those are. A lead on the way to the actuator cancels most of its lag.
LEAD = np.array([-1.5, 2.5])  # on the last demand and on this one
_inertia, _friction, _ = short_period.ACTUATOR[1]
_lag = np.array([[0, 1], [-1 / _inertia, -_friction / _inertia]]), np.array([[0], [1 / _inertia]]), np.eye(2), 0
_free, _forced = cont2discrete(_lag, SAMPLE_TIME)[:2]
ACTUATOR = np.block(
    [[_free, _forced * LEAD], [np.eye(4)[3]]]
)  # (position, rate, last demand, demand) to the next three
# From the reference model's (r, r', goal) to r at each sample that the plan can reach.
_course = np.vstack([REFERENCE.transition, [0, 0, 1]])
PREVIEW = np.array([np.linalg.matrix_power(_course, MPC.delay + 1 + k)[0] for k in range(HORIZON)])


def identified(rng: np.random.Generator, steps: int = 5000) -> Regressor:
    """From (alpha, q, elevator, next elevator) to the change of alpha and q."""
    record = common.excite(F16Longitudinal(fixed_path=True, seed=rng), steps, rng, LARGE[0] - 4, LARGE[1] + 4)
    return common.identify([record._replace(commands=np.roll(record.measured[:, 2:], -1))], rng).requires_grad_(False)


def aircraft_model(network: Regressor) -> tt.Program:
    """The network behind the actuator, whose state is not measured."""
    ranges = {"flight": {"low": [*LOW, -30, -30], "high": [*HIGH, 30, 30]}}
    airframe = read_module(network, network.centre[None], ranges, input_names=["flight"], output_names=["change"])
    motion = tt.input("motion", 2, low=LOW, high=HIGH, units=["deg", "deg/s"], labels=["alpha", "q"])
    demand = tt.input("elevator", 1, low=-TRAVEL, high=TRAVEL, units="deg")
    bound = np.array([30, 100, 30])
    actuator = tt.state("actuator", 3, initial=[TRIM.elevator, 0, TRIM.elevator], low=-bound, high=bound)
    moved = ACTUATOR @ tt.concatenate([actuator, demand])
    outputs, _ = tt.call(airframe, [tt.concatenate([motion, actuator[:1], moved[:1]])])
    return tt.program([motion, demand], {"next motion": motion + outputs["change"][0]}, {actuator: moved})


def controller(model: tt.Program) -> tt.Program:
    """step(alpha, q, goal). Like the baseline, it learns of a new goal only when that is given."""
    motion, _, goal = common.baseline_inputs()
    reference = tt.state("reference model", 2, initial=[TRIM.alpha, 0], low=[LOW[0], -100], high=[HIGH[0], 100])
    last = tt.state("last demand", 1, initial=TRIM.elevator, low=-TRAVEL, high=TRAVEL)
    course = tt.concatenate([reference, goal[None]])
    predictive = with_mpc(model, MPC)
    outputs, updates = tt.call(predictive, [motion, PREVIEW @ course])
    updates |= {reference: REFERENCE.transition @ course, last: outputs["command"]}
    command = tt.clip(LEAD @ tt.concatenate([last, outputs["command"]]), -TRAVEL, TRAVEL)
    program = tt.program([motion, goal], outputs | {"command": command, "course": course, "before": last}, updates)
    return replace(predictive, entries=program.entries, sample_time=SAMPLE_TIME)


def fly(runner: Runner, goals: Array, seed: int, more_sensors: tuple[str, ...] = ()) -> Trace:
    aircraft = F16Longitudinal(fixed_path=True, sensors=("alpha", "q", *more_sensors), seed=seed)
    return closed_loop(
        aircraft, lambda k, seen: runner.step([*seen, goals[k]]), len(goals), first_command=TRIM.elevator
    )


def costs(network: Regressor, outputs: Array) -> tuple[float, float]:
    """The cost of the plan that the C gave, and the least that SLSQP finds, both on PyTorch's network in float64."""
    plan, state, offset, course, (last,) = np.split(outputs[1:], np.cumsum([MOVES, 5, 2, 3]))
    interpolation = MPC.shares(np.arange(HORIZON))

    def cost(plans: Array) -> Array:
        demands = np.column_stack([np.full(len(plans), last), plans @ interpolation.T])
        motion, actuator = np.hsplit(np.tile(state, (len(plans), 1)), [2])
        alphas = []
        for demand in demands.T:
            moved = np.column_stack([actuator, demand]) @ ACTUATOR.T
            change = network(torch.from_numpy(np.column_stack([motion, actuator[:, 0], moved[:, 0]])))
            motion = motion + change.numpy() + offset
            actuator = moved
            alphas.append(motion[:, 0])
        errors = np.column_stack(alphas[1:]) - PREVIEW @ course
        return np.asarray(np.sum(errors**2 + np.diff(demands) ** 2 * MPC.change_penalty, axis=1))

    ours = cost(plan[None])[0]
    fd_steps = 1e-5 * np.eye(MOVES)

    def with_gradient(knots: Array) -> tuple[float, Array]:
        values = cost(np.vstack([knots, knots + fd_steps, knots - fd_steps])) / ours
        return values[0], np.subtract(*np.split(values[1:], 2)) / 2e-5

    room = RATE * np.append(1, np.diff(MPC.knots))
    before = last * np.eye(MOVES)[0]
    rates = LinearConstraint(np.diff(np.eye(MOVES), axis=0, prepend=0), before - room, before + room)
    limits = {"bounds": [(-TRAVEL, TRAVEL)] * MOVES, "constraints": rates}
    best = minimize(with_gradient, np.full(MOVES, last), jac=True, method="SLSQP", tol=1e-7, **limits)
    if not best.success:
        raise tt.CheckError(f"SLSQP did not converge, so there is no cost to compare with: {best.message}.")
    return ours, best.fun * ours


def run(folder: Path, seed: int, target: str, progress: Callable[[str], object]) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    progress("Identifying the aircraft")
    network = identified(rng)
    program = controller(aircraft_model(network))
    build = compile_model(program, name="mpc", target=target, horizon=25, progress=progress)
    baseline = compile_model(common.baseline().program(*common.baseline_inputs()), target="generic")

    progress("Flying with the C in the loop, and replaying that on the emulated core")
    recording = Recording(build.host())
    goals = common.step_commands(STEPS, rng, *LARGE)
    metrics: dict[str, Any] = {}
    figures, flown = {}, {}
    for size, steps, runner in ("", goals, recording), ("_small", common.step_commands(STEPS, rng), build.host()):
        wanted = REFERENCE.response(steps, TRIM.alpha)
        flown[size] = fly(runner, steps, seed)
        flights = {"MPC": flown[size], "LQI": fly(baseline.host(), steps, seed, ("dynamic_pressure",))}
        for law, trace in zip((size, f"{size}_baseline"), flights.values(), strict=True):
            metrics[f"rms{law}"] = common.rms(trace.truth[:, 0] - wanted)
            metrics[f"activity{law}"] = common.activity(trace.truth[:, 2])
        figures[f"{'Small' if size else 'Large'} commands, with the C in the loop"] = common.plot_flights(
            flights, wanted
        )
    metrics |= replay(build, recording, period=SAMPLE_TIME, clock=CLOCK)

    progress("Solving the same problems to convergence with scipy")
    checked = np.union1d(np.flatnonzero(np.diff(goals)) + 1, np.arange(0, STEPS, CHECKED_EVERY))
    ours, least = np.transpose([costs(network.double(), row) for row in flown[""].outputs[checked]])
    excess = (ours - least) / np.maximum(least, QUIET_COST)
    metrics |= {"cost_ratio": float(ours.sum() / least.sum()), "cost_ratio_worst": float(1 + excess.max())}
    build.report |= {"summary": SUMMARY, "metrics": metrics | {"costs_checked": len(checked)}}
    build.save(folder, figures)
    return build.report
