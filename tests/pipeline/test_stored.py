"""What version 0.1.0 wrote. These files are never regenerated."""

import numpy as np
import onnx
import pytest
from support import ROOT, UNIT, mlp

from trimtab.codegen import Status
from trimtab.pipeline import Build, compile_model, simulate, verify

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("folder", ["format1", "learner1"])
def test_a_folder_verifies_and_can_be_saved_again(folder, tmp_path):
    assert verify(STORED / folder)["calls"] > 0
    build = Build.load(STORED / folder)
    inputs = [[0.5, -0.5]] * 3
    np.testing.assert_allclose(build.host().step(inputs), build.reference().step(inputs), atol=2e-3)
    build.save(tmp_path)
    assert "Passed." in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_saved_weights_restore_in_a_new_compile_of_the_model():
    old, blob = Build.load(STORED / "learner1"), (STORED / "learner1/blob.bin").read_bytes()
    device = compile_model(onnx.load_model_from_string(old.model), **old.options).host()
    assert device.restore(blob) == Status.OK
    inputs = np.array([[0.5, -0.5], [-0.7, 0.2]])
    np.testing.assert_allclose(device.step(inputs), 0.3 * inputs[:, :1], atol=0.02)  # what it had been taught


@pytest.mark.parametrize(("learn", "identity"), [("ekf", 1161813536), ("momentum", 3218658646), ("window", 2698910831)])
def test_every_learner_still_accepts_its_saved_weights(learn, identity):
    """The third word of a blob, as 0.1.0 wrote it for this model. It changes with the learner's graph."""
    blob = compile_model(mlp([2, 3, 2]), ranges=UNIT, learn=learn).host().save()
    assert np.frombuffer(blob, "<u4")[2] == identity


def test_a_fitted_model_compiles_and_simulates(tmp_path):
    (tmp_path / "log.csv").write_text("u,y\n" + "0.5,0.5\n" * 10 + "0.75,\n" * 40)
    for model in STORED / "fitted1.onnx", compile_model(STORED / "fitted1.onnx"):
        predicted = simulate(model, tmp_path / "log.csv", warmup=10).predicted
        np.testing.assert_allclose(predicted[10:, 0], 0.75 - 0.25 * 0.8 ** np.arange(40), atol=0.01)
