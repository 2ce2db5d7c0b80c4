import numpy as np
import pytest
from scipy.signal import lfilter

from trimtab.codegen import InputError
from trimtab.runtime.logs.log import Log
from trimtab.train.identification.dataset import gather

RAMP = np.arange(200.0)
WAVE = np.sin(RAMP / 9) + 1e-3 * np.random.default_rng(0).standard_normal(200)


def log(**changes):
    return Log.from_columns({"time [s]": RAMP, "u [V]": np.cos(RAMP), "y": WAVE} | changes)


def test_logs_and_gaps_become_separate_records():
    holed = np.where((RAMP == 100) | (RAMP == 110), np.nan, WAVE)
    data = gather([log(), log(y=holed)], ["u"], ["y"])
    assert data.records == (slice(0, 200), slice(200, 300), slice(300, 389))
    assert "empty at rows 101, 111" in data.notes[0]
    assert "9 rows" in data.notes[1]
    assert data.delayed_inputs(np.array([201]), np.array([[5, 0]])) == data.inputs.values[200]


@pytest.mark.parametrize(
    ("logs", "outputs", "message"),
    [
        ([log(**{"u [V]": np.full(200, 3.0)})], ["y"], "'u' is constant: it is 3"),
        ([log()[:40]], ["y"], "40 usable rows"),
        ([log()], ["u"], "listed twice"),
        ([log(), log(**{"time [s]": 1000 * RAMP})], ["y"], "very different sample times"),
        ([log(), Log.from_columns({"u [mV]": RAMP, "y": WAVE})], ["y"], "is in mV, where V"),
    ],
)
def test_unusable_data_is_explained(logs, outputs, message):
    with pytest.raises(InputError, match=message):
        gather(logs, ["u"], outputs)


def test_logs_at_two_rates_are_brought_to_the_slower():
    data = gather([log(), log(**{"time [s]": 2 * RAMP})], ["u"], ["y"])
    assert (data.sample_time, len(data), len(data.notes)) == (2, 99 + 200, 1)


def test_wild_values_do_not_widen_the_ranges():
    u = np.repeat(np.random.default_rng(0).uniform(0, 100, 20), 10)
    y = lfilter([0, 0.1], [1, -0.9], u)
    data = gather([log(**{"u [V]": np.where(RAMP == 55, 65535, u), "y": np.where(RAMP == 120, -127, y)})], ["u"], ["y"])
    assert [data.inputs.seen[1], data.outputs.seen[0]] == [u.max(), 0]
    assert "(65535) at row 56" in data.notes[0] and "(-127) at row 121" in data.notes[1]


def test_a_saturating_sensor_sets_a_limit_but_a_settling_signal_does_not():
    assert gather([log(y=np.minimum(WAVE, 0.6))], ["u"], ["y"]).outputs.limits[1] == 0.6
    settling = np.round(1 - np.exp(-RAMP / 20), 3)
    assert gather([log(y=settling)], ["u"], ["y"]).outputs.limits[1] == 2
