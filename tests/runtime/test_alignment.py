"""Clocks, gaps and resampling, against a first-order plant whose response is known at every instant."""

import numpy as np
import pytest
from scipy.io import savemat

from trimtab.codegen import InputError
from trimtab.runtime.logs.alignment import align
from trimtab.runtime.logs.log import Log, read_log

LEVELS = np.random.default_rng(0).uniform(0, 100, 40)
HOLD, LAG = 2.0, 1.0  # seconds
TENTHS = np.arange(600) / 10
CORNERS = 0.25  # what interpolation costs by cutting the response's corners; pairing a step late costs over 1


def command(t):
    return LEVELS[(t / HOLD + 1e-9).astype(int)]


def response(t):
    since = np.maximum(t[:, None] - HOLD * np.arange(len(LEVELS)), 0)
    return (1 - np.exp(-since / LAG)) @ np.diff(LEVELS, prepend=0)


def sampled(t, heading="time [s]", stamps=None):
    return Log.from_columns({heading: t if stamps is None else stamps, "u": command(t), "y": response(t)})


def interleaved(of_u, of_y, in_order=True):
    t = np.append(of_u, of_y)
    is_u = np.arange(len(t)) < len(of_u)
    columns = {"time [s]": t, "u": np.where(is_u, command(t), np.nan), "y": np.where(is_u, np.nan, response(t))}
    order = np.argsort(t, kind="stable") if in_order else slice(None)
    return Log.from_columns({name: values[order] for name, values in columns.items()})


def aligned(log, **options):
    return align(log, ["u"], ["y"], **options)


def plant_error(table):
    """The RMS error of the exact discrete plant, run free from the start of each record."""
    pole, errors = np.exp(-table.sample_time / LAG), []
    for record in table.records:
        state = table.values[record.start, 1]
        for u, y in table.values[record]:
            errors.append(y - state)
            state = pole * state + (1 - pole) * u
    return np.sqrt(np.mean(np.square(errors)))


def test_gaps_and_empty_cells_split_the_record_but_jitter_does_not():
    time = np.delete(np.arange(41.0), 10) * 100
    time[30] += 60
    table = align(Log.from_columns({"time [ms]": time, "y": np.where(np.arange(40) == 20, np.nan, 1.0)}), ["y"])
    assert table.records == [slice(0, 10), slice(10, 20), slice(21, 40)]
    assert table.sample_time == pytest.approx(0.1)
    assert "jumps at row 11" in table.gaps[0] and "empty at row 21" in table.gaps[1]


def test_a_wrapping_counter_is_one_record_and_a_falling_clock_is_refused():
    table = align(Log.from_columns({"millis": np.arange(60) % 10, "y": np.ones(60)}), ["y"])
    assert (table.records, "wraps" in table.notes[0]) == ([slice(0, 60)], True)
    falling = Log.from_columns({"time": -np.arange(9), "y": np.ones(9)})
    with pytest.raises(InputError, match="oldest first"):
        align(falling, ["y"])
    assert align(falling, ["y"], time="none").records == [slice(0, 9)]


@pytest.mark.parametrize(
    "stamps",
    [
        TENTHS + np.random.default_rng(0).uniform(-0.03, 0.03, 600),
        np.floor(TENTHS),
        np.floor(TENTHS / 0.0625) * 0.0625,
        np.cumsum(np.random.default_rng(0).normal(0.1, 0.005, 600)),
    ],
)
def test_rough_stamps_leave_even_rows_as_they_are(stamps):
    table = aligned(sampled(TENTHS, stamps=stamps))
    assert table.records == [slice(0, 600)] and table.sample_time == pytest.approx(0.1, rel=0.02)
    np.testing.assert_array_equal(table.values, sampled(TENTHS).select(["u", "y"]))


