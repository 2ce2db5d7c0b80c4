import numpy as np
import pytest
from scipy.signal import lfilter

import trimtab.codegen as tt
from trimtab.blocks import PlantModel
from trimtab.blocks.control.goals import Goals, physical, scaled
from trimtab.blocks.control.incremental import IncrementalLaw, Lags, Memory, Terms
from trimtab.blocks.control.incremental_program import incremental_program
from trimtab.pipeline import compile_model
from trimtab.runtime.runners import ReferenceRunner

PID = Lags((1, 0.4), (), (1,), (1,))
LINEAR = Lags((1, 0.4, 0.2, 0.08), (1, 0.4, 0.2, 0.08), (1, 0.43, 0.2), (1, 0.43, 0.2))


def goals_for(outputs=1, commands=1, disturbances=0, **settings):
    u = tt.input("u", commands, low=0, high=100)
    d = [tt.input("d", disturbances, low=-5, high=15)] if disturbances else []
    y = tt.state("level", outputs, initial=50, low=20, high=80)
    pushed = 0.1 * tt.sum(tt.concatenate([u, *d]))
    model = tt.program([u, *d], {tt.output("y", outputs, low=20, high=80): y}, {y: 0.9 * y + pushed})
    return Goals(PlantModel(model, commands="u", sample_time=0.5), **settings)


def random_law(goals, lags, units=0, size=1.0):
    random, count = np.random.default_rng(0), goals.plant.commands.size
    terms = Terms(goals, lags, np.linalg.qr(random.normal(size=(count, count)))[0][len(goals.tracked) :])
    return IncrementalLaw(
        terms,
        size * random.normal(0, 0.3, (count, terms.size)),
        0.8,
        size * random.normal(0, 0.3, (units, count, len(terms.scheduled))),
        random.normal(size=(units, len(terms.conditions) + 1)),
    )


def program_of(law):
    return incremental_program(law, lambda condition: np.full((len(law.gains), condition.size), 0.3) @ condition)


@pytest.mark.parametrize(
    ("lags", "units", "shape"),
    [
        (PID, 0, {}),
        (LINEAR, 3, {"rates": {"u": 20}}),
        (LINEAR, 3, {"outputs": 3, "commands": 3, "disturbances": 1, "track": ["y[0]", "y[2]"]}),
    ],
)
def test_the_program_computes_what_was_trained(lags, units, shape):
    goals = goals_for(**shape)
    law, random = random_law(goals, lags, units, size=3), np.random.default_rng(1)
    counts, tracked = [len(span) for span in law.terms.spans], goals.tracked
    sizes = [counts[0], *counts[2:], counts[1], counts[1], len(law.terms.rates)]
    given = tt.input("given", sum(sizes), low=-99, high=99)
    parts = [given[span] for span in np.split(np.arange(given.size), np.cumsum(sizes)[:-1])]
    advance = tt.evaluator([given], tt.join(law.advance(*parts[:3], Memory(*parts[3:]))))

    runner, memory, limited = ReferenceRunner(program_of(law)), None, 0
    for sample in range(120):
        y, applied, r, d = (random.uniform(-1, 1, count) for count in counts)
        row = goals.step_inputs(y, r, d)
        if memory is None:
            held = np.full(counts[1], 0.3 * (y[tracked].sum() + d.sum()))
            memory = np.r_[held, 0 * held, np.r_[y, held, y[tracked], d][law.terms.origins]]
        elif 40 <= sample < 50:
            memory = np.r_[applied, 0 * applied, advance(np.r_[y, y[tracked], d, memory])[2 * counts[1] :]]
            runner.call("manual", np.r_[row, physical(applied, goals.commands)])
            continue
        else:
            memory = advance(np.r_[y, r, d, memory])
        limited += np.abs(memory[counts[1] : 2 * counts[1]]).max() > 0.01
        np.testing.assert_allclose(scaled(runner.step(row), goals.commands), memory[: counts[1]], atol=1e-9)
    assert limited > 5


def test_without_limits_it_is_the_textbook_pid():
    goals, (kp, ki, kd, rate) = goals_for(), (0.5, 0.02, 1.5, 0.4)
    # The change of the filtered derivative is rate (change - rate gap).
    gains = np.array([[ki, -kp - kd * rate, kd * rate**2, 0]])
    law = IncrementalLaw(Terms(goals, PID, np.zeros((0, 1))), gains, 0.4, np.zeros((0, 1, 4)), np.zeros((0, 3)))
    y = np.r_[0, np.random.default_rng(0).uniform(-0.2, 0.2, 60)]
    pid = kp * y + ki * y.cumsum() + kd * lfilter([rate, -rate], [1, rate - 1], y)
    commands = ReferenceRunner(program_of(law)).step(np.c_[physical(y, goals.output_scale), 50 + 0 * y])
    np.testing.assert_allclose(scaled(commands[:, 0], goals.commands), -pid, atol=1e-9)


@pytest.mark.slow
def test_rounding_leaves_little_offset_in_the_slowest_loop():
    """In open loop, a bias in the moves would ramp the command as this much error does.

    The integral time of 3,000 samples is longer than a design's longest episode.
    """
    integral_gain, count = 1e-4, 1_000_000
    law = random_law(goals_for(), Lags((1, 0.002), (), (1,), (1,)))
    law.gains[:] = integral_gain, -0.3, 3e-4, 0.05
    build, noise = compile_model(program_of(law)), np.random.default_rng(0).normal(0, 0.02, 5000)
    for deviation, error in (0, 0), (1, 0), (0, 0.003):
        measured = 33.3 - 30 * error + deviation * np.resize(np.r_[noise, -noise], count)
        commands = build.host().step(np.c_[measured, np.full(count, 33.3)])[:, 0] / 50
        ramp = (commands[-10_000:].mean() - commands[10_000:20_000].mean()) / (count - 20_000)
        assert ramp / integral_gain == pytest.approx(error, abs=4e-4)
