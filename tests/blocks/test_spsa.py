import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.blocks.pid import Pid
from trimtab.blocks.spsa import Spsa, spsa_controller
from trimtab.pipeline import compile_model
from trimtab.runtime.runners import ReferenceRunner

Y, U = tt.input("y", 3, low=0, high=20), tt.input("u", 6, low=-1, high=3)
PID, SETTINGS = Pid(sample_time=1, gain=0.1, integral_time=30), {"scale": 1, "lookahead": 30, "trial": 4}


def settled_outputs(runner, seed):
    """Of a plant that is no oven: three lags, fed by six inputs through random gains."""
    rng = np.random.default_rng(seed)
    gains, y, history = rng.uniform(0.2, 2, (3, 6)), np.zeros(3), []
    for _ in range(1500):
        y = y + (gains @ (runner.step([*rng.normal(y, 0.01), 10]) + 1) - y) / 40
        history.append(y)
    return np.mean(history[-200:], axis=0)


def test_it_evens_out_a_plant_that_it_knows_nothing_of():
    build = compile_model(spsa_controller(Y, U, PID, Spsa(**SETTINGS)), target="cortex-m0plus", precision="int32")
    for seed in range(3):
        untrained = settled_outputs(ReferenceRunner(spsa_controller(Y, U, PID, Spsa(**SETTINGS, rate=0))), seed)
        trained = settled_outputs(build.host(), seed)
        assert np.ptp(trained) < np.ptp(untrained) / 4
        assert trained.mean() == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("wrong", [{"scale": 0}, {"trial": 0}, {"rate": -1}, {"units": 0}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(tt.InputError):
        Spsa(**SETTINGS | wrong)
