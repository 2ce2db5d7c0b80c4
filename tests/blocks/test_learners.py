import re

import numpy as np
import pytest
from filterpy.kalman import KalmanFilter
from support import STRICT, UBSAN, UNIT, mlp, needs, rms

import trimtab.codegen as tt
from trimtab.blocks import Ekf, Momentum, Window, learner_from, with_learner
from trimtab.codegen import InputError, Status
from trimtab.codegen.kalman import Measurement, fixed, floating
from trimtab.pipeline import compile_model, verify
from trimtab.pipeline.checks.comparison import check_runners
from trimtab.pipeline.checks.test_vectors import first_difference
from trimtab.runtime import cross_compiler, host_compiler
from trimtab.runtime.runners import ReferenceRunner

RANGES = UNIT | {"y": {"low": -2, "high": 2}}
SOFT_FLOAT = re.compile(r"__aeabi_([fd]|u?[il]2[fd])|__\w+[sd]f\d?$|__fix")


def first_plant(x):
    return 0.4 * np.sin(1.5 * x[:, :1] + x[:, 1:2]) + 0.3 * x[:, 2:3] * x[:, 3:]


def second_plant(x):
    return 0.5 * np.tanh(x[:, 3:] - x[:, :1]) - 0.3 * x[:, 1:2] ** 2 + 0.2


def teach(runner, plant, x, rng):
    clean = plant(x)
    return runner.learn(x, clean + rng.normal(0, 0.01, clean.shape))


def error_of(runner, plant, width=4):
    x = np.random.default_rng(99).uniform(-1, 1, (500, width))
    return np.sqrt(np.mean((runner.step(x) - plant(x)) ** 2))


@pytest.fixture(scope="module", params=["cortex-m4f", "cortex-m0plus", "rv32imac"])
def build(request):
    return compile_model(mlp([4, 16, 1], seed=5), ranges=RANGES, target=request.param, learn="ekf")


def test_learns_at_default_settings_and_again_after_a_constant_input_and_a_change(build):
    rng, host = np.random.default_rng(0), build.host()
    teach(host, first_plant, rng.uniform(-1, 1, (3000, 4)), rng)
    assert error_of(host, first_plant) < 0.02
    teach(host, first_plant, np.full((10_000, 4), 0.3), rng)
    teach(host, second_plant, rng.uniform(-1, 1, (3000, 4)), rng)
    assert error_of(host, second_plant) < 0.02


def test_outliers_and_invalid_samples_are_reported_and_do_no_harm(build):
    rng, host = np.random.default_rng(1), build.host()
    teach(host, first_plant, rng.uniform(-1, 1, (1500, 4)), rng)
    before, blob, x = error_of(host, first_plant), host.save(), np.full(4, 0.2)
    for bad in np.nan, np.inf:
        assert host.learn(x, [bad]) == host.learn([bad, 0, 0, 0], [0.0]) == Status.INVALID_INPUT
    assert host.save() == blob
    for outlier in 1.9, -1e30, 1e9:
        assert host.learn(x, [outlier]) & Status.OUTLIER
    assert error_of(host, first_plant) < 1.1 * before


def test_the_c_is_strict_and_has_no_undefined_behaviour_when_driven_to_every_bound(build):
    rng, host = np.random.default_rng(2), build.host(host_compiler().with_flags(*STRICT, *UBSAN))
    assert first_difference(host, build.golden) is None
    x = np.repeat(rng.choice([-1.0, 1.0], (60, 4)), 50, axis=0)
    host.learn(x, np.repeat(rng.choice([-2.0, 2.0], (300, 1)), 10, axis=0))
    assert np.all(np.abs(host.step(x)) <= 2.001)


@pytest.mark.parametrize(("gnu", "level"), [(False, "-O2"), (True, "-Os")])
def test_the_assembly_builds_cleanly_with_clang_and_for_size(build, gnu, level):
    compiler = cross_compiler(build.lowered.target, gnu).with_flags(level, *STRICT)
    assert first_difference(build.emulated(compiler), build.golden) is None