@pytest.mark.parametrize(
    ("heading", "per_second", "origin"),
    [
        ("TimeUS", 1e6, 13.55),
        ("time_boot_ms", 1e3, 0),
        ("timestamp_ns", 1e9, 5),
        ("Zeit (µs)", 1e6, 0),
        ("timeus", 1e6, 0),
        *(("%time", per_second, 1.7e9) for per_second in (1, 1e3, 1e6, 1e9)),
        ("Date", 1 / 86400, 45_000 * 86400),
        ("field.header.stamp", 1e9, 1.7e9),
    ],
)
def test_stamps_give_the_sample_time_and_a_row_number_does_not(heading, per_second, origin):
    t = np.delete(TENTHS, slice(250, 330))
    columns = {"Line": np.arange(len(t)), heading: (origin + t) * per_second, "u": command(t), "y": response(t)}
    table = aligned(Log.from_columns(columns))
    assert (table.sample_time, table.records) == (0.1, [slice(0, 250), slice(250, 520)])


@pytest.mark.parametrize("uptime", [0, 1500])  # the second looks like Unix time in seconds
def test_ticks_with_no_unit_name_the_doubt(uptime):
    log = sampled(TENTHS, "timestamp", 1e6 * (uptime + TENTHS))
    assert aligned(log).sample_time is None and "0.1 s if us" in aligned(log).notes[0]
    told = aligned(log, sample_time=0.1)
    assert (told.sample_time, len(told.values)) == (0.1, 600)


@pytest.mark.parametrize(("heading", "step"), [("note", 0), ("sample", 1), ("time", 1), ("time", 100)])
def test_the_sample_time_labels_rows_that_have_no_clock_in_seconds(heading, step):
    table = aligned(sampled(TENTHS, heading, step * np.arange(600)), sample_time=0.25)
    assert (table.sample_time, len(table.values)) == (0.25, 600)


def test_a_sample_time_far_below_the_logs_is_refused():
    with pytest.raises(InputError, match="--time none"):
        aligned(sampled(TENTHS), sample_time=0.001)


RANDOM = np.sort(np.append(np.random.default_rng(0).uniform(0, 60, 1200), np.arange(0, 60, HOLD)))
CHANGES = np.sort(np.append(np.arange(0, 60, HOLD), np.random.default_rng(0).uniform(0, 60, 40)))


@pytest.mark.parametrize(
    ("log", "step", "error"),
    [
        (interleaved(TENTHS, TENTHS + 0.03), 0.1, CORNERS),
        (interleaved(TENTHS, TENTHS), 0.1, 1e-6),
        (interleaved(TENTHS, TENTHS + 0.03, in_order=False), 0.1, CORNERS),
        (interleaved(np.arange(6000) / 100, TENTHS + 0.004), 0.1, 0.15),
        (interleaved(TENTHS[::10], TENTHS + 0.03), 0.1, CORNERS),
        (interleaved(TENTHS, np.arange(0, 60, 0.13)), 0.13, 0.2),
        (interleaved(CHANGES, TENTHS), 0.1, 1e-6),
        (sampled(np.append(np.arange(0, 20, 0.05), np.arange(20, 60, 0.08))), 0.08, 0.1),
        (sampled(np.append(np.arange(0, 40, 0.05), np.arange(40, 60, 0.25))), 0.05, 0.2),
        (sampled(np.append(np.arange(2000) / 100, np.arange(100, 300) / 5)), 0.2, 1e-6),
    ],
)
def test_other_clocks_and_rates_come_onto_one_grid(log, step, error):
    table = aligned(log)
    (record,) = table.records
    assert table.sample_time == pytest.approx(step) and (record.stop - record.start) * step > 59
    assert plant_error(table) < error
    assert "resampled" in table.notes[0] and "'u' (every" in table.notes[0]


