"""Logs that cannot tell are refused with an experiment that would; ordinary ones pass."""

import shlex

import numpy as np
import pytest
from scipy.signal import chirp, lfilter
from typer.testing import CliRunner

from trimtab.cli import app
from trimtab.codegen import InputError
from trimtab.runtime.logs.log import Log, read_log
from trimtab.train import fit, random_steps
from trimtab.train.identification.dataset import gather
from trimtab.train.identification.informativity import require_informative

ROWS = 1000
TIME = np.arange(ROWS)
REST = np.zeros(ROWS)
STEPS = random_steps(ROWS, 1, (30, 90), channels=2)
NOISE = np.random.default_rng(1).normal(size=(ROWS, 2))


def regulated(
    kp=2.0, ki=0.2, kd=0.0, *, limit=np.inf, relay=None, delay=0, every=1, goal=REST, dither=REST, start=0.0, seed=0
):
    """A lag of unit gain under a wandering load. Gives its input and its measured output."""
    random = np.random.default_rng(seed)
    load = lfilter([0.1], [1, -0.98], random.normal(size=len(goal)))
    inputs, measured = np.zeros(len(goal)), random.normal(0, 0.02, len(goal))
    state, integral, slope, command, last = start, 0.0, 0.0, 2.0, start
    for k in range(len(goal)):
        measured[k] += state
        sensed = measured[max(k - delay, 0)]
        error = goal[k] - sensed
        if relay is not None:
            command = 2 * np.sign(error) if abs(error) > relay else command
        elif k % every == 0:
            slope, last = 0.6 * slope + 0.4 * (sensed - last), sensed
            wanted = kp * error + integral - kd * slope + dither[k]
            command = min(max(wanted, -limit), limit)
            integral += ki * error * (command == wanted)
        inputs[k] = command
        state += 0.1 * (command + load[k] - state)
    return 40 + inputs, 180 + measured


def open_loop(inputs, noise=0.01, numerator=(0, 0.1)):
    return inputs, lfilter(numerator, [1, -0.9], np.reshape(inputs, (ROWS, -1)).sum(axis=1)) + noise * NOISE[:, 0]


def side_by_side(*loops):
    return tuple(map(np.column_stack, zip(*loops, strict=True)))


def as_log(inputs, outputs, decimals=12):
    columns = {"time [s]": 0.5 * np.arange(len(inputs))}
    for letter, signals in ("u", inputs), ("y", outputs):
        columns |= {f"{letter}{k}": x.round(decimals) for k, x in enumerate(signals.reshape(len(signals), -1).T)}
    return Log.from_columns(columns)


def checked(*logs):
    inputs, outputs = ([name for name in logs[0].names if name[0] == letter] for letter in "uy")
    return require_informative(gather(logs, inputs, outputs))


def proposed(log, folder):
    """The refusal, and the experiment that its command writes."""
    with pytest.raises(InputError) as refusal:
        checked(log)
    program, *words = shlex.split(str(refusal.value).splitlines()[-1])
    words[words.index("-o") + 1] = str(folder / "plan.csv")
    assert program == "trimtab" and CliRunner().invoke(app, words).exit_code == 0
    return str(refusal.value), read_log(folder / "plan.csv")


@pytest.mark.parametrize("decimals", [12, 3, 2])
@pytest.mark.parametrize(
    "law",
    [
        {"ki": 0},
        {},
        {"kd": 3},
        {"kd": 3, "limit": 0.6},
        {"kp": 0.6, "ki": 0.05, "delay": 7},
        {"every": 3},
        {"start": -3},
    ],
    ids=str,
)
def test_a_controller_that_holds_one_set_point_is_refused(law, decimals):
    with pytest.raises(InputError, match="'u0' is only a function of 'y0'"):
        checked(as_log(*regulated(**law), decimals))


def test_rounding_that_is_coarser_than_the_noise_does_not_hide_a_controller():
    inputs, outputs = regulated()
    with pytest.raises(InputError, match="only a function"):
        checked(as_log(inputs, outputs.round(1), 2))


def test_each_of_several_loops_is_named_and_an_excited_one_is_not():
    loops = side_by_side(regulated(), regulated(seed=1, goal=STEPS[:, 0]), regulated(ki=0, seed=2))
    with pytest.raises(InputError, match="'u0' is only a function of 'y0', and 'u2' is only a function of 'y2', as"):
        checked(as_log(*loops, 3))


def test_the_proposed_dither_makes_the_log_tell_the_gain(tmp_path):
    message, plan = proposed(as_log(*regulated(), 3), tmp_path)
    assert "add these steps to the controller's command" in message and "y0 = 180" in message
    dither = plan.values[:, 1]
    inputs, outputs = regulated(goal=0 * dither, dither=dither)
    checked(as_log(inputs, outputs, 3))
    du, dy = np.diff(inputs), np.diff(outputs)
    assert np.diff(dither)[:-1] @ dy[1:] / (np.diff(dither)[:-1] @ du[:-1]) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("law", [{"relay": 0}, {"relay": 0.3}, {"relay": 0.2, "delay": 4}], ids=str)
