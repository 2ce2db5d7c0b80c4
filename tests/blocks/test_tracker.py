import numpy as np
import pytest
from scipy import signal

import trimtab.codegen as tt
from trimtab.blocks.control.reference_model import ReferenceModel
from trimtab.blocks.control.tracker import Tracker
from trimtab.pipeline import compile_model
from trimtab.runtime.runners import ReferenceRunner

MEASURED, APPLIED = tt.input("measured", low=-10, high=10), tt.input("applied", low=-5, high=5)
REFERENCE = ReferenceModel(2.0, 0.7, 0.05)


def law(gains, rate_limit=40):
    return Tracker(MEASURED, APPLIED, REFERENCE, rate_limit).program(
        tt.program([MEASURED], {"k": 0 * MEASURED + gains})
    )


def test_the_error_is_measured_from_the_reference_models_step_response():
    commands = ReferenceRunner(law([1, 0, 0, 0, 0])).step([[3, 0, 4]] * 60)[:, 0]
    np.testing.assert_allclose(commands, signal.step(([4], [1, 2.8, 4]), T=0.05 * np.arange(60))[1], atol=1e-9)


def test_it_takes_over_without_a_bump_and_keeps_to_its_limits():
    runner = ReferenceRunner(law([1, -2, 0.5, 0, 1], rate_limit=10))
    assert runner.step([7, 2, 7]) == 2
    assert runner.step([[0, 2, 7], [-5, 4.8, 7], [9, 1, 7]])[:, 0].tolist() == [2.5, 5, 0.5]


def test_the_c_leaves_no_steady_error_under_a_disturbance():
    runner, output, command = compile_model(law([0.1, -1, 0, 0, 0])).host(), 1.0, 0.0
    for _ in range(600):
        output, (command,) = 0.9 * output + 0.2 * (command + 1.3), runner.step([output, command, 6.1])
    assert abs(output - 6.1) < 5e-3


def test_bad_settings_are_refused():
    for make, message in [
        (lambda: law([1, 2]), "takes 5 gains"),
        (lambda: law([0] * 5, rate_limit=0), "rate limit"),
        (lambda: Tracker(2 * MEASURED, APPLIED, REFERENCE, 1), "made by input"),
        (lambda: Tracker(MEASURED, tt.input("u", 2, low=0, high=1), REFERENCE, 1), "as many measured"),
    ]:
        with pytest.raises(tt.InputError, match=message):
            make()
