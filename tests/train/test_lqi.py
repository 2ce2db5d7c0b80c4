from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import trimtab.codegen as tt
from trimtab.blocks.control.lqi import ScheduledLqi
from trimtab.blocks.control.reference_model import ReferenceModel
from trimtab.examples.f16 import common
from trimtab.pipeline import compile_model
from trimtab.runtime import F16, closed_loop
from trimtab.runtime.plants.f16 import short_period
from trimtab.runtime.plants.f16.longitudinal import F16Longitudinal
from trimtab.train.design.lqi import design_lqi, lqi_margins

REFERENCE = ReferenceModel(3.0, 0.8, 0.02)
UNSTABLE = [[-1.0, 0.9], [2.0, -1.0]], [0.0, -8.0]


def test_the_reference_model_matches_scipy():
    expected = signal.step(([9], [1, 4.8, 9]), T=0.02 * np.arange(100))[1]
    np.testing.assert_allclose(REFERENCE.response(np.full(100, 3.0), start=2), 2 + expected, atol=1e-9)


@pytest.mark.parametrize("actuator", [short_period.ACTUATOR, ([1], [1])])
def test_the_margins_are_where_the_loop_turns_unstable(actuator):
    law = design_lqi(*UNSTABLE, REFERENCE, actuator=actuator, rate_weight=0.5)
    assert law.margins.gain >= 6
    assert 45 <= law.margins.phase < 46

    def stable(decibels=0.0, delay=1):
        scale = 10 ** (decibels / 20)
        scaled = replace(law, feedback=scale * law.feedback, integral=scale * law.integral)
        return lqi_margins(scaled, *UNSTABLE, actuator=actuator, delay=delay).phase > 0

    assert stable(law.margins.gain - 0.1) and stable(0.1 - law.margins.gain)
    assert not (stable(law.margins.gain + 0.1) and stable(-0.1 - law.margins.gain))
    spare = int(np.radians(law.margins.phase) / law.margins.crossover / 0.02)
    assert stable(delay=1 + spare) and not stable(delay=2 + spare)


@pytest.mark.parametrize(
    ("plant", "options", "message"),
    [
        (UNSTABLE, {"delay": 30}, "no weight on effort"),
        (([[-1, 0], [0, -1]], [0, 1]), {}, "no steady command"),
        (([[-1]], [0, 1]), {}, "n x n"),
    ],
)
def test_impossible_designs_are_refused(plant, options, message):
    with pytest.raises(tt.InputError, match=message):
        design_lqi(*plant, REFERENCE, **options)


def test_the_f16_schedule_keeps_its_margins_at_its_knots_and_nearly_between():
    schedule = common.baseline()
    assert all(design.margins.gain >= 6 and design.margins.phase >= 45 for design in schedule.designs)
    for k, (first, second) in enumerate(zip(schedule.designs, schedule.designs[1:], strict=False)):
        aircraft = F16(speed=np.sqrt((schedule.knots[k] + schedule.knots[k + 1]) / short_period.air_density(3000)))
        feedback, integral = (first.feedback + second.feedback) / 2, (first.integral + second.integral) / 2
        halfway = replace(first, feedback=feedback, integral=integral)
        margins = lqi_margins(halfway, *aircraft.linearize(aircraft.trim(6)), actuator=short_period.ACTUATOR)
        assert margins.gain >= 6 and margins.phase >= 44


def test_the_generated_c_follows_the_reference_at_any_speed():
    runner = compile_model(common.baseline().program(*common.baseline_inputs()), target="generic").host()
    goals = np.repeat([7.0, 4.0], 200)
    for speed in 120, 180, 240:
        aircraft = F16Longitudinal(speed=speed, sensors=("alpha", "q", "dynamic_pressure"), fixed_path=True)
        start = aircraft.state
        runner.reset()
        trace = closed_loop(aircraft, lambda k, row: runner.step([*row, goals[k]]), 400, first_command=start.elevator)
        np.testing.assert_allclose(trace.outputs[:, 1], REFERENCE.response(goals, start.alpha), atol=0.05)
        assert common.rms(trace.truth[:, 0] - trace.outputs[:, 1]) < 0.12


def test_the_integral_stops_while_the_command_is_at_its_limit():
    schedule = ScheduledLqi([0], [design_lqi([[-1]], [1], REFERENCE)], -1, 1)
    state, condition, goal = tt.input("x", 1, low=-5, high=5), *(tt.input(name, low=-5, high=5) for name in "cg")
    runner = compile_model(schedule.program(state, condition, goal), target="generic", precision="float32").host()
    assert runner.step([[0, 0, 4]] * 500)[-1, 0] == 1
    assert runner.step([[0, 0, -0.5]] * 150)[-1, 0] < 0
