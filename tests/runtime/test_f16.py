import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.interpolate import RectBivariateSpline
from support import rms

from trimtab.codegen import InputError
from trimtab.runtime.plants.f16 import tables
from trimtab.runtime.plants.f16.short_period import F16, aerodynamics


@pytest.mark.parametrize(
    ("q", "elevator", "expected"),
    [
        (0, 0, (-0.004, -0.416, -0.005)),
        (0.98, 0, (0.02077570666667, -0.99656506666667, -0.10225389333333)),
        (-0.98, 0, (-0.02877570666667, 0.16456506666667, 0.09225389333333)),
        (0, 12.92, (-0.02860333333333, -0.514192, -0.13206)),
        (0, -12.92, (-0.02422, -0.317808, 0.11659333333333)),
    ],
)
def test_coefficients_match_the_nesc_check_cases(q, elevator, expected):
    q_hat = q * 11.32 / (2 * 300)
    assert aerodynamics().coefficients(5, elevator, q_hat, 0.35) == pytest.approx(expected, abs=1e-12)


def test_linearisation_matches_stevens_and_lewis():
    plant = F16(speed=502 * 0.3048, altitude=0, cg=0.35)
    a, b = plant.linearize(plant.state)
    # Theirs includes thrust, which adds 0.007 to the first entry.
    np.testing.assert_allclose(a, [[-1.01887, 0.90506], [0.82225, -1.07741]], rtol=0.008)
    np.testing.assert_allclose(np.radians(b.ravel()), [-0.00215, -0.17555], rtol=0.008)


def test_spline_tables_match_scipy():
    spline = RectBivariateSpline(tables.ALPHA, tables.ELEVATOR, tables.CM)
    for alpha, elevator in np.random.default_rng(0).uniform([-10, -24], [45, 24], (50, 2)):
        moment = aerodynamics("spline").coefficients(alpha, elevator, 0, 0.35)[2]
        assert moment == pytest.approx(spline.ev(alpha, elevator), abs=1e-5)


@pytest.mark.parametrize("alpha", [None, 1.0, 12.0, 20.0])
def test_trim_holds(alpha):
    plant = F16()
    trim = plant.reset(alpha)
    _, truth = plant.fly(np.full(200, trim.elevator))
    np.testing.assert_allclose(truth[-1], [alpha or 3.7769, trim.q], atol=1e-4)


def test_an_impossible_trim_is_refused():
    plant = F16()
    plant.effectiveness = 0.05
    with pytest.raises(InputError, match="cannot hold"):
        plant.trim(20)


def test_step_response_matches_an_adaptive_integrator():
    plant = F16(interpolation="spline")
    start, command = plant.state, plant.state.elevator - 2

    def slope(_, x):
        return [*plant.rates(*x[:3]), x[3], (command - x[2] - 2 * 0.707 * 0.03 * x[3]) / 0.03**2]

    expected = solve_ivp(slope, (0, 2), start, t_eval=np.arange(100) * 0.02, rtol=1e-9, atol=1e-9).y[:2].T
    np.testing.assert_allclose(plant.fly(np.full(100, command))[1], expected, atol=2e-4)


def test_actuator_keeps_its_position_and_rate_limits():
    plant = F16()
    positions = []
    for _ in range(40):
        plant.step(90)
        positions.append(plant.state.elevator)
    assert max(positions) == 25
    assert np.diff(positions).max() / 0.02 == pytest.approx(60)


def test_lost_effect_scales_the_control_derivative():
    plant = F16()
    healthy = plant.linearize(plant.state)[1]
    plant.effectiveness = 0.6
    np.testing.assert_allclose(plant.linearize(plant.state)[1], 0.6 * healthy, rtol=1e-6)


def test_noise_is_seeded_and_of_the_stated_size():
    commands = np.full(2000, -2.0)
    measured, truth = F16(seed=1).fly(commands)
    np.testing.assert_allclose(rms(measured - truth, axis=0), 0.01, rtol=4 / math.sqrt(4000))
    np.testing.assert_array_equal(measured, F16(seed=1).fly(commands)[0])
    assert not np.array_equal(measured, F16(seed=2).fly(commands)[0])
