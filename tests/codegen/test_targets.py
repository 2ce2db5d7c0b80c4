"""A new kernel family and a new core are each written in one place."""

from dataclasses import replace

import numpy as np
import pytest
from support import STRICT, UBSAN, UNIT, analysed, lowered_to, mlp, on_host, samples
from typer.testing import CliRunner

from trimtab.cli import app
from trimtab.codegen import InputError, read_onnx
from trimtab.codegen.emit import emit
from trimtab.codegen.ir.interpreter import Reference
from trimtab.codegen.kernels import Cost, Formats, Kernel, portable
from trimtab.codegen.lir.serialisation import from_stored, to_stored
from trimtab.codegen.lir.statements import Dense
from trimtab.codegen.targets import TARGETS
from trimtab.pipeline.checks.constants import check_tables
from trimtab.pipeline.checks.test_vectors import exercise, first_difference
from trimtab.runtime.emulation.core import Image
from trimtab.runtime.runners import EmulatedRunner


class WideValues(Kernel):
    term = "{p}_multiply_high({x}, (int32_t){w} * 65536)"


NEW_CORE = replace(
    TARGETS["cortex-m4f"],
    name="new-core",
    kernels=(
        portable.PLAIN16,
        portable.PLAIN32,
        WideValues("wide_values", Formats("int16", "int32"), max_rows=3, step=Cost(2, 4), row=Cost(3, 8)),
        Kernel("bytes", Formats("int8", "int16"), max_rows=4, step=Cost(2, 4), row=Cost(2, 8)),
    ),
)


@pytest.fixture(scope="module")
def network():
    return analysed(read_onnx(mlp([7, 19, 11, 2], gain=2.0), ranges=UNIT))


@pytest.mark.parametrize(("weights", "values", "allowed"), [("int16", "int32", 1e-4), ("int8", "int16", 1e-2)])
def test_a_new_family_on_a_new_core_gives_bit_exact_c(network, monkeypatch, weights, values, allowed):
    monkeypatch.setitem(TARGETS, NEW_CORE.name, NEW_CORE)
    lowered = lowered_to(network, values, NEW_CORE.name, weight_formats={"fc1": weights, "fc3": weights})
    layers = [s.product for s in lowered.functions["step"].body if isinstance(s, Dense)]
    assert [layer.weights.dtype for layer in layers] == [weights, values, weights]
    assert {layer.source.buffer.dtype for layer in layers} == {values}

    files, script = emit(lowered, "net"), exercise(from_stored(*to_stored(lowered)), 0)
    assert check_tables(lowered, files["net.c"]).passed
    host = on_host(lowered, *UBSAN, *STRICT)
    image = Image.link(NEW_CORE.name, files, [f"net_{name}" for name in lowered.functions])
    assert first_difference(host, script) is None
    assert first_difference(EmulatedRunner(lowered, "net", image), script) is None

    points = samples([-1] * 7, [1] * 7)
    expected = Reference(network.program).call("step", points)
    errors = np.abs(host.step(points) - expected).max(axis=0)
    assert np.all(errors < allowed * np.ptp(expected, axis=0))
    assert np.all(errors <= lowered.calls["step"].outputs.error)


def test_the_help_lists_a_new_core(monkeypatch):
    monkeypatch.setitem(TARGETS, "newcore", replace(NEW_CORE, name="newcore"))
    for command in "compile", "demo":
        assert "newcore" in CliRunner().invoke(app, [command, "--help"]).output


def test_formats_without_a_kernel_are_refused(network):
    with pytest.raises(InputError, match="no kernel for int8 weights with int32 values"):
        lowered_to(network, "int32", weight_formats={"fc2": "int8"})


def test_no_two_kernels_share_a_stored_name():
    kernels = {kernel for target in TARGETS.values() for kernel in target.kernels}
    assert len({kernel.name for kernel in kernels}) == len(kernels)
