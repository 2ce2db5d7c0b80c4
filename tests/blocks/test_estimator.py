import numpy as np
import pytest
from filterpy.kalman import ExtendedKalmanFilter
from scipy.stats import chi2
from support import STRICT, UBSAN

import trimtab.codegen as tt
from trimtab.blocks import Unknown, estimate_covariance, with_estimator
from trimtab.codegen import InputError, Status
from trimtab.codegen.kalman import KALMAN
from trimtab.pipeline import compile_model, verify
from trimtab.pipeline.checks.test_vectors import first_difference
from trimtab.runtime import host_compiler
from trimtab.runtime.runners import ReferenceRunner

DT, DRIFT, NOISE = 0.05, np.array([1e-3, 1e-2, 1e-4]), np.array([0.02, 0.05])
BUILDS = [("cortex-m4f", "float32"), ("cortex-m7", "auto"), ("cortex-m0plus", "auto")]


def swing(x, damping, torque, sin=np.sin):
    return [x[0] + DT * x[1], x[1] + DT * (torque - 4 * sin(x[0]) - damping * x[1])]


def pendulum(**options):
    """Its bob's position and its rate are measured, and its damping is unknown."""
    x, torque = tt.input("x", 2, low=[-3, -8], high=[3, 8]), tt.input("torque", low=-3, high=3)
    damping = tt.input("damping", low=0, high=2)
    outputs = {"next": tt.stack(swing(x, damping, torque, tt.sin)), "seen": tt.stack([tt.sin(x[0]), x[1]])}
    unknowns = {
        "x": Unknown(next="next", drift=DRIFT[:2], deviation=0.2),
        "damping": Unknown(drift=DRIFT[2], initial=1.0, deviation=0.4),
    }
    return with_estimator(tt.program([x, damping, torque], outputs), unknowns, {"seen": NOISE}, **options)


