"""The margins of a controller's report, against python-control."""

from dataclasses import replace

import control
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import trimtab.codegen as tt
from trimtab.blocks import PlantModel
from trimtab.blocks.control.goals import Goals
from trimtab.train.design.controller.candidates import Candidate
from trimtab.train.design.controller.dynamics import Dynamics
from trimtab.train.design.controller.linear_plants import System
from trimtab.train.design.controller.region import find_region
from trimtab.train.design.controller.report.findings import reason_for
from trimtab.train.design.controller.report.robustness import open_loops, robustness

z = control.tf("z")
FREQUENCIES = np.geomspace(1e-3, np.pi, 2000)


def margins_of(loop):
    system = control.ss(-loop)
    return robustness(System(system.A, system.B, system.C, system.D), FREQUENCIES[0])


def check_against_python_control(found, loop):
    (margins,) = found.commands
    response = control.frd(loop(np.exp(1j * FREQUENCIES)), FREQUENCIES)
    gains, phases, _, _, crossovers, _ = control.stability_margins(response, returnall=True)
    assert found.stable
    assert margins.gain_up == pytest.approx(gains[gains > 1].min(), rel=2e-3)
    assert margins.gain_down == pytest.approx(gains[gains < 1].max(initial=0), rel=2e-3)
    assert margins.phase == pytest.approx(abs(phases).min(), abs=0.1)
    assert margins.delay == pytest.approx((np.radians(phases % 360) / crossovers).min(), rel=5e-3)
    assert found.disk == pytest.approx(control.disk_margins(loop, FREQUENCIES)[0], rel=5e-3)


@pytest.mark.parametrize(
    "loop",
    [
        pytest.param(0.012 * (z - 0.9) / (z - 1) / (z - 0.92) / z**30, id="dead time"),
        pytest.param(0.3 * (z - 0.97) / (z - 1) / (z - 1.05) / z, id="unstable"),
        pytest.param(0.01 / (z - 1) * 0.25 / (z**2 - 1.75 * z + 0.98) / z, id="resonant"),
    ],
)
def test_margins_of_one_loop(loop):
    check_against_python_control(margins_of(loop), loop)


def test_an_unstable_loop_has_no_margins():
    found = margins_of(1.2 / (z - 1) / z)
    assert not found.stable and found.disk == 0 and found.commands[0].phase == 0


def test_coupled_loops_are_broken_one_at_a_time_and_their_disk_is_for_both():
    gains = np.array([[0.3, 2.0], [-0.01, 0.2]])
    loop = control.ss(np.eye(2), np.eye(2), gains, 0, True) * control.ss(0 * gains, np.eye(2), np.eye(2), 0, True)
    found = margins_of(loop)
    for k, margins in enumerate(found.commands):
        for factor, stable in (0.99, True), (1.01, False):
            scale = np.where(np.arange(2) == k, factor * margins.gain_up, 1)
            assert (abs(control.feedback(loop, np.diag(scale)).poles()).max() < 1) == stable
    balanced = np.linalg.inv(np.eye(2) + loop(np.exp(1j * FREQUENCIES[::5])).transpose(2, 0, 1)) - np.eye(2) / 2

    def bound(matrix):
        return minimize_scalar(lambda s: np.linalg.norm(matrix * np.exp([[0, s], [-s, 0]]), 2), bounds=(-9, 9)).fun

    assert found.disk == pytest.approx(1 / max(map(bound, balanced[200:])), rel=5e-3)


@pytest.mark.parametrize("delay", [0, 2])
def test_any_program_is_linearised_at_each_operating_point(delay):
    u, x = tt.input("u", 1, low=1, high=3), tt.state("x", 1, initial=4, low=0, high=10)
    step = tt.program([u], {tt.output("y", 1, low=0, high=10): x}, updates={x: 0.8 * x + 0.2 * u**2})
    goals = Goals(PlantModel(replace(step, sample_time=0.1)), delay=delay)
    region = find_region(Dynamics(goals, goals.plant), np.random.default_rng(0))

    measured, wanted = goals.inputs
    integral = tt.state("integral", 1, low=-5, high=5)
    (command,), _ = tt.loop(2, lambda _, last: ([last[0] + 0.05 * (wanted - measured)], []), [integral])
    law = tt.entry(goals.inputs, {goals.command_signal: command}, {integral: integral + 0.02 * (wanted - measured)})
    manual = tt.entry([*goals.inputs, goals.applied], updates={integral: goals.applied})
    indices = region.spread(3)
    loops = open_loops(tt.Program({"step": law, "manual": manual}), region, indices)
    for loop, held in zip(loops, 2 + region.commands[indices, 0], strict=True):
        expected = (0.1 + 0.02 / (z - 1)) * 0.4 * held / (z - 0.8) / z**delay
        assert -loop.response(np.exp([0.01j, 0.3j, 3j])).ravel() == pytest.approx(
            expected(np.exp([0.01j, 0.3j, 3j])), rel=1e-5
        )


def test_the_reason_names_a_fall_back_and_never_a_failed_law_as_the_best():
    pid, linear, failed = Candidate("pid", 1.02), Candidate("linear", 1.0), Candidate("neural", 0.5, "it oscillates")
    laws = [pid, linear, failed]
    assert "fall-back: the neural law" in reason_for(linear, laws, "neural")
    assert "the linear law, and its error is only 2.0% more" in reason_for(pid, laws, "auto")
    assert "the pid law has 2% more" in reason_for(linear, laws, "auto")
