import numpy as np
import pytest
from scipy.signal import cont2discrete, lfilter

import trimtab.codegen as tt
from trimtab.blocks.control.pid import Pid, pid_controller
from trimtab.pipeline import compile_model

Y, U = tt.input("y", 3, low=0, high=100), tt.input("u", 2, low=[0, -5], high=[1, 5])


@pytest.fixture(scope="module")
def build():
    pid = Pid(sample_time=2, gain=0.05, integral_time=40, derivative_time=8)
    return compile_model(pid_controller(Y, U, pid), target="cortex-m0plus")


def filtered(numerator, denominator, signal):
    b, a, _ = cont2discrete((numerator, denominator), 2, "backward_diff")
    return lfilter(b[0], a, signal)


def test_it_is_the_textbook_law_on_the_largest_output(build):
    y = np.random.default_rng(0).uniform(45, 45.5, (50, 3))
    largest = y.max(axis=1)
    level = 0.05 * (filtered([40, 1], [40, 0], 50 - largest) - filtered([8, 0], [1, 1], largest - largest[0]))
    commands = build.host().step(np.column_stack([y, np.full(50, 50)]))
    np.testing.assert_allclose(commands, np.column_stack([level, 10 * level - 5]), atol=5e-3)


def test_it_does_not_wind_up(build):
    host = build.host()
    assert host.step([[50, 50, 50, 65]] * 500)[-1, 0] == pytest.approx(1, abs=1e-3)
    assert host.step([50, 50, 50, 50])[0] == pytest.approx(1 - 0.05 * 15, abs=1e-3)


@pytest.mark.parametrize("wrong", [{"gain": 0}, {"sample_time": 0}, {"integral_time": 0}, {"derivative_time": -1}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(tt.InputError):
        Pid(**{"sample_time": 1, "gain": 1} | wrong)