def swings(steps, seed):
    """Each step's torque, true unknowns and measurements."""
    rng, truth = np.random.default_rng(seed), np.array([0.1, -0.1, 0.7])
    for torque in np.repeat(rng.uniform(-1, 1, steps // 20), 20):
        truth = np.append(swing(truth, truth[2], torque), truth[2]) + rng.normal(0, DRIFT)
        yield torque, truth, np.array([np.sin(truth[0]), truth[1]]) + rng.normal(0, NOISE)


def advance(runner, torque, measured):
    runner.call("predict", [torque])
    return runner.call("update", measured)


@pytest.fixture(scope="module", params=BUILDS, ids="-".join)
def build(request, tmp_path_factory):
    folder, (target, precision) = tmp_path_factory.mktemp("filter"), request.param
    made = compile_model(pendulum(), folder, target=target, precision=precision)
    assert verify(folder)["calls"]
    return made


def test_the_float64_filter_matches_filterpy_with_measurements_at_different_rates():
    runner, oracle = ReferenceRunner(pendulum(gate=0)), ExtendedKalmanFilter(3, 1)
    oracle.x, oracle.P, oracle.Q = np.array([0, 0, 1.0]), np.diag([0.2, 0.2, 0.4]) ** 2, np.diag(DRIFT**2)
    for step, (torque, _, measured) in enumerate(swings(200, 0)):
        angle, rate, damping = oracle.x
        oracle.F = np.array([[1, DT, 0], [-4 * DT * np.cos(angle), 1 - DT * damping, -DT * rate], [0, 0, 1]])
        following = np.append(swing(oracle.x, damping, torque), damping)
        oracle.predict()
        oracle.x, present = following, np.array([True, step % 3 == 0])
        slopes, expected = np.array([[np.cos(following[0]), 0, 0], [0, 1, 0]]), [np.sin(following[0]), following[1]]
        given = {"args": slopes[present], "hx_args": np.array(expected)[present]}
        oracle.update(measured[present], lambda _, h: h, lambda _, y: y, np.diag(NOISE[present] ** 2), **given)
        estimate = advance(runner, torque, np.where(present, measured, np.nan)).outputs
        np.testing.assert_allclose(estimate, oracle.x, atol=1e-9)


def test_the_zeros_of_the_jacobians_are_found():
    entries = pendulum().entries
    predict, update = (next(n for n in entries[name].nodes if n.operation is KALMAN) for name in ("predict", "update"))
    assert predict.data.pattern == (1, 1, 0, 1, 1, 1, 0, 0, 1)
    assert update.data.leading_zeros == (0, 1)


def test_the_c_follows_float64_finds_the_parameter_and_is_consistent(build):
    host, reference, nees = build.host(host_compiler().with_flags(*STRICT, *UBSAN)), build.reference(), []
    assert first_difference(host, build.golden) is None
    host.reset()
    for step, (torque, truth, measured) in enumerate(swings(2000, 1)):
        estimate = advance(host, torque, measured).outputs
        if step < 200:
            np.testing.assert_allclose(estimate, advance(reference, torque, measured).outputs, atol=3e-4)
        if step % 40 == 39:
            error = (estimate - truth)[:2]
            nees.append(error @ np.linalg.solve(estimate_covariance(build.program, host.state())[:2, :2], error))
    assert estimate[2] == pytest.approx(truth[2], abs=0.08)
    assert 0.001 < chi2.cdf(sum(nees), 2 * len(nees)) < 0.999


def test_missing_measurements_and_outliers_are_skipped_and_reported(build):
    host = build.host()
    for torque, _, measured in swings(100, 2):
        estimate = advance(host, torque, measured).outputs
    for sample, status in ([np.nan, np.inf], Status.MISSING), ([np.nan, 7.0], Status.MISSING | Status.OUTLIER):
        result = host.call("update", sample)
        assert result.status == status
        np.testing.assert_array_equal(result.outputs, estimate)
    before = host.state()
    assert host.call("predict", [np.nan]).status == Status.INVALID_INPUT
    np.testing.assert_equal(host.state(), before)


def test_the_gate_reopens_after_a_real_jump_as_the_exact_reference_does(build):
    host, exact = build.host(), build.exact()
    for measured in np.repeat([[0.0, 0.0], [0.6, 0.0]], 25, axis=0):
        torque = 4 * measured[0]
        result = advance(host, torque, measured)
        np.testing.assert_equal(tuple(advance(exact, torque, measured)), tuple(result))
    assert result.status == Status.OK
    assert np.sin(result.outputs[0]) == pytest.approx(0.6, abs=0.03)


def test_the_covariance_is_bounded_when_nothing_is_measured(build):
    host = build.host()
    host.call("predict", np.full((50_000, 1), 3.0))
    covariance = estimate_covariance(build.program, host.state())
    assert np.linalg.eigvalsh(covariance).min() > 0
    assert np.all(covariance.diagonal() <= np.array([3, 8, 1]) ** 2 * 1.0001)


@pytest.mark.parametrize(("target", "size"), [("cortex-m4f", 14), ("cortex-m3", 5), ("generic", 1)])
def test_an_unstable_network_with_state_of_its_own(target, size):
    rng, u = np.random.default_rng(3), tt.input("u", 1, low=-1, high=1)
    h = tt.state("h", size, low=-1, high=1)
    model = tt.program([u], {"y": h[-1:] + 0.1 * u}, {h: tt.tanh(h @ (2 * np.roll(np.eye(size), 1, 0)) + u)})
    program = with_estimator(model, {"h": Unknown(drift=0.01)}, {"y": 0.01})
    made = compile_model(program, target=target, precision="int32" if target == "cortex-m3" else "float32", horizon=2)
    host, exact = made.host(host_compiler().with_flags(*STRICT, *UBSAN)), made.exact()
    for runner in host, exact:
        runner.call("predict", np.zeros((6, 1)))
    np.testing.assert_equal(host.state(), exact.state())
    assert 0.9 < estimate_covariance(made.program, host.state()).diagonal().max() <= 1.0001
    control, truth = rng.uniform(-1, 1), 0.4
    assert host.call("update", [control, truth + 0.1 * control]).outputs[-1] == pytest.approx(truth, abs=1e-3)


@pytest.mark.parametrize(
    ("unknowns", "sensors", "words"),
    [
        ({"z": Unknown(drift=1)}, {"x": 1}, "no input or state 'z'"),
        ({"x": Unknown(drift=1, next="z")}, {"x": 1}, "no output 'z'"),
        ({"x": Unknown(drift=1, next="y")}, {"x": 1}, "has 2 elements"),
        ({"x": Unknown(drift=-1)}, {"x": 1}, "drift of 'x'"),
        ({"x": Unknown(drift=1, initial=5)}, {"x": 1}, "outside its range"),
        ({"x": Unknown(drift=1)}, {"y": 0}, "noise of 'y'"),
        ({"x": Unknown(drift=1)}, {}, "one sensor"),
    ],
)
def test_bad_settings_are_refused_with_a_remedy(unknowns, sensors, words):
    x = tt.input("x", 2, low=-1, high=1)
    with pytest.raises(InputError, match=words):
        with_estimator(tt.program([x], {"y": x[0] * x[1]}), unknowns, sensors)


def loaded_tank(substeps=0, **options):
    level, load, pump = (tt.input(name, low=-10, high=10) for name in ("level", "load", "pump"))

    def advanced(x, duration):
        return x + duration * (pump + load - 0.5 * x - 0.2 * tt.sin(x))

    following = advanced(level, 0.1)
    if substeps:
        (following,), _ = tt.loop(substeps, lambda _, x: ([advanced(x[0], 0.1 / substeps)], []), [level])
    unknowns = {"level": Unknown(next="next", drift=1e-3), "load": Unknown(drift=0.01)}
    return with_estimator(tt.program([level, load, pump], {"next": following}), unknowns, {"level": 0.02}, **options)


def tank_run(runner, loads, spikes=()):
    """The estimates of the load, and the samples that were refused."""
    rng, level, results = np.random.default_rng(0), 0.0, []
    for step, load in enumerate(loads):
        level += 0.1 * (load - 0.5 * level - 0.2 * np.sin(level))
        results.append(advance(runner, 0.0, [rng.normal(level, 0.02) + 5 * (step in spikes)]))
    refused = [step for step, result in enumerate(results) if result.status & Status.OUTLIER]
    return np.array([result.outputs[1] for result in results]), refused


@pytest.mark.parametrize(("target", "substeps"), [("cortex-m4f", 0), ("cortex-m0plus", 0), ("cortex-m0plus", 4)])
def test_a_step_of_a_disturbance_is_followed_and_spikes_are_not(target, substeps):
    made = compile_model(loaded_tank(substeps), target=target)
    for size in 0.5, 1, 3:
        loads = np.repeat([0, size], 100)
        estimates, refused = tank_run(made.host(), loads, spikes=(50, 70, 71))
        assert refused[:3] == [50, 70, 71] and np.abs(estimates[40:100]).max() < 0.06
        assert len(refused[3:]) <= 3
        ungated, _ = tank_run(ReferenceRunner(loaded_tank(gate=0)), loads)
        assert np.abs(estimates - loads)[100:].sum() < 1.25 * np.abs(ungated - loads)[100:].sum()
    np.testing.assert_equal(tank_run(made.exact(), loads[90:120]), tank_run(made.host(), loads[90:120]))


def test_patience_rides_out_a_long_glitch():
    estimates, refused = tank_run(compile_model(loaded_tank(patience=20)).host(), np.zeros(100), range(50, 65))
    assert refused == list(range(50, 65)) and np.abs(estimates[40:]).max() < 0.06
