"""Wild values are left out and named; real steps, pulses and transients never are."""

import numpy as np
import pytest
from scipy.signal import lfilter

from trimtab.runtime.logs.alignment import align
from trimtab.runtime.logs.log import Log

ROWS = 1500


def steps(rng, hold=20):
    return np.repeat(rng.uniform(0, 100, ROWS // hold), hold)


def pulses(rng, count, size):
    return np.bincount(rng.choice(np.arange(40, ROWS - 80, 40), count, replace=False), minlength=ROWS) * size


def plant(rng, u, pole=0.9, delay=1, noise=0.1):
    return 20 + lfilter([0] * delay + [1 - pole], [1, -pole], u) + rng.normal(0, noise, ROWS)


def driven(u, **settings):
    return lambda rng: (command := u(rng), plant(rng, command, **settings))


def closed_loop(law, limit=np.inf, pole=0.95, noise=0.01, glitches=()):
    """The log holds the command as it was before the actuator limited it."""

    def run(rng):
        state, previous, rows = 0.0, 0.0, []
        for k, wanted in enumerate(steps(rng, 150) / 10):
            measured = 850.0 if k in glitches else rng.normal(state, noise)
            command = law(wanted - measured, previous)
            rows.append((command, measured))
            state, previous = pole * state + (1 - pole) * np.clip(command, -limit, limit), wanted - measured
        return np.transpose(rows)

    return run


def kicking(error, previous):
    return error + 12 * (error - previous)


def quantised(rng, quantum):
    u = steps(rng)
    return u, quantum * np.round(plant(rng, u, noise=quantum / 6) / quantum)


def knocked(rng, pole, size):
    u = steps(rng)
    return u, plant(rng, u) + lfilter([1], np.poly(pole).real, pulses(rng, 3, size))


def static(rng, u):
    return u, 2 * u + rng.normal(0, 0.1, ROWS)


REAL = {
    "steps": driven(steps),
    "steps of a fast plant": driven(steps, pole=0.0, noise=0),
    "PRBS": driven(lambda rng: 100.0 * rng.integers(0, 2, ROWS), pole=0.1),
    "white noise": driven(lambda rng: rng.normal(0, 30, ROWS)),
    "white noise, long dead time": driven(lambda rng: rng.normal(0, 30, ROWS), delay=60),
    "heavy tails": driven(lambda rng: 5 * rng.standard_t(1.5, ROWS), pole=0.3),
    "pulses alone": driven(lambda rng: pulses(rng, 10, 100.0)),
    "pulses alone, through a fast plant": driven(lambda rng: pulses(rng, 10, 100.0), pole=0.0),
    "one pulse": driven(lambda rng: pulses(rng, 1, 100.0), pole=0.0),
    "measured pulses, delayed": driven(lambda rng: rng.normal(pulses(rng, 5, 100.0), 0.01), pole=0.0, delay=50),
    "measured pulses, a slow plant": driven(lambda rng: rng.normal(pulses(rng, 5, 100.0), 0.01), pole=0.998),
    "pulses among steps": driven(lambda rng: steps(rng) / 2 + pulses(rng, 5, 50.0), pole=0.0),
    "a large pulse among steps": driven(lambda rng: steps(rng) + pulses(rng, 1, 2000.0)),
    "a large pulse, a slow plant": driven(lambda rng: steps(rng) + pulses(rng, 2, 500.0), pole=0.995, noise=0.5),
    "a large pulse, a fast plant": driven(lambda rng: steps(rng) + pulses(rng, 2, 2000.0), pole=0.0, delay=12),
    "one large step": driven(lambda rng: np.where(np.arange(ROWS) // 30 == 20, 5000, steps(rng)), pole=0.0),
    "pulses through a gain": lambda rng: static(rng, steps(rng) + pulses(rng, 3, 500.0)),
    "bang-bang": closed_loop(lambda error, _: 20.0 * (error > 0), noise=0.1),
    "derivative kicks": closed_loop(kicking),
    "kicks that saturate": closed_loop(kicking, limit=15),
    "kicks lost in noise": closed_loop(kicking, pole=0.999, noise=0.05),
    "a coarse sensor": lambda rng: quantised(rng, 5.0),
    "a sensor of three levels": lambda rng: quantised(rng, 50.0),
    "knocks that die fast": lambda rng: knocked(rng, [0.3], 60.0),
    "large knocks": lambda rng: knocked(rng, [0.5], 600.0),
    "knocks that ring": lambda rng: knocked(rng, [0.7j, -0.7j], 200.0),
}


def left_out(u, y, **options):
    table = align(Log.from_columns({"u": u, "y": y}), ["u"], ["y"], **options)
    return [np.flatnonzero(changed).tolist() for changed in np.not_equal(table.values.T, [u, y])], table.notes


@pytest.mark.parametrize("kind", REAL)
def test_nothing_real_is_left_out(kind):
    assert left_out(*REAL[kind](np.random.default_rng(0))) == ([[], []], ())


SPOILED = [
    ("steps", 1, [700], 850),
    ("steps", 1, [0, 333, 1499], -127),
    ("steps", 1, [700, 701, 704], [-9999, 850, 3e38]),
    ("steps", 1, list(range(700, 730)), -127),
    ("steps", 1, list(range(17, ROWS, 37)), 0),
    ("steps", 0, [700], 65535),
    ("steps", 0, [0, 710, 711, 1499], -9999),
    ("steps", 0, [710], 1000),
    ("steps", 0, list(range(700, 710)), 65535),
    ("steps", 0, [710], 400),
    ("PRBS", 0, [700], 65535),
    ("PRBS", 1, [700], -127),
    ("white noise, long dead time", 0, [700, 1490], 65535),
    ("a large pulse, a slow plant", 1, list(range(0, ROWS, 50)), 65535),
    ("PRBS", 1, [700], 850),
    ("white noise", 0, [700], 9999),
    ("a coarse sensor", 1, [700], -127),
    ("pulses alone", 1, [700], -127),
    ("pulses alone", 0, [700], 65535),
    ("a large pulse, a slow plant", 0, [1450], 65535),
    ("derivative kicks", 0, [700], 65535),
    ("derivative kicks", 1, [700], -127),
    ("bang-bang", 0, [700], 65535),
]


def spoiled(rng, kind, column, rows, value):
    signals = np.array(REAL[kind](rng))
    signals[column, rows] = value
    return signals


@pytest.mark.parametrize(("kind", "column", "rows", "value"), SPOILED)
def test_wild_values_are_left_out_and_named(kind, column, rows, value):
    found, (note,) = left_out(*spoiled(np.random.default_rng(0), kind, column, rows, value))
    assert (found[column], found[1 - column]) == (rows, [])
    assert note.startswith(f"'{'uy'[column]}' of 'log' is wild") and f" {rows[0] + 1}," in note


@pytest.mark.parametrize("hold", [1, 5, 50])
def test_wild_values_do_not_vouch_for_one_another(hold):
    rng = np.random.default_rng(0)
    u = steps(rng, hold)
    y = plant(rng, u, pole=0.99, delay=20)
    of_u, of_y = np.sort(rng.choice(ROWS, (2, 50), replace=False))
    u[of_u], y[of_y] = 65535, -127
    assert left_out(u, y)[0] == [of_u.tolist(), of_y.tolist()]


@pytest.mark.parametrize(("kind", "records"), [("steps", 1), ("PRBS", 3)])
def test_the_record_is_split_only_where_the_neighbours_cannot_stand_in(kind, records):
    clean = np.array(REAL[kind](np.random.default_rng(0)))
    u, y = spoiled(np.random.default_rng(0), kind, [0, 1], [710, 915], 65535)
    table = align(Log.from_columns({"u": u, "y": y}), ["u"], ["y"])
    assert len(table.records) == records
    assert np.nanmax(np.abs(table.values - clean.T) / np.ptp(clean, axis=1)) < 0.05


def test_a_garbled_row_is_left_out_whole():
    assert left_out(*spoiled(np.random.default_rng(0), "steps", slice(None), 700, 65535))[0] == [[700], [700]]


def test_a_glitch_is_left_out_but_not_the_controllers_answer_to_it():
    law = closed_loop(lambda error, _: np.clip(3 * error, -40, 40), glitches=[700])
    assert left_out(*law(np.random.default_rng(0)))[0] == [[], [700]]


def test_a_wild_value_is_not_smeared_by_resampling():
    u, y = spoiled(np.random.default_rng(0), "steps", slice(None), 703, 65535)
    log = Log.from_columns({"time [s]": np.arange(ROWS), "u": u, "y": np.where(np.arange(ROWS) % 2, y, np.nan)})
    table = align(log, ["u"], ["y"], sample_time=10)
    assert np.nanmax(table.values) < 125 and len(table.records) == 1
    assert sum("at row 704," in note for note in table.notes) == 2
