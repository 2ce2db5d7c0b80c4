"""The observer, the terminal cost, soft limits, the start and the defaults, each in closed loop."""

from dataclasses import replace
from pathlib import Path

import control
import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.blocks import Mpc, PlantModel, tuned_mpc, with_mpc
from trimtab.pipeline import compile_model
from trimtab.runtime.runners import ReferenceRunner

U = tt.input("u", 1, low=-1, high=1)
TUNED = {"change_penalty": 0.5, "offset_gain": 0.2, "measurement_gain": 0.6}
BOTH_PLANNERS = pytest.mark.parametrize("linear", [True, False], ids=["linear", "gauss-newton"])


def hidden(advance, size, bound=4.0):
    """Only the first state is measured."""
    x = tt.state("x", size, low=-bound, high=bound)
    return tt.program([U], {"y": x[:1]}, {x: advance(x, U, tt)})


def flown(runner, advance, x, wanted, samples, gain=1.0, load=0.0, waiting=()):
    """Rows of the state and the command."""
    waiting, rows = list(waiting), []
    for _ in range(samples):
        waiting.append(runner.step([x[0], wanted]))
        rows.append([*x, *waiting[-1]])
        x = advance(np.array(x), gain * waiting.pop(0) + load, np)
    return np.array(rows)


def tank(x, u, library):
    return x + 0.1 * u


def servo(x, u, library):
    return library.stack([x[0] + 0.1 * x[1], 0.9 * x[1] + 0.2 * u[0]])


def drain(x, u, library):
    return x + 0.2 * (u + 1) - 0.2 * library.tanh(x / 2 + 1) ** 2 - 0.03 * x


def pendulum(x, u, library):
    return library.stack([x[0] + 0.1 * x[1], x[1] + 0.1 * (library.sin(x[0]) + 2 * u[0])])


@BOTH_PLANNERS
def test_with_the_terminal_cost_a_short_horizon_is_the_lqr(linear):
    """Chains of four integrators and of one, whose responses differ by many orders."""
    a, b = np.eye(5) + np.diag([0.5, 0.5, 0.5, 0], 1), np.eye(5)[:, 3:] * [1, 0.01]
    x, u = tt.input("x", 5, low=-1, high=1), tt.input("u", 2, low=-5, high=5)
    weights, efforts = [10, 1, 2, 0.5, 30], [0.3, 0.1]
    mpc = Mpc(feedback={"x": "next"}, track=["x[0]", "x[4]"], weights=weights, horizon=2, moves=2, iterations=200)
    mpc = replace(mpc, change_penalty=0, command_penalty=efforts, linear=linear, linearisations=1 if linear else 12)
    state, target = np.array([0.1, -0.05, 0.02, 0.03, 0.1]), np.array([0.2, 0, 0, 0, 0.15])
    command = ReferenceRunner(with_mpc(tt.program([x, u], {"next": a @ x + b @ u}), mpc)).step([*state, 0.2, 0.15])
    gain = control.dlqr(a, b, np.diag(weights), np.diag(efforts))[0]
    np.testing.assert_allclose(command, gain @ (target - state), atol=1e-4)


@BOTH_PLANNERS
def test_a_load_on_an_integrator_leaves_no_error(linear):
    runner = ReferenceRunner(with_mpc(hidden(tank, 1), Mpc(horizon=4, iterations=5, linear=linear, **TUNED)))
    np.testing.assert_allclose(flown(runner, tank, [0.0], 1.0, 70, load=0.2)[-1], [1.0, -0.2], atol=1e-3)


@BOTH_PLANNERS
def test_a_hidden_state_keeps_to_its_limit_and_returns_from_beyond_it(linear):
    mpc = Mpc(horizon=8, moves=4, linear=linear, limits={"x[1]": (None, 0.8)}, **TUNED)
    runner = ReferenceRunner(with_mpc(hidden(servo, 2), mpc))
    assert flown(runner, servo, [-1.5, 0.0], 1.5, 20)[:, 1].max() == pytest.approx(0.8, abs=0.025)  # of a possible 1.8
    runner.reset()
    assert flown(runner, servo, [-3.0, 2.0], 3.0, 28)[-1, 1] == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("level", [-0.6, 1.5])
def test_it_starts_from_the_command_that_holds_the_first_measurement(level):
    runner = ReferenceRunner(with_mpc(hidden(drain, 1), Mpc(horizon=4, delay=1, **TUNED)))
    holding = np.tanh(level / 2 + 1) ** 2 + 0.15 * level - 1
    np.testing.assert_allclose([runner.step([level, level]) for _ in range(3)], holding, atol=0.01)


@BOTH_PLANNERS
def test_it_takes_over_from_manual_under_a_load_with_no_bump(linear):
    runner = ReferenceRunner(with_mpc(hidden(servo, 2), Mpc(horizon=4, delay=1, manual=True, linear=linear, **TUNED)))
    for _ in range(3):
        runner.call("manual", [1.0, -2.0, 0.4])
    np.testing.assert_allclose([runner.step([1.0, 1.0]) for _ in range(3)], 0.4, atol=1e-6)


@pytest.mark.slow
def test_the_defaults_settle_with_more_gain_and_delay():
    model = hidden(servo, 2)
    mpc = tuned_mpc(model, Mpc(delay=1))
    assert tuned_mpc(model, mpc) == mpc
    runner = ReferenceRunner(with_mpc(model, replace(mpc, iterations=4)))
    rows = flown(runner, servo, [0.0, 0.0], 0.3, 120, gain=1.5, load=0.1, waiting=np.zeros((2, 1)))
    np.testing.assert_allclose(rows[-20:, 0], 0.3, atol=0.005)


@pytest.mark.slow
@BOTH_PLANNERS
def test_integers_hold_an_unstable_plant_over_a_long_horizon(linear):
    mpc = Mpc(horizon=33, moves=3, rate=0.5, iterations=10, linear=linear, **TUNED)
    build = compile_model(with_mpc(hidden(pendulum, 2, 1.5), mpc), target="generic", precision="int32", horizon=5)
    rows = flown(build.host(), pendulum, [0.0, 0.0], 0.4, 300, gain=1.2, load=0.05)
    np.testing.assert_allclose(rows[-50:, 0], 0.4, atol=1e-3)


@pytest.mark.slow
def test_a_stored_fit_is_controlled_with_no_settings():
    plant = PlantModel(Path(__file__).parents[1] / "stored" / "fitted1.onnx")
    runner = compile_model(with_mpc(plant, Mpc(outputs_first=True)), target="generic", horizon=10).host()
    (x, holding, _, y), logged = plant.trim(), plant.commands.trained
    np.testing.assert_allclose(runner.step([*y, *y]), holding, atol=0.01 * logged.radius.max())
    wanted = y + 0.3 * plant.outputs.trained.radius
    for _ in range(300):
        command = runner.step([*y, *wanted])
        assert np.all(np.abs(command - logged.middle) <= 1.00001 * logged.radius)
        x, y = plant.advance(x, command + 0.1 * logged.radius)
    np.testing.assert_allclose(y, wanted, atol=1e-3 * plant.outputs.trained.radius.max())
