import numpy as np
import pytest

from trimtab.examples.f16 import envelope as demo
from trimtab.pipeline import compile_model


@pytest.mark.slow
def test_a_few_pulls_meet_the_goals_and_a_frozen_model_warns_too_late():
    rng = np.random.default_rng(7)
    host = compile_model(demo.protector(demo.wrong_model()), target="generic").host()
    pulls, warned = demo.dangerous_pulls(host, 8, rng)
    fast = [demo.fly(host, demo.random_pull(rng, demo.HIGH_SPEEDS)) for _ in range(3)]
    metrics = demo.scores(demo.PullResults([demo.fly(host, pull) for pull in pulls], warned, fast))
    metrics |= demo.gentle_scores(host, [demo.gentle(rng) for _ in range(3)])
    assert [goal for goal, met in demo.GOALS.items() if not met(metrics)] == []
    assert metrics["load_exceedance"] < 0.5 and metrics["false_warnings"] == 0
    assert np.median([demo.lead(demo.unprotected(host, pull, learn=False)) for pull in pulls]) < 0.4
