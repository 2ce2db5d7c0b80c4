import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.pipeline import compile_model

X = tt.input("x", 4, low=-1, high=1)
WEIGHTS = np.random.default_rng(0).normal(size=(4, 4))


def layers_of(build):
    return {layer["name"]: layer for layer in build.report["layers"]}


@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize("before", [lambda x: x * x + x, lambda x: x @ WEIGHTS], ids=["arithmetic", "dense"])
def test_named_arithmetic_is_a_layer_of_the_report_and_a_function_of_the_c(before, precision):
    wanted = before(X)
    with tt.named("limiter"):
        limited = tt.clip(wanted, -0.5, 0.5)
    with tt.named("mixer"):
        mixed = limited * X
    build = compile_model(tt.program([X], {"y": mixed + X}), name="law", precision=precision)
    for name in "limiter", "mixer":
        assert layers_of(build)[name]["cycles"] > 0
        assert f"law_step_{name}(" in build.sources["law.c"]


def test_activations_and_imported_nodes_stay_with_their_dense_layer():
    with tt.named("hidden"):
        sums = X @ WEIGHTS
    with tt.named("activation"):
        program = tt.program([X], {"y": tt.tanh(sums)})
    assert list(layers_of(compile_model(program))) == ["(inputs)", "hidden", "(outputs)"]
    imported = tt.to_onnx(tt.program([X], {"y": tt.clip(tt.tanh(sums) * X, -0.5, 0.5)}))
    assert len(layers_of(compile_model(imported))) == 3


def test_shapes_and_axes_may_be_tuples():
    assert X.reshape((2, 2)).shape == X.reshape([2, -1]).transpose((1, 0)).shape == X.reshape(2, 2).shape == (2, 2)
    assert X[:1].reshape(()).shape == ()


@pytest.mark.parametrize(("low", "high"), [(-0.5, 0.5), ([-1, -0.2, 0.1, -2], [0.5, 1, 0.7, -0.1])])
def test_a_clip_between_layers_is_their_saturation_and_sets_no_status(low, high):
    program = tt.program([X], {"y": tt.clip(X @ WEIGHTS, low, high) @ WEIGHTS})
    build = compile_model(program, name="law", precision="int16")
    assert "LAW_QUIET_SSAT(v0, sum" in build.sources["law.c"]
    assert "law_min(" not in build.sources["law.c"]
    points = np.random.default_rng(0).uniform(-1, 1, (200, 4))
    outputs, status = build.host().call("step", points)
    np.testing.assert_allclose(outputs, np.clip(points @ WEIGHTS, low, high) @ WEIGHTS, atol=1e-3)
    assert not status.any()


def test_a_layer_reads_joined_inputs_where_they_lie():
    z = tt.input("z", 1, low=0, high=3)
    weights = np.random.default_rng(1).normal(size=(7, 3))
    joined = tt.concatenate([tt.clip(X, -1, 2) * 0.3, [0.5, -2.0], z * 2])
    build = compile_model(tt.program([X, z], {"y": joined @ weights}), name="law", precision="int16")
    assert build.sources["law.c"].count("Dense, 5 -> 3") == 1
    assert not build.lowered.buffers("scratch")
    points = np.random.default_rng(0).uniform(*build.program.step.box, (50, 5))
    expected = np.column_stack([0.3 * points[:, :4], np.tile([0.5, -2], (50, 1)), 2 * points[:, 4]]) @ weights
    np.testing.assert_allclose(build.host().step(points), expected, atol=2e-3)


def test_a_clip_inside_an_inputs_range_is_kept():
    build = compile_model(tt.program([X], {"y": tt.clip(X, [-1, -1, -0.5, -1], [1, 0.25, 1, 1])}))
    np.testing.assert_allclose(build.host().step([[1] * 4, [-1] * 4]), [[1, 0.25, 1, 1], [-1, -1, -0.5, -1]], atol=1e-3)
