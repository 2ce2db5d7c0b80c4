import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.blocks.supervising import Trip, supervisor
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
