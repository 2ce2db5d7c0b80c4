import numpy as np
import pytest

from trimtab.codegen import InputError
from trimtab.runtime import closed_loop
from trimtab.runtime.simulation.faults import Faulty


class Echo:
    """Reads back its last command, and that times its gain."""

    sample_time, gain, truth = 0.1, 1.0, np.zeros(2)

    def measure(self):
        return self.truth

    def step(self, command):
        self.truth = np.array([1, self.gain]) * command
        return self.truth


def run(steps=8, **faults):
    return closed_loop(Faulty(Echo(), **faults), lambda step, _: step + 1, steps, first_command=0, delay=0)


def test_faults_start_on_time():
    trace = run(at=0.4, changes={"gain": 10}, delay=2, bias=[0.5, 0])
    np.testing.assert_array_equal(trace.truth.T, [[0, 1, 2, 3, 4, 3, 4, 5], [0, 1, 2, 3, 4, 30, 40, 50]])
    np.testing.assert_array_equal((trace.measured - trace.truth).T, [[0] * 4 + [0.5] * 4, [0] * 8])


def test_a_delay_from_the_start_repeats_the_first_command():
    np.testing.assert_array_equal(run(delay=2, changes={"gain": 2}).truth[:, 1], [0, 2, 2, 2, 4, 6, 8, 10])


def test_dropout_is_seeded_and_as_likely_as_stated():
    lost = np.isnan(run(2000, dropout=[0, 0.2], seed=3).measured)
    np.testing.assert_allclose(lost.mean(axis=0), [0, 0.2], atol=0.03)
    np.testing.assert_array_equal(lost, np.isnan(run(2000, dropout=[0, 0.2], seed=3).measured))


@pytest.mark.parametrize("faults", [{"changes": {"gian": 2}}, {"delay": -1}, {"dropout": 2}, {"bias": [1, 2, 3]}])
def test_bad_faults_are_refused(faults):
    with pytest.raises(InputError):
        run(**faults)
