import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.blocks.safety.supervisor import Trip, supervisor
from trimtab.pipeline import compile_model

Y, U = tt.input("y", 3, low=0, high=130), tt.input("u", 2, low=0, high=1)


@pytest.fixture(scope="module", params=["auto", "float32"])
def build(request):
    return compile_model(supervisor(Y, U, limit=95, stuck_after=3), target="cortex-m0plus", precision=request.param)


def healthy():
    rng = np.random.default_rng(0)
    return np.hstack([rng.uniform(1, 94.9, (20, 3)), rng.uniform(0, 1, (20, 2))])


@pytest.mark.parametrize(
    ("rows", "reading", "cause"),
    [
        (8, 95.01, Trip.OVER_LIMIT),
        (8, 1e9, Trip.OVER_LIMIT),
        (8, np.nan, Trip.LOST),
        (8, np.inf, Trip.LOST),
        (8, -40, Trip.LOST),
        (slice(5, 9), 50, Trip.STUCK),
    ],
)
def test_a_fault_cuts_the_commands_at_once_and_for_good(build, rows, reading, cause):
    given = healthy()
    given[rows, 1], given[15, 0] = reading, np.nan
    for runner in build.host(), build.emulated():
        outputs = runner.step(given)
        np.testing.assert_allclose(outputs[:8, :2], given[:8, 3:], atol=1e-4)
        assert np.all(outputs[8:, :2] == 0)
        assert outputs[:, 2].tolist() == [Trip.NONE] * 8 + [cause] * 12


def test_a_missing_command_is_off_for_that_sample(build):
    given = healthy()
    given[4, 3] = np.nan
    for runner in build.host(), build.reference():
        np.testing.assert_allclose(runner.step(given), np.pad(np.nan_to_num(given[:, 3:]), [(0, 0), (0, 1)]), atol=1e-4)


@pytest.mark.parametrize("settings", [{"limit": 130}, {"limit": [90, 90]}, {"limit": 90, "stuck_after": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(tt.InputError):
        supervisor(Y, U, **settings)


TEMPERATURE, HEATER = tt.input("temperature", 1, low=0, high=300), tt.input("heater", 1, low=0, high=1)


@pytest.fixture(scope="module", params=["auto", pytest.param("float32", marks=pytest.mark.slow)])
def guard(request):
    return compile_model(supervisor(TEMPERATURE, HEATER, limit=280), target="cortex-m0plus", precision=request.param)


def coarse(values):
    return np.round(np.asarray(values) * 4) / 4


def first_trip(guard, readings, commands):
    trips = guard.host().step(np.column_stack(np.broadcast_arrays(readings, commands)))[:, 1]
    assert set(trips) <= {Trip.NONE, Trip.STUCK}
    return int(np.argmax(trips > 0)) if trips.any() else None


def oven_loop(steps, set_points, dead_time=5, noise=0.0, stuck_at=np.inf):
    """Readings, commands and true temperatures of a PI loop that starts from cold, with a sensor in steps of 0.25 K."""
    rng, true, integral, rows = np.random.default_rng(0), 20.0, 0.0, []
    gain, line = min(0.02, 0.25 / dead_time), [0.0] * dead_time
    for step, set_point in enumerate(np.repeat(set_points, steps // len(set_points))):
        reading = round(4 * rng.normal(true, noise)) / 4 if step <= stuck_at else rows[-1][0]
        command = min(max(gain * (set_point - reading) + integral, 0), 1)
        integral += (command - integral) / 200
        line.append(command)
        true += (20 + 300 * line.pop(0) - true) / 200
        rows.append((reading, command, true))
    return np.transpose(rows)


@pytest.mark.parametrize("noise", [0, 0.03, 0.1, 0.15, 0.25, 0.5, 2])
def test_a_coarse_sensor_may_rest_under_commands_that_dither_and_creep(guard, noise):
    rng, time = np.random.default_rng(1), np.linspace(0, 1, 200_000)
    readings = coarse(rng.normal(180 + 0.125 * (time % 0.2 > 0.1), noise))
    readings[5000] = 240  # a spike is not noise
    assert first_trip(guard, readings, 0.5 + 0.15 * time + rng.uniform(-0.1, 0.1, len(time))) is None
    assert first_trip(guard, readings, np.arange(len(time)) % 100 < 55) is None


@pytest.mark.parametrize(("dead_time", "noise"), [(1, 0), (5, 0.05), (80, 0)])
def test_a_healthy_loop_with_a_coarse_sensor_never_trips(guard, dead_time, noise):
    readings, commands, _ = oven_loop(20_000, [180, 180.1, 60, 220], dead_time, noise)
    assert first_trip(guard, readings, commands) is None


@pytest.mark.parametrize(
    ("noise", "stuck_at", "within"), [(0, 40, 15), (0, 4990, 115), (0.1, 4990, 115), (1, 4000, 32)]
)
def test_a_coarse_sensor_that_sticks_in_a_loop_is_caught_before_the_limit(guard, noise, stuck_at, within):
    readings, commands, true = oven_loop(10_000, [180, 220], noise=noise, stuck_at=stuck_at)
    tripped = first_trip(guard, readings, commands)
    assert stuck_at < tripped <= stuck_at + within
    assert true[tripped] < 280 < true.max()


def test_a_fine_sensor_is_caught_by_its_silence_and_a_dead_one_from_the_start(guard):
    readings = np.random.default_rng(2).normal(180, 0.2, 400)
    readings[300:] = readings[300]
    assert first_trip(guard, readings, 0.5) == 310
    assert first_trip(guard, np.full(400, 20.0), 1.0) == 300
