"""The reported error against inputs that uniform samples miss, and tolerances in the outputs' own units."""

import numpy as np
import pytest
from onnx.helper import make_node
from support import SHARED, UNIT, analysed, mlp, model_of, samples, with_shared

import trimtab.codegen as tt
from trimtab.codegen import CheckError, InputError
from trimtab.codegen.ir.interpreter import Evaluator
from trimtab.codegen.passes.relaxation import sound_bounds
from trimtab.pipeline import Build, compile_model
from trimtab.pipeline.checks.onnxruntime_check import open_session


def network(layers, centre=0.0):
    """Each layer is its weights, its bias and its activation. The first one works on x - centre."""
    width = len(layers[0][0])
    nodes, weights, last = [make_node("Sub", ["x", "centre"], ["a"])], {"centre": np.ones(width) * centre}, "a"
    for k, (matrix, bias, activation) in enumerate(layers):
        weights |= {f"w{k}": matrix, f"b{k}": bias}
        nodes.append(make_node("Gemm", [last, f"w{k}", f"b{k}"], [f"z{k}"]))
        nodes.append(make_node(activation, [f"z{k}"], [last := "y" if k == len(layers) - 1 else f"a{k}"]))
    return model_of(nodes, {"x": ["rows", width]}, weights=weights, dtype=np.float32)


def errors(build, model, rows):
    """Each row's worst error against onnxruntime, as a fraction of span. No row may set a status bit."""
    rows = rows.astype(np.float32)
    outputs, status = build.host().call("step", rows)
    assert not status.any()
    span = [output["span"] for output in build.report["outputs"]]
    return np.max(np.abs(outputs - open_session(model)[1]({"x": rows})["y"]) / span, axis=1)


def climbed(build, model, rows, limit):
    """The worst error that hill climbing finds, from the worst of the rows."""
    rng, shares = np.random.default_rng(5), errors(build, model, rows)
    here, worst = rows[shares.argmax()], shares.max()
    for step in np.geomspace(0.1, 1e-5, 120):
        tried = np.clip(here + step * limit * rng.normal(size=(200, len(here))), -limit, limit)
        if (shares := errors(build, model, tried)).max() > worst:
            here, worst = tried[shares.argmax()], shares.max()
    return worst


@pytest.mark.parametrize("offset", [0, 6])
def test_the_error_holds_near_an_operating_point_that_no_uniform_sample_is_near(offset):
    rng = np.random.default_rng(offset)
    centre = offset * rng.uniform(-1, 1, 128)
    layers = [(rng.normal(size=(128, 32)), np.zeros(32), "Tanh"), (rng.normal(0, 0.2, (32, 2)), np.zeros(2), "Tanh")]
    model = network(layers, centre)
    build = compile_model(model, ranges={"x": {"low": -10, "high": 10}})
    worst = climbed(build, model, centre + rng.uniform(-0.03, 0.03, (1000, 128)), 10)
    assert worst < min(1e-3, 1.5 * build.report["measured"]["error"])


def test_nothing_saturates_where_inner_values_peak_in_the_middle_of_the_ranges():
    normal = np.random.default_rng(0).normal
    layers = [
        (normal(0, 1, (24, 128)), normal(0, 1, 128), "Elu"),
        (normal(-0.2, 0.2, (128, 48)), normal(0, 3, 48), "Elu"),
        (normal(-0.1, 0.3, (48, 24)), normal(0, 1, 24), "Elu"),
        (normal(0, 0.3, (24, 2)), np.zeros(2), "Identity"),
    ]
    model = network(layers)
    build = compile_model(model, ranges={"x": {"low": -5, "high": 5}})
    assert errors(build, model, np.random.default_rng(1).uniform(-0.15, 0.15, (1000, 24))).max() < 1e-3


def test_a_local_search_finds_no_more_than_was_reported_and_the_ranges_are_proved():
    model = network([(np.random.default_rng(k).normal(0, 0.3, (16, 16)), np.zeros(16), "Tanh") for k in range(3)])
    build = compile_model(model, ranges=UNIT)
    assert build.report["precision"] == "int16"
    assert any("no status bit" in claim for claim in build.report["proved"])
    assert climbed(build, model, samples([-1] * 16, [1] * 16, 3000), 1) < 1.2 * build.report["measured"]["error"]


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "Elu", "Softplus", "Sigmoid"])
def test_sound_bounds_hold_every_sample_and_beat_intervals(activation):
    program = tt.read_onnx(mlp([3, 20, 20, 20, 2], activation, gain=2), ranges=UNIT)
    bounds, intervals = sound_bounds(program), {}

    def check(node, values):
        operands = [intervals[operand] for operand in node.operands]
        intervals[node] = node.operation.bounds(node, *operands) if node.operation.bounds else node.data.range
        assert np.all(bounds[node].low - 1e-12 <= values) and np.all(values <= bounds[node].high + 1e-12)

    Evaluator(program.step)(samples([-1] * 3, [1] * 3, 20_000).astype(np.float64), {}, check)
    (output,) = program.step.outputs.values()
    assert np.all(bounds[output].radius < 0.7 * intervals[output].radius)


