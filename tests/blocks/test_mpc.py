from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, minimize

import trimtab.codegen as tt
from trimtab.blocks import Ekf, GrayBox, Mpc, linear_model, with_learner, with_mpc
from trimtab.pipeline import compile_model
from trimtab.runtime.runners import ReferenceRunner

A = np.array([[0.9, 0.1], [-0.05, 0.8]])
B = np.array([[0.3, 0.1, 0.05], [0.02, 0.1, 0.25]])
X = tt.input("x", 2, low=-20, high=20)
U = tt.input("u", 3, low=[0, 0, -1], high=[2, 1, 3])
LINEAR = tt.program([X, U], {"next": A @ X + B @ U})
MPC = Mpc(command="u", feedback={"x": "next"}, horizon=8, weights=1, change_penalty=[0.2, 0.1, 0.3], diagnostics=True)


def least_cost_plan(advance, x, wanted, mpc, low, high):
    """The documented problem, written out again for SLSQP."""
    last = np.broadcast_to(mpc.initial, len(low))

    def cost(flat):
        knots, now, before, total = flat.reshape(mpc.moves, -1), x, last, 0.0
        for _ in range(mpc.delay):
            now = advance(now, last)
        for k in range(mpc.horizon):
            u = np.array([np.interp(k, mpc.knots, column) for column in knots.T])
            now = advance(now, u)
            total += np.sum(mpc.weights * (now - wanted[k]) ** 2) + np.sum(mpc.change_penalty * (u - before) ** 2)
            total, before = total + mpc.uneven_penalty * np.sum((u - u.mean()) ** 2), u
        return total

    room = np.outer(np.append(1, np.diff(mpc.knots)), np.broadcast_to(mpc.rate or 100, len(low))).ravel()
    changes = np.kron(np.diff(np.eye(mpc.moves), axis=0, prepend=0), np.eye(len(low)))
    start = np.tile(last, mpc.moves)
    rates = LinearConstraint(changes, changes @ start - room, changes @ start + room)
    bounds = np.tile([low, high], mpc.moves).T
    best = minimize(cost, start, method="SLSQP", bounds=bounds, constraints=rates, tol=1e-10)
    assert best.success
    return best.x, cost


@pytest.mark.parametrize(
    "changes",
    [
        {"moves": 1},
        {"moves": 1, "rate": 0.3, "uneven_penalty": 0.5},
        {"moves": 3, "uneven_penalty": 0.2, "delay": 2, "weights": [1, 4]},
        {"moves": 3, "rate": [0.2, 0.1, 0.4], "delay": 1},
        {"moves": 8, "rate": 0.25},
    ],
)
def test_a_linear_plan_is_scipys(changes):
    mpc = replace(MPC, initial=0.5, preview=True, terminal=False, **changes)
    x, wanted = np.array([1.0, -2.0]), np.linspace([2, 0], [6, 0.5], mpc.horizon)
    best, cost = least_cost_plan(lambda x, u: A @ x + B @ u, x, wanted, mpc, *U.node.data.range)
    quick, converged = (
        ReferenceRunner(with_mpc(LINEAR, replace(mpc, iterations=count))).step([*x, *wanted.ravel()])[3:][: best.size]
        for count in (mpc.iterations, 600)
    )
    np.testing.assert_allclose(converged, best, atol=2e-4)
    assert 1 - 1e-9 <= cost(quick) / cost(best) < 1.02


def swing(x, torque, load, library):
    return library.stack([x[0] + 0.2 * x[1], x[1] + 0.2 * (library.tanh(torque[0]) - load * library.sin(x[0]))])


def test_a_nonlinear_plan_is_scipys_with_a_held_input_and_a_loop_in_the_model():
    torque, load = tt.input("u", 1, low=-2, high=2), tt.input("load", low=0, high=1)
    (later,), _ = tt.loop(2, lambda _, x: ([swing(x[0], torque, load, tt)], []), [X])
    mpc = replace(MPC, moves=4, change_penalty=0.5, weights=[1, 0], rate=0.6, initial=0, linearisations=25)
    mpc = replace(mpc, terminal=False)
    x, wanted = np.array([0.3, 0.0]), np.tile([1.5, 0], (mpc.horizon, 1))
    best, _ = least_cost_plan(lambda x, u: swing(swing(x, u, 0.7, np), u, 0.7, np), x, wanted, mpc, [-2], [2])
    outputs = ReferenceRunner(with_mpc(tt.program([X, torque, load], {"next": later}), mpc)).step([*x, 0.7, 1.5])
    np.testing.assert_allclose(outputs[1:5], best, atol=1e-3)


def with_its_own_state():
    """As ONNX would hold it: the state has no range, and the output is of the present sample."""
    x = tt.state("hidden", 2)
    return tt.read_onnx(tt.to_onnx(tt.program([U], {"y": 2 * tt.tanh(x / 4) + x / 2}, {x: A @ x + B @ U})))


@pytest.mark.parametrize(("model", "feedback"), [(lambda: LINEAR, {"x": "next"}), (with_its_own_state, {})])
def test_the_c_leaves_no_offset_on_a_wrong_model_and_keeps_to_the_limits(model, feedback):
    mpc = replace(MPC, feedback=feedback, horizon=6, moves=2, rate=0.05, high=[1.5, 1, 3], delay=1, diagnostics=False)
    build = compile_model(with_mpc(model(), replace(mpc, initial=0)), target="generic", horizon=20)
    assert build.report["precision"] == "int32"
    runner, x, commands = build.host(), np.zeros(2), [np.zeros(3)]
    for _ in range(500):
        commands.append(runner.step([*x, 4.0, 1.0]))
        x = A @ x + 0.7 * B @ commands[-2] + [-0.1, 0.05]
    np.testing.assert_allclose(x, [4, 1], atol=2e-3)
    assert np.abs(np.diff(commands, axis=0)).max() == pytest.approx(0.05, abs=1e-6)
    assert np.max(commands, axis=0)[0] == pytest.approx(1.5, abs=1e-6)
    assert np.all(np.array(commands) >= U.node.data.range.low - 1e-6)