@needs("arm-none-eabi-gcc", "riscv64-unknown-elf-gcc")
def test_no_soft_float_is_linked_into_step_or_learn(build):
    def linked(*functions):
        image = type(build.image).link(build.lowered.target, build.sources, [f"model_{name}" for name in functions])
        return [name for name in image.symbols if SOFT_FLOAT.match(name)]

    assert not linked("init", "step", "learn", "freeze", "reset", "save", "restore", "encode")
    assert SOFT_FLOAT.match("__aeabi_fmul") and SOFT_FLOAT.match("__mulsf3")


@pytest.mark.parametrize(("method", "target"), [("momentum", "cortex-m3"), ("window", "cortex-m4f")])
@pytest.mark.slow
def test_gradient_learners_cut_the_error_untuned_in_physical_units(method, target, tmp_path):
    rng, x = np.random.default_rng(3), tt.input("x", 2, low=[900, -0.01], high=[1100, 0.01])
    hidden = tt.tanh((x - [1000, 0]) / [100, 0.01] @ rng.normal(size=(2, 6)))
    model = tt.program([x], {"y": hidden @ rng.normal(size=(6, 2)) * [500, 0.001] + [2e4, 0]})
    made = compile_model(model, tmp_path, target=target, learn=method)
    host, points = made.host(host_compiler().with_flags(*STRICT, *UBSAN)), rng.uniform(*model.step.box, (3000, 2))
    factory = host.step(points)
    wanted = factory + factory.std(axis=0) * 0.5 * (points[:, :1] - 950) / 100
    host.learn(points, wanted)
    assert np.all(rms(host.step(points) - wanted, axis=0) < 0.2 * rms(factory - wanted, axis=0))
    assert made.report["learning"]["form"].startswith("backpropagation")
    assert verify(tmp_path)["calls"]


@pytest.mark.parametrize("target", ["cortex-m4f", "cortex-m0plus"])
@pytest.mark.slow
def test_a_large_network_gets_the_decoupled_filter_within_its_budget(target):
    def plant(x):
        return np.hstack([first_plant(x), second_plant(x)])

    rng, learner = np.random.default_rng(4), Ekf(ram=13_000)
    made = compile_model(mlp([4, 14, 8, 2], "Relu", gain=2), ranges=RANGES, target=target, learn=learner)
    assert made.report["learning"]["form"].startswith("decoupled")
    assert made.report["learning"]["weights"] == 208
    assert made.report["costs"]["ram"] <= learner.ram
    host = made.host(host_compiler().with_flags(*STRICT, *UBSAN))
    before = error_of(host, plant)
    teach(host, plant, rng.uniform(-1, 1, (3000, 4)), rng)
    assert error_of(host, plant) < before / 6


@pytest.mark.parametrize("method", ["ekf", "window"])
def test_a_model_with_memory_learns_without_advancing_it(method):
    u, last = tt.input("u", 1, low=-1, high=1), tt.state("last", 1, low=-1, high=1)
    y = tt.concatenate([u, last]) @ np.array([[0.5], [0.5]])
    made = compile_model(tt.program([u], {"y": y}, {last: u}), target="rv32imac", learn=method)
    host, inputs, errors = made.host(), np.random.default_rng(5).uniform(-1, 1, 400), []
    for before, now in zip(np.append(0, inputs), inputs, strict=False):
        host.learn([now], [0.9 * now - 0.3 * before])
        errors.append(host.step([now])[0] - (0.9 * now - 0.3 * before))
    assert np.abs(errors[-50:]).max() < 2e-3


def test_only_the_chosen_layers_learn():
    made = compile_model(mlp([4, 16, 1]), ranges=UNIT, target="cortex-m3", learn=Ekf(layers=["fc2"]))
    assert made.report["learning"] == {"form": "full EKF", "arithmetic": "int32", "weights": 17, "layers": ["fc2"]}
    assert check_runners(made, [made.golden])["calls"]