def test_a_slow_sensors_repeated_readings_are_not_samples():
    stale = response(TENTHS[np.arange(600) // 5 * 5])
    table = aligned(Log.from_columns({"time [s]": TENTHS, "u": command(TENTHS), "y": stale}))
    assert table.sample_time == 0.5 and plant_error(table) < 1e-6 and "every 5 rows" in table.notes[0]
    t = np.arange(800) / 10
    assert aligned(Log.from_columns({"time [s]": t, "u": command(t), "y": 2 * command(t)})).notes == ()


def test_with_no_clock_the_sample_time_is_that_of_the_fastest_signal():
    log = Log.from_columns({"u": command(TENTHS), "y": np.where(np.arange(600) % 5, np.nan, response(TENTHS))})
    table = aligned(log, sample_time=0.1)
    assert table.sample_time == 0.5 and plant_error(table) < 1e-6


def test_uneven_steps_are_resampled():
    table = aligned(sampled(RANDOM))
    assert plant_error(table) < 0.2 and sum(r.stop - r.start for r in table.records) > 0.95 * len(table.values)


@pytest.mark.parametrize("lost", [slice(300, 301), slice(300, 380)])
@pytest.mark.parametrize("loser", [0, 1])
def test_a_gap_in_either_signal_is_not_bridged(lost, loser):
    times = [TENTHS, TENTHS + 0.03]
    times[loser] = np.delete(times[loser], lost)
    table = aligned(interleaved(*times))
    assert [r.stop - r.start for r in table.records] == [300, 600 - lost.stop]
    assert f"gap in '{'uy'[loser]}'" in table.gaps[0] and plant_error(table) < CORNERS


def test_runs_whose_clock_restarts_stay_apart():
    once = interleaved(TENTHS, TENTHS + 0.03)
    table = aligned(Log.from_columns({name: np.tile(once.column(k), 2) for k, name in enumerate(once.names)}))
    assert len(table.records) == 2 and plant_error(table) < CORNERS


@pytest.mark.parametrize("step", [0.1, 0.125, 0.1234])
def test_a_fast_log_is_resampled_without_aliasing_or_delay(step):
    t = np.delete(np.arange(30_000) / 500, [7000, *range(20_000, 21_000)])
    hum = 5 * np.sin(2 * np.pi * 50 * t + 1) + 5 * np.sin(2 * np.pi * 1.02 / step * t)
    pwm = 100.0 * (np.arange(len(t)) % 2) - 50
    log = Log.from_columns({"time [s]": t, "u": command(t) + pwm, "y": response(t) + hum})
    table = aligned(log, sample_time=step)
    assert table.sample_time == step and len(table.records) == 2  # one lost sample is no gap at this rate
    assert plant_error(table) < 0.35


@pytest.mark.parametrize("step", [0.03, 0.1, 0.17])
def test_smoothing_keeps_the_plant_between_input_and_output(step):
    assert plant_error(aligned(sampled(np.arange(6000) / 100), sample_time=step)) < 0.06


@pytest.mark.parametrize(
    "variables",
    [
        lambda a, b: {"time": a, "u": command(a), "time_slow": b[1::2], "y": response(b[1::2])},
        lambda a, b: {"t_u": a, "t_y": b, "u": command(a), "y": response(b)},
        lambda a, b: {"t1": a, "u": command(a), "t2": b, "y": response(b)},
        lambda a, b: {"p": {"y": response(b), "t": b}, "q": {"u": command(a), "t": a}},
        lambda a, b: {"T_set": 3 * a, "u": command(a), "time": a, "on_time": np.floor(a / 2), "y": response(a)},
    ],
)
def test_each_vector_finds_its_own_clock(tmp_path, variables):
    savemat(tmp_path / "log.mat", variables(TENTHS, TENTHS + 0.1))
    log = read_log(tmp_path / "log.mat")
    u, y = (next(name for name in log.names if name.rpartition(".")[2] == wanted) for wanted in "uy")
    assert plant_error(align(log, [u], [y])) < 0.2


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"time": TENTHS, "u": TENTHS, "y": TENTHS[::2]}, "'y' has 300 samples and 'u' has 600"),
        ({"t_u": TENTHS, "u": TENTHS, "t_y": 100 + TENTHS[::2], "y": TENTHS[::2]}, "share no stretch of time"),
    ],
)
def test_vectors_that_cannot_be_paired_are_refused(tmp_path, variables, message):
    savemat(tmp_path / "log.mat", variables)
    with pytest.raises(InputError, match=message):
        aligned(read_log(tmp_path / "log.mat"))