def test_an_on_off_controller_is_refused_until_its_set_point_moves(law, tmp_path):
    message, plan = proposed(as_log(*regulated(**law), 2), tmp_path)
    assert "only switched by 'y0'" in message and "add these steps to the set point" in message
    checked(as_log(*regulated(**law, goal=plan.values[:, 1]), 2))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.sin(0.3 * TIME), "one frequency, 0.0955 Hz"),
        (np.sin(0.3 * TIME) + 0.01 * NOISE[:, 1], "one frequency"),
        (np.sin(0.05 * np.maximum(TIME - 100, 0)), "one frequency"),
        (np.sin(0.3 * TIME) + 0.4 * np.cos(0.041 * TIME), "2 frequencies"),
        (STEPS[:, :1] * [1, -2], "'u1' moves only together with 'u0'"),
        (np.column_stack([STEPS, STEPS.sum(axis=1)]), "'u2' moves only together with 'u0' and 'u1'"),
    ],
)
def test_a_poor_experiment_is_refused_with_one_of_its_own_range_and_rate(inputs, cause, tmp_path):
    log = as_log(*open_loop(inputs - 500), 3)
    message, plan = proposed(log, tmp_path)
    assert cause in message and plan.values[1, 0] == 0.5
    old, new = log.select(plan.names[1:]), plan.values[:, 1:]
    for extreme in np.min, np.max:
        assert np.all(np.abs(extreme(new, axis=0) - extreme(old, axis=0)) < 0.1 * np.ptp(old, axis=0))
    checked(as_log(*open_loop(new[:ROWS])))


def test_fit_refuses_before_it_trains_and_quotes_names_for_the_shell():
    name = "-a, b's $x"
    log = Log.from_columns(dict(zip([name, "y"], open_loop(np.sin(0.3 * TIME)), strict=True)))
    with pytest.raises(InputError, match="one frequency") as refusal:
        fit(log, [1], [2], progress=lambda *_: pytest.fail("it trained"))
    assert f'"{name}"' in shlex.split(str(refusal.value).splitlines()[-1])


EXPERIMENTS = {
    "one step": 1.0 * (TIME >= 10),
    "steps": STEPS[:, 0],
    "binary": np.sign(random_steps(ROWS, 1, (60, 120))[:, 0]),
    "square": 1.0 * (TIME % 73.3 < 30),
    "stairs": np.abs(TIME // 20 % 20 - 10.0),
    "white": NOISE[:, 1],
    "coloured": lfilter([1], [1, -0.9], NOISE[:, 1]),
    "three sines": np.sin(0.02 * TIME) + np.sin(0.11 * TIME) + np.sin(0.37 * TIME),
    "chirp": chirp(TIME, 0.001, ROWS, 0.1),
    "one pulse apart": STEPS[:, :1] + np.outer(abs(TIME - 500) < 2, [0, 0.1]),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_open_loop_experiments_pass_with_or_without_noise_or_delay(name):
    for noise, numerator, decimals in (0.01, (0, 0.1), 2), (0, (0, 0.1), 12), (0, (0.1,), 12), (0, (0.1,), 3):
        assert not checked(as_log(*open_loop(EXPERIMENTS[name], noise, numerator), decimals)).notes


@pytest.mark.parametrize("law", [{"ki": 0}, {}, {"kd": 3, "limit": 2}], ids=str)
@pytest.mark.parametrize(
    "excitation",
    [
        {"goal": STEPS[:, 0]},
        {"goal": 1.0 * (TIME >= 4)},
        {"goal": 1.0 * (TIME >= 900)},
        {"goal": EXPERIMENTS["three sines"] / 3},
        {"dither": 0.05 * NOISE[:, 1]},
        {"goal": 1.0 * (np.arange(9000) > 8000), "dither": np.zeros(9000)},
    ],
)
def test_closed_loop_experiments_pass(law, excitation):
    assert not checked(as_log(*regulated(**law, **excitation), 2)).notes


def test_a_long_start_up_at_full_power_is_a_step_test():
    assert len(checked(as_log(*regulated(limit=2, start=-30), 2))) == ROWS


def test_sines_count_across_logs_and_beside_a_richer_input():
    assert len(checked(*(as_log(*open_loop(np.sin(rate * TIME))) for rate in (0.03, 0.1, 0.4))).records) == 3
    (note,) = checked(as_log(*open_loop(np.column_stack([STEPS[:, 0], np.sin(0.02 * TIME)])))).notes
    assert "'u1' holds only one frequency" in note
