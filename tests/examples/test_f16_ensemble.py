import numpy as np

from trimtab.examples.f16 import ensemble as demo
from trimtab.pipeline import compile_model
from trimtab.train.design.ensemble import EnsembleDesigner


def test_a_small_ensemble_flies_into_another_region_and_its_c_costs_what_was_designed():
    designer = EnsembleDesigner(demo.short_period, demo.TASK, demo.CONDITION, demo.grid(3, 2), episodes=12)
    design = designer.ensemble(experts=4)
    build = compile_model(design.program, precision="int32", horizon=50)
    flight, wanted = demo.fly(build.host(), 50, np.random.default_rng(0))
    chosen = flight.outputs[:, 1]
    assert np.count_nonzero(np.diff(chosen)) == len(set(chosen)) - 1 > 0
    assert demo.rms(flight.truth[:, 0] - wanted) < 0.15
    np.testing.assert_allclose(designer.costs(build, episodes=2), designer.costs(design.program, episodes=2), rtol=2e-3)
