from functools import partial

import pytest

from trimtab.examples import run_demo
from trimtab.examples.f16 import adaptive
from trimtab.runtime import has_jsbsim


@pytest.mark.slow
def test_the_demo_with_less_training_and_a_short_campaign(tmp_path, monkeypatch):
    monkeypatch.setattr(adaptive, "train", partial(adaptive.train, runs=24, evaluations=6))
    monkeypatch.setattr(adaptive, "RUNS", 5)
    metrics = run_demo("f16-adaptive", tmp_path, seed=7)["metrics"]
    assert metrics["rms_fault"] <= min(metrics["rms_fault_baseline"], metrics["rms_fault_frozen"]) / 2
    assert (metrics["campaign_runs"], metrics["campaign_diverged"], metrics["mismatches"]) == (5, 0, 0)
    assert metrics["period_share"] < 0.01
    assert metrics["rms_jsbsim"] < metrics["rms_jsbsim_baseline"] if has_jsbsim() else "rms_jsbsim" not in metrics
