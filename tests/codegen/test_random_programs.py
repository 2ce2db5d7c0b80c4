from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import JUMPING_FEEDBACKS, MOVING_FEEDBACKS, SLOW_FEEDBACKS, one_of, recipes
from support import STRICT, UBSAN, UNIT, analysed, lowered_to, mlp, on_host

from trimtab.codegen import read_onnx, to_onnx
from trimtab.codegen.emit import emit
from trimtab.codegen.ir.interpreter import Reference
from trimtab.codegen.lir.interpreter import Exact
from trimtab.codegen.onnx_io.model_file import metadata_of
from trimtab.codegen.ranges.sampling import uniform_with_corners
from trimtab.codegen.targets import TARGETS
from trimtab.pipeline.accuracy.trial import AccuracyTest
from trimtab.pipeline.checks.constants import check_tables
from trimtab.pipeline.checks.onnxruntime_check import check_import
from trimtab.pipeline.checks.test_vectors import exercise, first_difference
from trimtab.runtime.emulation.core import Image
from trimtab.runtime.runners import EmulatedRunner

# Few examples for each of many tests: after the tenth, hypothesis mostly draws near copies.
BATCHES = range(6)
PRECISIONS = ["int16", "int32", "float32"]


@pytest.mark.parametrize("target", TARGETS)
@given(recipes(jumps=True), one_of([*PRECISIONS, "mixed"]), one_of([False, False, False, True]))
def test_the_c_equals_the_exact_reference_and_is_clean_under_ubsan(target, recipe, precision, favour_size):
    check_c(recipe, target, precision, favour_size)


@pytest.mark.parametrize(
    ("learner", "target", "precision"),
    [
        ("momentum", "cortex-m4f", "int16"),
        ("ekf", "cortex-m0plus", "int16"),
        pytest.param("ekf", "cortex-m7", "float32", marks=pytest.mark.slow),
        pytest.param("window", "rv32imac", "mixed", marks=pytest.mark.slow),
    ],
)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_so_does_the_c_of_a_learner(learner, target, precision, data):
    recipe = data.draw(recipes(learners=[learner], max_steps=2))
    check_c(recipe, target, precision, favour_size=False)


def check_c(recipe, target, precision, favour_size):
    with patch("trimtab.codegen.ranges.calibration.EFFORT", 0):  # the C must be exact on rough ranges too
        analysis = analysed(recipe.program())
    rng = np.random.default_rng(recipe.seed)
    some = {name for name in analysis.layers.names if rng.random() < 0.5}
    lowered = lowered_to(analysis, some if precision == "mixed" else precision, target, favour_size=favour_size)
    assert check_tables(lowered, emit(lowered, "net")["net.c"]).passed
    script = exercise(lowered, recipe.seed)
    assert first_difference(on_host(lowered, *UBSAN, *STRICT), script) is None
    if target != "generic":
        image = Image.link(target, emit(lowered, "net"), [f"net_{name}" for name in lowered.functions])
        assert first_difference(EmulatedRunner(lowered, "net", image), script) is None


@pytest.mark.parametrize("batch", BATCHES)
@given(recipes())
def test_each_precision_stays_near_float64_without_saturating(batch, recipe):
    analysis = analysed(recipe.program())
    trial = AccuracyTest(analysis, 30, None)
    for precision, allowed in ("int16", 1e-2), ("int32", 5e-5), ("float32", 5e-5):
        errors = trial.measure(lowered := lowered_to(analysis, precision))
        assert np.all(errors.relative <= lowered.calls["step"].outputs.error / trial.span)
        assert errors.worst_relative < allowed, precision
        assert errors.saturated == 0, precision


@pytest.mark.parametrize("feedback", SLOW_FEEDBACKS)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_a_slow_state_keeps_its_small_increments(feedback, data):
    recipe, steps = data.draw(recipes(feedbacks=[feedback], max_steps=2)), 100
    analysis = analysed(recipe.program())
    points = np.random.default_rng(recipe.seed).uniform(*analysis.source.step.box, (16, recipe.inputs))
    reference = Reference(analysis.source)
    for _ in range(steps):
        reference.call("step", points)
    (expected,) = reference.state.values()
    for precision in PRECISIONS:
        exact = Exact(lowered := lowered_to(analysis, precision))
        codes, _ = exact.call("encode", points.astype(np.float32))
        for _ in range(steps):
            exact.call("step", codes)
        (state,) = (buffer for buffer in lowered.buffers("state") if buffer.signal == "s")
        scale, offset = lowered.grids["s"]
        errors = np.abs(exact.memory[state] * scale + offset - expected).max(axis=1)
        resolution = 2.0**-24 if precision == "float32" else 2.0**-26
        if feedback in MOVING_FEEDBACKS:  # a remainder stays in place, so a moving element is rounded each step
            resolution *= steps
        # A lane whose comparison is near a tie may take the other branch.
        assert np.sort(errors)[-3 if feedback in JUMPING_FEEDBACKS else -1] < 0.01 * steps * recipe.rate + resolution


@pytest.mark.parametrize("batch", BATCHES)
@given(recipes(jumps=True))
def test_an_export_agrees_with_onnxruntime_and_reads_back(batch, recipe):
    program = recipe.program()
    model = to_onnx(program)
    assert check_import(program, model, metadata_of(model)["entries"])["against"] == "onnxruntime"
    original, copy = Reference(program), Reference(read_onnx(model))
    for points in uniform_with_corners(program.step.box, 60, np.random.default_rng(0)).reshape(3, 20, -1):
        assert np.median(np.abs(copy.call("step", points) - original.call("step", points)).max(axis=1)) < 1e-3


@pytest.mark.parametrize("seed", range(12))
def test_a_proved_error_bound_is_never_exceeded(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 12, rng.integers(2, 5))
    analysis = analysed(
        read_onnx(mlp(sizes.tolist(), ["Relu", "Tanh", "Sigmoid"][seed % 3], seed, gain=3), ranges=UNIT)
    )
    trial = AccuracyTest(analysis, 1, None)
    for precision, useful in ("int16", 0.1), ("int32", 2e-4):
        lowered = lowered_to(analysis, precision, list(TARGETS)[seed % len(TARGETS)])
        bound = lowered.calls["step"].outputs.error / trial.span
        assert np.all(trial.measure(lowered).relative <= bound)
        assert np.all(bound < useful)
