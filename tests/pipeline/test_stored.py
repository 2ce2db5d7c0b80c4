"""What version 0.1.0 wrote. These files are never regenerated."""

from dataclasses import is_dataclass, make_dataclass

import numpy as np
import pytest
from support import ROOT

from trimtab.codegen.lir import serialisation, statements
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


def test_every_lowered_record_has_stored_names_for_all_its_fields():
    found = [value for value in vars(statements).values() if isinstance(value, type) and is_dataclass(value)]
    for record in set(found) - {statements.Kernel}:
        assert serialisation.RECORDS[serialisation.stored_form(record)[0]][0] is record


def test_a_record_and_its_fields_may_be_renamed(monkeypatch):
    renamed = make_dataclass("FrozenGuard", ["label", "frozen_flag"], frozen=True, eq=False)
    with pytest.raises(NotImplementedError, match="must list FrozenGuard"):
        serialisation.stored_form(renamed)
    monkeypatch.setitem(serialisation.RECORDS, "Unfrozen", (renamed, "label flag=frozen_flag"))
    lowered = Build.load(STORED / "learner1").lowered
    assert lowered.functions["learn"].body[0].frozen_flag.buffer.name == "frozen"
    written = [set(fields) for kind, fields in serialisation.to_stored(lowered)[0] if kind == "Unfrozen"]
    assert written == [{"label", "flag"}]


def test_a_fitted_model_compiles_and_simulates(tmp_path):
    (tmp_path / "log.csv").write_text("u,y\n" + "0.5,0.5\n" * 10 + "0.75,\n" * 40)
    for model in STORED / "fitted1.onnx", compile_model(STORED / "fitted1.onnx"):
        predicted = simulate(model, tmp_path / "log.csv", warmup=10).predicted
        np.testing.assert_allclose(predicted[10:, 0], 0.75 - 0.25 * 0.8 ** np.arange(40), atol=0.01)
