"""State over millions of steps: no dead band, an exact zero, and ranges that suit the slowest pole."""

import numpy as np
import pytest
from onnx.helper import make_node
from scipy import signal
from support import UNIT, model_of

import trimtab.codegen as tt
from trimtab import blocks
from trimtab.pipeline import compile_model
from trimtab.pipeline.checks.test_vectors import differing

PRECISIONS = ["auto", "float32"]


def held(build, inputs, steps):
    """The last outputs, after one input all along."""
    outputs, status = build.host().call("step", np.tile(np.float32(inputs), (steps, 1)))
    assert not status.any()
    return outputs[-1]


def integrator(update, low, high, limit=1.0, initial=0.0, **options):
    x, total = tt.input("x", low=low, high=high), tt.state("total", low=-limit, high=limit, initial=initial)
    return compile_model(tt.program([x], {"y": total}, {total: update(total, x)}), **options)


@pytest.mark.parametrize("precision", [*PRECISIONS, "int16"])
def test_a_slow_integral_term_removes_the_error(precision):
    """The plant has a gain of one, and is part of the program so that the loop runs in C."""
    goal, integral = tt.input("goal", low=-5, high=5), tt.state("integral", low=-5, high=5)
    error = tt.input("error", low=-10, high=10)
    law = tt.program([error], {"u": 2 * error + integral}, {integral: integral + 0.02 * 0.001 * error})
    assert held(compile_model(law, precision=precision), [0.01], 1_000_000)[0] == pytest.approx(0.22, rel=0.01)
    level = tt.state("level", low=-10, high=10)
    command = 2 * (goal - level) + integral
    updates = {integral: integral + 0.02 * 0.001 * (goal - level), level: level + 0.1 * (command - level)}
    loop = compile_model(tt.program([goal], {"level": level}, updates), precision=precision)
    assert held(loop, [3], 2_000_000)[0] == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_pid_with_a_long_integral_time_moves_at_the_right_rate(precision):
    pid = blocks.Pid(sample_time=0.1, gain=0.02, integral_time=200)
    signals = tt.input("temperature", 1, low=0, high=300), tt.input("power", 1, low=0, high=1)
    build = compile_model(blocks.pid_controller(*signals, pid), precision=precision)
    for error in 1 / 64, 0:
        expected = 0.02 * error * (1 + 2_000_000 * 0.1 / 200)
        assert held(build, [180 - error, 180], 2_000_000)[0] == pytest.approx(expected, rel=2e-3, abs=1e-9)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("amps", [0.05, -0.002])
def test_a_charge_counter_counts_a_small_current(precision, amps):
    build = integrator(lambda soc, x: soc - x * 0.01 / 3600 / 50, -20, 100, initial=0.8, precision=precision)
    assert 0.8 - held(build, [amps], 3_600_000)[0] == pytest.approx(amps * 10 / 50, rel=5e-3)


@pytest.mark.parametrize("precision", [*PRECISIONS, "int16"])
def test_an_input_of_zero_integrates_to_zero(precision):
    build = integrator(lambda angle, x: angle + 0.001 * x, -250, 300, 180, precision=precision, tolerance="5%")
    assert held(build, [0], 600_000)[0] == 0