def test_the_linear_case_is_recursive_least_squares_as_filterpy_computes_it():
    rng, x = np.random.default_rng(6), tt.input("x", 3, low=-1, high=1)
    factory, truth = np.array([0.5, -0.25, 0.25, 0.0]), np.array([0.52, -0.21, 0.23, 0.03])
    program = with_learner(tt.program([x], {"y": x @ factory[:3, None]}), Ekf(noise=0.05, drift=0))
    runner, oracle = ReferenceRunner(program), KalmanFilter(4, 1)
    # The output reaches one and there are four weights, so each one's prior deviation is one.
    oracle.x, oracle.R = factory.copy(), 0.05**2
    for row in rng.uniform(-1, 1, (60, 3)):
        target = np.append(row, 1) @ truth + rng.normal(0, 0.02)
        runner.learn(row, [target])
        oracle.update(target, H=np.append(row, 1)[None])
    np.testing.assert_allclose(runner.step(np.eye(3))[:, 0], oracle.x[:3] + oracle.x[3], atol=1e-10)


@pytest.mark.parametrize("short", [False, True])
def test_the_covariance_stays_definite_and_bounded_without_excitation(short):
    settings, rng = Measurement((6,), (0,), drift=0.02**2), np.random.default_rng(7)
    reals, codes = settings.initial_factors().astype(np.float32), settings.initial_factors().astype(np.int64) << 30
    kernels, row, present = fixed.Kernels(fixed.Scaling((10,), (10,), short)), rng.normal(0, 3e3, 6), np.ones(1)
    for _ in range(3000):
        floating.update(settings, reals, row.astype(np.float32), np.zeros(1, np.float32), present)
        kernels.update(settings, codes, (row * 2**10).astype(np.int64), np.zeros(1), present)
    for covariance in floating.covariance(reals, 6), fixed.covariance(codes, 6):
        assert np.linalg.eigvalsh(covariance).min() > 0
        assert 0.3 < covariance.diagonal().max() < 1.01


def test_integer_recursive_least_squares_settles_far_below_the_noise():
    rng, x = np.random.default_rng(9), tt.input("x", 3, low=-1, high=1)
    model, truth = tt.program([x], {"y": x @ np.full((3, 1), 0.3)}), np.array([[0.5], [-0.2], [0.1]])
    host = compile_model(model, target="cortex-m0plus", precision="int32", learn=Ekf(noise=0.01, drift=0)).host()
    teach(host, lambda rows: rows @ truth, rng.uniform(-1, 1, (300_000, 3)), rng)
    assert error_of(host, lambda rows: rows @ truth, 3) < 0.01 / 30


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: learner_from("adam"), "Choose one of ekf, momentum, window"),
        (lambda: learner_from({"method": "window", "drift": 0.1}), "no setting 'drift'"),
        (lambda: Ekf(drift=float("nan")), "drift"),
        (lambda: Momentum(momentum=1), "momentum"),
        (lambda: Window(length=1), "window"),
        (lambda: Window(rate=0), "rate"),
        (lambda: compile_model(mlp([2, 3, 1]), ranges=UNIT, learn=Ekf(noise=[1, 2])), "noise"),
        (lambda: compile_model(mlp([2, 3, 1]), ranges=UNIT, learn=Ekf(ram=50)), "--learn-ram"),
        (lambda: compile_model(mlp([2, 3, 1]), ranges=UNIT, learn=Ekf(layers=["fc9"])), "'fc1', 'fc2'"),
    ],
)
def test_bad_settings_are_refused_with_a_remedy(make, words):
    with pytest.raises(InputError, match=words):
        make()


@pytest.mark.parametrize("target", ["cortex-m4f", "rv32imac"])
def test_a_nearly_saturated_output_is_not_thrown_past_recovery(target):
    rng, x = np.random.default_rng(8), tt.input("x", 4, low=-1, high=1)
    made = compile_model(tt.program([x], {"y": tt.tanh(x @ np.full((4, 1), 0.1) - 3)}), target=target, learn="ekf")
    host, points = made.host(), rng.uniform(-1, 1, (600, 4))
    wanted = np.tanh(points @ np.full((4, 1), -0.1) - 2.6)
    host.learn(points, wanted)
    assert np.abs(host.step(points) - wanted).max() < 1e-3
