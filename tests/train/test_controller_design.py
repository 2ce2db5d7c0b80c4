"""Designed controllers, flown as C on plants that python-control simulates."""

from collections import deque

import control
import numpy as np
import pytest

from trimtab.blocks import PlantModel
from trimtab.codegen import CheckError, InputError, Status
from trimtab.train import design_controller

s, z = control.tf("s"), control.tf([1, 0], [1], 1)


def sampled(system):
    return control.ss(system).sample(1)


def late(system, samples):
    return sampled(system) * control.ss(z**-samples)


def coupled(gains, time_constants):
    count = len(time_constants)
    return sampled(control.ss(np.diag(-1 / np.array(time_constants)), np.eye(count), gains, 0)) * np.diag(
        1 / np.array(time_constants)
    )


def model_of(system, noise=0.002, **roles):
    system = control.ss(system.A, system.B, system.C, system.D, 1)
    names = {"inputs": [f"u{k}" for k in range(system.ninputs)], "outputs": [f"y{k}" for k in range(system.noutputs)]}
    system.update_names(**names)
    ranges = {name: {"low": -1, "high": 1} for group in names.values() for name in group}
    return PlantModel(system, ranges=ranges, noise=dict.fromkeys(names["outputs"], noise), **roles)


def flight(build, system, set_points, load=0.0, gain=1.0, delay=1, noise=0.0):
    """The outputs and the commands, from rest at zero. The load begins half-way."""
    runner, random = build.host(), np.random.default_rng(0)
    state, waiting, rows = np.zeros(system.nstates), deque([np.zeros(system.ninputs)] * delay), []
    for time, set_point in enumerate(set_points):
        outputs = system.C @ state
        waiting.append(runner.step(np.r_[outputs + random.normal(0, noise, outputs.shape), set_point]))
        rows.append((outputs, waiting[-1]))
        state = system.A @ state + system.B @ (gain * waiting.popleft() + load * (2 * time >= len(set_points)))
    return (np.array(column) for column in zip(*rows, strict=True))


PLANTS = {
    "integrating with dead time": late(0.05 / s / (3 * s + 1), 4),
    "unstable": sampled(2 / (15 * s - 1)),
    "inverse response": sampled(-(1 - 6 * s) / (8 * s + 1) / (4 * s + 1)),
    "two crossed loops": coupled([[0.3, 1], [0.9, -0.2]], [10, 16]),
    "a spare command": coupled([[0.6, 0.5]], [5, 14]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTS)
def test_the_c_holds_its_set_point_against_a_load_on_a_changed_plant(name):
    system = PLANTS[name]
    build = design_controller(model_of(system), law="linear").build
    wanted = np.array([0.3, -0.1])[: system.noutputs]
    for gain, delay in (1, 1), (1.5, 2):
        outputs, commands = flight(build, system, [0 * wanted] * 5 + [wanted] * 1200, 0.1, gain, delay)
        assert np.abs(commands[:5]).max() < 1e-3
        assert np.abs(commands).max() <= 1 + 1e-6
        assert np.abs(outputs[np.r_[550:600, -50:0]] - wanted).max() < 2e-3
    runner, applied = build.host(), np.array([0.5, -0.6])[: system.ninputs]
    runner.call("manual", np.r_[wanted, wanted, applied])
    assert runner.step(np.r_[wanted, wanted]) == pytest.approx(applied, abs=0.02)
    _, commands = flight(build, system, [wanted] * 2000, noise=0.002)
    assert np.diff(commands[500:], axis=0).std(axis=0).max() / 2 < 0.022


@pytest.mark.slow
def test_limits_rates_and_the_response_time_are_kept():
    system = sampled(1 / (10 * s + 1) / (2 * s + 1))
    goals = {"limits": {"u0": (-0.8, 0.5)}, "rates": {"u0": 0.05}, "response": 30}
    build = design_controller(model_of(system), law="linear", **goals).build
    outputs, _ = flight(build, system, [0] * 5 + [0.3] * 200)
    assert np.argmax(outputs[5:, 0] > 0.63 * 0.3) == pytest.approx(30, abs=5)

    # However long a set point was out of reach, the way back is the same.
    returns = []
    for stay in 300, 3000:
        outputs, commands = flight(build, system, [0] * 5 + [0.9] * stay + [0.2] * 300)
        assert commands.max() == pytest.approx(0.5, abs=1e-4)
        assert np.abs(np.diff(commands, axis=0)).max() < 0.0501
        returns.append(outputs[-300:, 0])
    assert returns[1] == pytest.approx(returns[0], abs=1e-3)
    assert returns[1][150:] == pytest.approx(0.2, abs=0.01)


@pytest.mark.slow
def test_a_set_point_beyond_its_limit_does_not_take_the_output_past_it():
    system = late(1.2 / (10 * s + 1) / (4 * s + 1), 3)
    build = design_controller(model_of(system), law="pid", limits={"y0": (None, 0.5)}).build
    outputs, _ = flight(build, system, [0] * 5 + [-0.8] * 200 + [0.9] * 200)
    assert outputs.max() < 0.52
    assert outputs[-1, 0] == pytest.approx(0.5, abs=2e-3)


@pytest.mark.slow
def test_an_output_that_is_not_tracked_is_kept_within_its_limit():
    system = sampled(control.ss([[0, 0.05], [0, -0.25]], [[0], [0.25]], np.eye(2), 0))  # position and speed
    goals = {"track": ["y0"], "limits": {"y1": (-0.3, 0.3)}}
    with pytest.raises(InputError, match="Use --law mpc"):
        design_controller(model_of(system), law="pid", **goals)
    controller = design_controller(model_of(system), **goals)
    outputs, _ = flight(controller.build, system, [0] * 5 + [0.8] * 400, load=0.1)
    assert controller.law == "mpc"
    assert 0.25 < outputs[:200, 1].max() < 0.32
    assert outputs[-20:, 0] == pytest.approx(0.8, abs=2e-3)


@pytest.mark.slow
def test_an_unstable_plant_is_not_sent_beyond_the_set_points_that_were_checked():
    system = sampled(0.6 / (15 * s - 1))  # the command's whole range holds 0.6, and there it cannot come back
    build = design_controller(model_of(system), law="pid").build
    outputs, _ = flight(build, system, [0] * 5 + [0.9] * 300 + [0] * 300)
    assert 0.35 < outputs[300, 0] < 0.56
    assert abs(outputs[-1, 0]) < 2e-3
    assert build.host().call("step", [0, 0.9]).status == Status.SATURATED


@pytest.mark.slow
def test_nothing_is_written_for_a_plant_that_no_law_can_hold(tmp_path):
    """A pole that doubles an error in each sample leaves no room for 1.5 times the gain after this delay."""
    with pytest.raises(CheckError, match=r"no law passed.*\n  pid: no gains were found"):
        design_controller(model_of(control.ss(1 / (z - 2))), tmp_path / "out", delay=2, law="pid")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("system", "goals", "cause"),
    [
        (coupled([[1, 0.5], [2, 1.001]], [5, 5]) * 0.3, {}, "can only move y0, y1 together|cannot hold"),
        (sampled(s / (s + 0.1) / (s + 0.2)), {}, "no command has a lasting effect on 'y0'"),
        (sampled(1 / (5 * s + 1)), {"response": 1e9}, "over 1,000 samples"),
        (sampled(1 / (5 * s + 1)), {"rates": {"u0": 1e-12}}, "to cross its range"),
    ],
)
def test_goals_that_the_plant_cannot_meet_are_refused(system, goals, cause):
    with pytest.raises(InputError, match=cause):
        design_controller(model_of(system), **goals)