def test_an_extreme_that_only_the_search_finds_widens_the_ranges(monkeypatch):
    """Without its ascent, calibration misses a narrow peak."""
    monkeypatch.setattr(
        "trimtab.codegen.ranges.calibration._Search._ascend", lambda self, nodes, pools, strides: pools[0][:0]
    )
    x = tt.input("x", 4, low=-1, high=1)
    peak = 1 / (0.002 + tt.sum((x - 0.37) * (x - 0.37)))
    build = compile_model(tt.program([x], {"y": peak}))
    outputs, status = build.host().call("step", np.full(4, 0.37))
    assert not status and outputs[0] == pytest.approx(500, rel=1e-3)


def test_a_softmax_that_uniform_samples_leave_saturated_still_compiles():
    x = tt.input("x", 200, low=-1, high=1)
    y = tt.softmax(tt.stack([tt.sum(x * x) - 5, 0 * x[0]]))
    outputs, status = (
        compile_model(tt.program([x], {"y": y}), target="cortex-m0plus").host().call("step", np.zeros(200))
    )
    assert not status and outputs[1] == pytest.approx(1 / (1 + np.exp(-5)), abs=1e-4)


def test_an_index_that_fits_only_the_longer_of_two_tables_proves_nothing():
    x = tt.input("x", low=0, high=1)
    index = tt.sum(x > np.array([0.3, 0.6]))
    both = analysed(tt.program([x], {"short": tt.row([1.0, 2.5], index), "long": tt.row([1.0, 2.5, 4.0], index)}))
    assert not both.is_sound
    assert analysed(tt.program([x], {"long": tt.row([1.0, 2.5, 4.0], index)})).is_sound


def direction():
    """The small number in the divisor makes interval bounds a hundred million times too large."""
    rate = tt.input("rate", 3, low=-2, high=2)
    size = tt.sqrt(tt.sum(rate * rate))
    turn = tt.sin(size / 2) / (size + 1e-8) * rate
    return tt.program([rate], {"y": turn * turn[::-1] + turn})


def test_a_range_that_is_far_too_wide_does_not_hide_the_error():
    build, rows = compile_model(direction()), samples([-2] * 3, [2] * 3)
    outputs, status = build.host().call("step", rows)
    assert not status.any()
    assert np.abs(outputs - build.reference().step(rows)).max() < 2e-3
    with pytest.raises(CheckError, match="--precision float32"):
        compile_model(direction(), target="cortex-m0plus")


def two_outputs():
    rng, x = np.random.default_rng(0), tt.input("x", 4, low=-1, high=1)
    hidden = tt.tanh(x @ rng.normal(size=(4, 12)))
    outputs = {"thrust": 1000 * (hidden @ rng.normal(size=12)), "torque": hidden @ rng.normal(size=(12, 2))}
    return tt.program([x], outputs, units={"thrust": "N"})


@pytest.mark.parametrize("tolerance", [{"thrust": 0.01}, "1%, thrust=0.01, torque[1]=0.5%"])
def test_a_tolerance_in_an_outputs_own_units_is_met(tolerance, tmp_path):
    build, rows = compile_model(two_outputs(), tmp_path, tolerance=tolerance), samples([-1] * 4, [1] * 4, 5000)
    assert np.abs(build.host().step(rows) - build.reference().step(rows))[:, 0].max() < 0.01
    thrust, *torques = Build.load(tmp_path).report["outputs"]
    assert thrust["tolerance"] * thrust["span"] == pytest.approx(0.01)
    assert [torque["tolerance"] for torque in torques] == ([0.01, 0.005] if "%" in str(tolerance) else [0.001] * 2)


def test_a_tolerance_in_units_that_is_missed_is_reported_in_them():
    with pytest.raises(CheckError, match=r"'thrust' is off by [\d.]+ with --precision int16; the tolerance is 0\.01\."):
        compile_model(two_outputs(), tolerance="thrust=0.01", precision="int16")


@pytest.mark.parametrize(
    ("tolerance", "cause"),
    [
        ("lift=1", "'lift', which is not an output. Choose among thrust, torque"),
        ("thrust=-1", "not a positive number"),
        ("thrust=1,thrust=2", "twice"),
        ("1%,2%,thrust=1", "more than one part"),
        ("5 N", "OUTPUT=0.01"),
    ],
)
def test_a_tolerance_that_makes_no_sense_is_refused(tolerance, cause):
    with pytest.raises(InputError, match=cause):
        compile_model(two_outputs(), tolerance=tolerance)


@with_shared
@pytest.mark.slow
def test_a_looser_tolerance_is_searched_as_hard():
    path = SHARED / "models" / "playground_go1.onnx"
    report = compile_model(path, ranges=path.with_suffix(".range.json"), tolerance="5%").report
    assert report["precision"] == "int16"
    assert report["measured"]["error"] > 0.007  # samples alone show about a third of that
