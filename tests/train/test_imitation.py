"""Networks in place of an MPC's solver, flown as C on plants that are simulated here."""

from dataclasses import replace

import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.blocks import Mpc, PlantModel, with_mpc
from trimtab.codegen import CheckError, InputError, Status
from trimtab.pipeline import compile_model
from trimtab.runtime.runners import ReferenceRunner
from trimtab.train import imitate_mpc
from trimtab.train.design.imitation.network import Network, Rows

A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
STATE, FORCE = tt.input("x", 2, low=-2, high=2, labels=["position", "speed"]), tt.input("force", 1, low=-1, high=1)
SERVO = PlantModel(tt.program([STATE, FORCE], {"next": A @ STATE + B @ FORCE}), feedback={"x": "next"})
SERVO_MPC = Mpc(
    track="position",
    limits={"speed": (-1, 1)},
    horizon=10,
    moves=10,
    checks=10,
    weights=[10, 0.1],
    change_penalty=0,
    command_penalty=0.1,
    offset_gain=0,
)
STEPS = {"set_points": {"position": (-1.5, 1.5)}, "hold": 50, "episodes": 100}


def servo_flight(controller):
    x, rows = np.zeros(2), []
    for goal in np.repeat([1.5, -1.4, 0.2], 60):
        x = A @ x + B @ controller.step([*x, goal])
        rows.append([x[0] - goal, x[1]])
    return np.array(rows)


@pytest.fixture(scope="module")
def servo():
    return imitate_mpc(SERVO, SERVO_MPC, tolerance=0.02, **STEPS)


def test_the_c_keeps_a_limit_on_a_state_as_the_mpc_does(servo):
    build = compile_model(servo.program, precision="int16", tolerance="1%")
    ours, theirs = map(servo_flight, (build.host(), ReferenceRunner(with_mpc(SERVO, SERVO_MPC))))
    assert 0.98 < np.abs(ours[:, 1]).max() < 1.02
    assert np.sum(ours[:, 0] ** 2) < 1.02 * np.sum(theirs[:, 0] ** 2)
    assert abs(ours[-1, 0]) < 2e-3
    assert 0 < servo.units <= 4
    assert servo.check(build).cost <= 0.02
    assert build.host().call("step", [0, 0, 1.6]).status == Status.SATURATED  # no episode went there


def test_a_build_of_another_law_fails_the_check(servo):
    position, speed, goal = x = tt.input("x", 3, low=-2, high=2)
    other = tt.program([x], {"command": tt.clip(6 * (goal - position) - 4 * speed, -1, 1)})
    with pytest.raises(CheckError, match="the C does not fly as the network does"):
        servo.check(compile_model(other))


def test_a_network_that_fails_in_closed_loop_is_refused():
    with pytest.raises(CheckError, match=r"no network of up to 0 units .* passes a limit by \d\d"):
        imitate_mpc(SERVO, SERVO_MPC, max_units=0, **STEPS)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"preview": True}, {}, "no plan, which `preview` needs"),
        ({}, {"set_points": {"speed": (0, 1)}}, "speed"),
        ({}, {"set_points": {"position": (1, 3)}}, "within -2 to 2"),
        ({}, {"tolerance": 0}, "`tolerance`"),
        ({}, {"hold": 0.5}, "`hold` is 0.5"),
    ],
)
def test_bad_settings_are_named(changes, options, message):
    with pytest.raises(InputError, match=message):
        imitate_mpc(SERVO, replace(SERVO_MPC, **changes), **options)


@pytest.mark.parametrize("vanishing", [0, 2])
def test_the_jacobian_is_that_of_finite_differences(vanishing):
    draw = np.random.default_rng(0).normal
    shapes = (2, 5), 4, (4, 4), (3, 5), (2, 3), (2, vanishing)
    network, rows = Network(*(draw(size=shape) for shape in shapes)), Rows(-1, 1, draw(size=(20, 4)))
    nudged = [network.with_weights(network.weights + 1e-7 * unit) for unit in np.eye(len(network.weights))]
    slopes = np.stack([(each.unlimited(rows) - network.unlimited(rows)) / 1e-7 for each in nudged], axis=-1)
    np.testing.assert_allclose(network.jacobian(rows.features), slopes, atol=1e-5)


@pytest.mark.slow
def test_on_a_curved_plant_it_keeps_its_rate_and_takes_up_a_load():
    level, pump = tt.input("level", low=0.1, high=4), tt.input("pump", low=0, high=1)
    tank = tt.program([level, pump], {"next": level + 0.2 * pump - 0.08 * tt.sqrt(level)})
    mpc = Mpc(command="pump", feedback={"level": "next"}, horizon=12, moves=2, change_penalty=2, rate=0.1, delay=1)
    imitation = imitate_mpc(tank, mpc, set_points={"level": (0.5, 3.5)}, episodes=64)
    controller, height, flows = compile_model(imitation.program, horizon=20).host(), 1.0, [0.4]
    for _ in range(250):
        flows += [*controller.step([height, 2.5])]
        height += 0.17 * flows[-2] - 0.08 * np.sqrt(height) - 0.01  # a weaker pump, and a leak
    assert abs(height - 2.5) < 2e-3
    assert np.abs(np.diff(flows[1:])).max() < 0.1001
