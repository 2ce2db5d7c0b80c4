import numpy as np
import pytest
from random_programs import random_program
from support import STRICT, UBSAN, UNIT, analysed, lowered_to, mlp, on_host

from trimtab.codegen import read_onnx, to_onnx
from trimtab.codegen.emit import emit
from trimtab.codegen.onnx_io.model_file import metadata_of
from trimtab.codegen.reference import Reference
from trimtab.codegen.sampling import uniform_with_corners
from trimtab.codegen.targets import TARGETS
from trimtab.pipeline.accuracy import Trial
from trimtab.pipeline.equivalence import exercise, first_difference
from trimtab.pipeline.oracle import check_import
from trimtab.pipeline.tables import check_tables
from trimtab.runtime.emulator import Image
from trimtab.runtime.runners import EmulatedRunner

SEEDS = range(28)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_c_equals_the_exact_reference_and_is_clean_under_ubsan(seed):
    analysis, target = analysed(random_program(seed, jumps=True)), list(TARGETS)[seed % len(TARGETS)]
    some = {name for name in analysis.layers.names if np.random.default_rng([seed, len(name)]).random() < 0.5}
    lowered = lowered_to(analysis, ["int16", "int32", "float32", some][seed % 4], target, favour_size=seed % 5 == 0)
    assert check_tables(lowered, emit(lowered, "net")["net.c"]).passed
    script = exercise(lowered, seed)
    assert first_difference(on_host(lowered, *UBSAN, *STRICT), script) is None
    if target != "generic":
        image = Image.link(target, emit(lowered, "net"), [f"net_{name}" for name in lowered.functions])
        assert first_difference(EmulatedRunner(lowered, "net", image), script) is None


@pytest.mark.parametrize("seed", SEEDS)
def test_each_precision_stays_near_float64_without_saturating(seed):
    analysis = analysed(random_program(1000 + seed))
    trial = Trial(analysis, 30, None)
    for precision, allowed in ("int16", 1e-2), ("int32", 5e-5), ("float32", 5e-5):
        errors = trial.measure(lowered := lowered_to(analysis, precision))
        assert np.all(errors.shares <= lowered.calls["step"].outputs.error / trial.span)
        assert errors.share < allowed, precision
        assert errors.saturated == 0, precision


@pytest.mark.parametrize("seed", SEEDS)
def test_an_export_agrees_with_onnxruntime_and_reads_back(seed):
    program = random_program(2000 + seed, jumps=True)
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
    trial = Trial(analysis, 1, None)
    for precision, useful in ("int16", 0.1), ("int32", 2e-4):
        lowered = lowered_to(analysis, precision, list(TARGETS)[seed % len(TARGETS)])
        bound = lowered.calls["step"].outputs.error / trial.span
        assert np.all(trial.measure(lowered).shares <= bound)
        assert np.all(bound < useful)
