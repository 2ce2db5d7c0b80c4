import json

import pytest

from trimtab.examples import run_demo
from trimtab.pipeline import verify


@pytest.mark.slow
def test_the_default_demo(tmp_path):
    run_demo("f16", tmp_path, seed=11)
    metrics = json.loads((tmp_path / "report.json").read_text())["metrics"]
    assert metrics["steps"] >= 2000
    assert metrics["mismatches"] == 0
    assert metrics["rmse_learning"] <= metrics["rmse_frozen"] / 3
    assert "data:image/png" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert verify(tmp_path)["calls"] > 0