FORMS = {
    "clipped": lambda s, step: tt.clip(s + step, -0.9, 0.9),
    "clipped first": lambda s, step: tt.clip(s, -0.9, 0.9) + step,
    "held at a limit": lambda s, step: tt.where(s > 0.9, s, s + step),
    "wrapped": lambda s, step: tt.where(s + step > 0.9, s + step - 1.8, s + step),
    "reset by a flag": lambda s, step: (s + step) * (s < 0.9),
    "trapezoid": lambda s, step: (s + step / 2) + step / 2,
    "in one case of a switch": lambda s, step: tt.switch(s > 0.9, [lambda: [s + step], lambda: [0.5 * s]])[0],
    "with back-calculation": lambda s, step: s + step + 0.1 * (tt.clip(s + 3e6 * step, -0.9, 0.9) - (s + 3e6 * step)),
    "through a layer": lambda s, step: tt.stack([s, step]) @ np.ones(2),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_integrator_adds_what_is_far_below_a_step_of_its_state(form):
    precision = PRECISIONS[list(FORMS).index(form) % 2]
    build = integrator(lambda s, x: FORMS[form](s, 1e-7 * x), -1, 2, initial=0.5, precision=precision)
    assert held(build, [1e-3], 2_000_000)[0] - 0.5 == pytest.approx(2e-4, rel=2e-3)


def test_a_network_that_feeds_an_integrator_is_not_left_at_16_bits():
    first, second = np.random.default_rng(0).normal(size=(2, 8))
    build = integrator(lambda s, x: s + 1e-4 * (tt.tanh(x * first) @ second), -1, 1, initial=0.5)
    assert held(build, [1e-4], 1_000_000)[0] - 0.5 == pytest.approx(100 * np.tanh(1e-4 * first) @ second, rel=0.01)


def test_what_follows_an_integrator_is_held_to_the_tolerance_across_its_range():
    rng = np.random.default_rng(0)
    x, total = tt.input("x", low=-1, high=1), tt.state("total", low=-50, high=50)
    wave = tt.tanh(40 * (total - 30) + x * rng.normal(size=4)) @ rng.normal(size=4)
    build = compile_model(tt.program([x], {"y": x + wave}, {total: total + 1e-3 * x}))
    inputs = np.ones((31_000, 1))
    outputs, expected = build.host().step(inputs)[29_000:], build.reference().step(inputs)[29_000:]
    assert np.abs(outputs - expected).max() < 1e-3 * build.report["outputs"][0]["span"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("pole", [0.999, 0.999999])
def test_a_slow_lag_with_no_range_reaches_its_input(pole, precision):
    x, s = tt.input("x", low=-1, high=1), tt.state("s")
    build = compile_model(tt.program([x], {"y": s}, {s: pole * s + (1 - pole) * x}), precision=precision)
    assert build.report["measured"]["horizon"] >= 5000
    assert held(build, [0.9], round(8 / (1 - pole)))[0] == pytest.approx(0.9 * (1 - np.exp(-8)), abs=1e-3)


def test_a_slow_lag_of_a_nonlinear_value_with_no_range_reaches_it():
    x, mean, variance = tt.input("x", low=0, high=4), tt.state("mean"), tt.state("variance")
    updates = {mean: mean + 1e-5 * (x - mean), variance: variance + 1e-5 * ((x - mean) ** 2 - variance)}
    build = compile_model(tt.program([x], {"mean": mean, "variance": variance}, updates))
    outputs, status = build.host().call("step", np.tile([[0.0], [4.0]], (1_000_000, 1)))
    assert not status.any()
    np.testing.assert_allclose(outputs[-1], [2, 4], rtol=1e-3)


def test_a_slow_lag_in_an_onnx_file_with_no_range_reaches_its_input():
    nodes = [make_node("Gemm", ["s", "a"], ["kept"]), make_node("Gemm", ["x", "b", "kept"], ["next"])]
    nodes.append(make_node("Identity", ["next"], ["y"]))
    weights = {"a": [[1 - 2.0**-12]], "b": [[2.0**-12]]}
    model = model_of(nodes, {"x": [1, 1], "s": [1, 1]}, ["y", "next"], weights)
    build = compile_model(model, ranges=UNIT, state={"s": "next"})
    assert held(build, [0.9], 100_000)[0] == pytest.approx(0.9, abs=1e-3)


def direct_form_1(b, a, x):
    inputs, outputs = tt.state("inputs", 2), tt.state("outputs", 2)
    y = b[0] * x + inputs @ b[1:] - outputs @ a[1:]
    return y, {inputs: tt.stack([x, inputs[0]]), outputs: tt.stack([y, outputs[0]])}


def transposed_form_2(b, a, x):
    first, second = tt.state("first"), tt.state("second")
    y = b[0] * x + first
    return y, {first: b[1] * x - a[1] * y + second, second: b[2] * x - a[2] * y}


def state_space(b, a, x):
    matrix, column, row, direct = signal.tf2ss(b, a)
    s = tt.state("s", 2)
    return s @ row[0] + direct[0, 0] * x, {s: matrix @ s + column[:, 0] * x}


def compiled_filter(form, b, a, **options):
    x = tt.input("x", low=-1, high=1)
    y, updates = form(b, a, x)
    return compile_model(tt.program([x], {"y": y}, updates), **options)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", [direct_form_1, transposed_form_2, state_space])
def test_a_slow_butterworth_filter_follows_scipy(form, precision):
    b, a = signal.butter(2, 0.1, fs=1000)
    build = compiled_filter(form, b, a, precision=precision)
    inputs = np.repeat([0.5, -1, 1, 0.001], 40_000)
    outputs, status = build.host().call("step", inputs[:, None])
    assert not status.any()
    assert np.abs(outputs[:, 0] - signal.lfilter(b, a, inputs)).max() < 1e-3
    assert not differing(build.exact().step(inputs[:300, None]), outputs[:300]).any()


def test_a_sharp_resonance_has_room_for_its_own_frequency():
    radius, angle = 1 - 1e-5, 0.05
    b, a = np.full(3, 1e-5 * angle / 3), np.array([1, -2 * radius * np.cos(angle), radius**2])
    inputs = np.sign(np.sin(angle * np.arange(500_000)))
    outputs, status = compiled_filter(state_space, b, a).host().call("step", inputs[:, None])
    assert not status.any()
    assert np.abs(outputs[:, 0] - signal.lfilter(b, a, inputs)).max() < 1e-3


@pytest.mark.parametrize("precision", ["int16", "int32"])
def test_zero_has_a_code_in_every_range_that_holds_it(precision):
    rng = np.random.default_rng(0)
    low, high = -(10 ** rng.uniform(-3, 3, 40)), 10 ** rng.uniform(-3, 3, 40)
    low[:5], high[5:10] = 0, 0
    x = tt.input("x", 40, low=low, high=high)
    build = compile_model(tt.program([x], {"y": 3 * x, "z": tt.tanh(x / (high - low)) + 0.1}), precision=precision)
    host, step = build.host(), build.lowered.calls["step"]
    codes = host.raw("encode", np.zeros(40)).outputs[0]
    assert np.all(np.abs(step.inputs.scale * codes + step.inputs.offset) < 1e-5 * step.inputs.scale)
    zeros = np.rint(-step.outputs.offset / step.outputs.scale)
    inside = (step.outputs.low <= 0) & (step.outputs.high >= 0)
    assert not host.raw("decode", zeros * inside).outputs[0, inside].any()
    assert not host.step(np.zeros(40))[:40].any()