def test_a_command_that_was_overridden_winds_nothing_up():
    runner = ReferenceRunner(with_mpc(LINEAR, replace(MPC, rate=0.1, applied=True)))
    for _ in range(30):
        outputs = runner.step([0, 0, 10, 10, 0, 0, 0])
    np.testing.assert_allclose(outputs[:3], 0.1)
    np.testing.assert_allclose(outputs[-2:], 0, atol=1e-12)


@pytest.mark.parametrize("target", ["cortex-m0plus", "generic"])  # whose learners use integers, and floats
def test_it_plans_on_what_is_learned_in_the_same_c(target):
    u, gains = tt.input("u", 2, low=-1, high=1), np.array([[1.0, -0.3], [-0.2, 0.9]])
    model = linear_model(X, u, GrayBox(gain=0.4, decay=0.1, noise=0.02, doubt=0.6))  # a guess with no inverse
    mpc = Mpc(command="u", feedback={"x": "next x"}, horizon=5, change_penalty=1, offset_gain=0, applied=True)
    build = compile_model(with_mpc(model, mpc), target=target, horizon=10)
    host, reference, rng, x = build.host(), build.reference(), np.random.default_rng(0), np.zeros(2)
    factory = host.save()
    for push in rng.uniform(-1, 1, (80, 2)):
        before, x = x, 0.9 * x + gains @ push
        for runner in host, reference:
            runner.call("learn", [*before, *push, *x])

    def settled(check):
        x, command = np.zeros(2), np.zeros(2)
        for _ in range(40):
            given = [*x, 3, -3, *command]
            command, status = host.call("step", given)
            assert not check or (status == 0 and np.abs(command - reference.step(given)).max() < 2e-3)
            x = 0.9 * x + gains @ command
        return np.abs(x - [3, -3]).max()

    assert settled(check=True) < 0.05
    host.restore(factory)
    assert settled(check=False) > 2


def test_a_model_with_memory_learns_from_the_controllers_estimate_of_it():
    u, lag = tt.input("u", 1, low=-1, high=1), tt.state("lag", 1, low=-1, high=1)
    model = with_learner(tt.program([u], {"y": lag @ [[1.0]]}, {lag: 0.8 * lag + 0.2 * u}), Ekf(noise=0.01))
    runner = ReferenceRunner(with_mpc(model, Mpc(command="u", horizon=8, change_penalty=0.5, offset_gain=0)))
    state, errors = 0.0, []
    for wanted in np.repeat([0.5, -0.5, 1.0], 40):
        (command,) = runner.step([2 * state, wanted])
        runner.call("learn", [command, 2 * state])
        state = 0.8 * state + 0.2 * command
        errors.append(2 * state - wanted)
    assert abs(errors[-1]) < 0.01


def test_switching_keeps_each_mean_within_a_sample_of_its_duty():
    runner = ReferenceRunner(with_mpc(LINEAR, replace(MPC, on_off=True)))
    low, high = U.node.data.range
    duties = np.random.default_rng(0).uniform(low, high, (200, 3))
    switched = runner.call("switch", duties).outputs
    assert np.all((switched == low) | (switched == high))
    assert np.all(np.abs(np.cumsum(switched - duties, axis=0)) <= high - low)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"command": "v"}, "no input 'v'"),
        ({"feedback": {"u": "next"}}, "no other input 'u'"),
        ({"feedback": {"x": "later"}}, "no output 'later'"),
        ({"feedback": {}}, "nothing to predict"),
        ({"moves": 9}, "`moves` is 9"),
        ({"horizon": 2.5}, "`horizon` is 2.5"),
        ({"horizon": 30, "moves": 30, "linear": False}, "past the limit"),
        ({"change_penalty": 0}, "`change_penalty` must be positive"),
        ({"weights": 0}, "no output has a weight"),
        ({"weights": [1, 1, 1]}, "one for each of 2"),
        ({"high": 9}, "within the range"),
        ({"initial": 5}, "outside its range"),
        ({"rate": 1, "on_off": True}, "cannot keep to a rate"),
        ({"offset_gain": np.nan}, "`offset_gain`"),
        ({"track": "z"}, "no output 'z'"),
        ({"limits": {"z": (0, 1)}}, "no output or state 'z'"),
        ({"limits": {"x[0]": (2, 1)}}, "leave it no room"),
        ({"limits": {"x[0]": 2}}, "with None for no limit"),
        ({"aggressiveness": 0}, "`aggressiveness` must be positive"),
        ({"horizon": None, "preview": True}, "Give the `horizon`"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(tt.InputError, match=message):
        with_mpc(LINEAR, replace(MPC, **changes))


@pytest.mark.parametrize(
    ("following", "message"), [(A @ X, "no effect"), (X + tt.sqrt(U[:2]), "Jacobian may be infinite")]
)
def test_bad_models_are_named(following, message):
    with pytest.raises(tt.InputError, match=message):
        with_mpc(tt.program([X, U], {"next": following}), MPC)
