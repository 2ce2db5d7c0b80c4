"""Each demo with its tuning cut to one candidate."""

import pytest

from trimtab.examples import learners, run_demo
from trimtab.examples.f16 import estimator


@pytest.mark.slow
def test_the_learners_demo(tmp_path, monkeypatch):
    monkeypatch.setattr(learners, "CANDIDATES", {method: tried[1:2] for method, tried in learners.CANDIDATES.items()})
    metrics = run_demo("learners", tmp_path, seed=3)["metrics"]
    assert metrics["rmse_ekf"] < min(0.02, metrics["rmse_window"], metrics["rmse_momentum"])
    assert metrics["forgetting_ekf"] > metrics["rmse_ekf"]
    assert metrics["cycles_momentum"] < metrics["cycles_ekf"]


@pytest.mark.slow
def test_the_estimator_demo_in_integers(tmp_path, monkeypatch):
    monkeypatch.setattr(estimator, "DRIFTS", [0.004])
    metrics = run_demo("f16-estimator", tmp_path, seed=3, target="rv32imac")["metrics"]
    assert metrics["mismatches"] == 0
    assert metrics["rmse_alpha"] < estimator.VANE_NOISE / 3
    assert metrics["bias_error"] < 0.1
