import pytest

from trimtab.examples import run_demo
from trimtab.examples.f16 import mpc


@pytest.mark.slow
def test_a_short_flight_meets_the_goals(tmp_path, monkeypatch):
    monkeypatch.setattr(mpc, "STEPS", 300)
    metrics = run_demo("f16-mpc", tmp_path, seed=3)["metrics"]
    assert [goal for goal, holds in mpc.GOALS.items() if not holds(metrics)] == []
    assert metrics["cost_ratio"] >= 0.9999  # or scipy has not converged
    assert metrics["mismatches"] == 0
