import numpy as np
import pytest
from scipy.integrate import solve_ivp
from support import rms

from trimtab.codegen import InputError
from trimtab.runtime import F16
from trimtab.runtime.plants.f16 import short_period
from trimtab.runtime.plants.f16.longitudinal import F16Longitudinal, LongitudinalState, Signals
from trimtab.runtime.plants.f16.turbulence import SCALE_LENGTH, Dryden

FOOT = 0.3048


def fly(aircraft, commands):
    return np.array([(aircraft.step(command), aircraft.truth)[1] for command in commands])


# Stevens and Lewis, tables 3.6-2 and 3.6-3, at sea level: ft/s, cg, throttle, alpha, elevator.
@pytest.mark.parametrize(
    ("speed", "cg", "throttle", "alpha", "elevator"),
    [
        (130, 0.35, 0.816, 45.6, 20.1),
        (140, 0.35, 0.736, 40.3, -1.36),
        (150, 0.35, 0.619, 34.6, 0.173),
        (170, 0.35, 0.464, 27.2, 0.621),
        (200, 0.35, 0.287, 19.7, 0.723),
        (260, 0.35, 0.148, 11.6, -0.09),
        (300, 0.35, 0.122, 8.49, -0.591),
        (350, 0.35, 0.107, 5.87, -0.539),
        (400, 0.35, 0.108, 4.16, -0.591),
        (440, 0.35, 0.113, 3.19, -0.671),
        (500, 0.35, 0.137, 2.14, -0.756),
        (540, 0.35, 0.16, 1.63, -0.798),
        (600, 0.35, 0.2, 1.04, -0.846),
        (640, 0.35, 0.23, 0.742, -0.871),
        (700, 0.35, 0.282, 0.382, -0.9),
        (800, 0.35, 0.378, -0.045, -0.943),
        (502, 0.35, 0.1385, 2.1148, -0.7588),
        (502, 0.3, 0.1485, 2.2552, -1.931),
        (502, 0.38, 0.1325, 2.0306, -0.0559),
    ],
)
def test_trim_matches_the_published_table(speed, cg, throttle, alpha, elevator):
    aircraft = F16Longitudinal(speed=speed * FOOT, altitude=0, cg=cg)
    assert aircraft.throttle == pytest.approx(throttle, abs=0.001)
    assert aircraft.state.alpha == pytest.approx(alpha, rel=0.003, abs=0.006)
    # Below 150 ft/s the elevator has almost no effect left, so the rounding of the constants shows.
    assert aircraft.state.elevator == pytest.approx(elevator, abs=0.2 if speed < 150 else 0.01)


@pytest.mark.parametrize(
    ("power", "feet", "mach", "pounds"), [(42.3, 23507, 0.625, 5319.3491), (88.3, 33537, 0.895, 9298.8926)]
)
def test_thrust_matches_the_nesc_check_cases(power, feet, mach, pounds):
    assert short_period.thrust(power, mach, feet * FOOT) / 4.448222 == pytest.approx(pounds, abs=0.01)


@pytest.mark.parametrize(("altitude", "density", "sound"), [(5000, 0.73612, 320.53), (15000, 0.19367, 295.07)])
def test_the_atmosphere_is_the_standard_one(altitude, density, sound):
    assert (short_period.air_density(altitude), short_period.speed_of_sound(altitude)) == pytest.approx(
        (density, sound), rel=1e-4
    )


def test_the_short_period_matches_stevens_and_lewis():
    aircraft = F16Longitudinal(speed=502 * FOOT, altitude=0, cg=0.35)
    trim = aircraft.state
    nudged = [trim._replace(**{name: getattr(trim, name) + 1e-4}) for name in ("alpha", "q", "elevator")]
    slopes = np.transpose([aircraft.rates(state)[1:3] for state in nudged]) / 1e-4 * [1, 1, np.pi / 180]
    np.testing.assert_allclose(slopes, [[-1.01887, 0.90506, -0.00215], [0.82225, -1.07741, -0.17555]], atol=5e-4)


def test_trim_holds_at_one_g():
    aircraft = F16Longitudinal()
    start = Signals(*aircraft.truth)
    np.testing.assert_allclose(fly(aircraft, [start.elevator] * 500)[-1], start, atol=1e-4)
    assert start.load_factor == pytest.approx(np.cos(np.radians(start.theta)))


def test_a_pull_matches_an_adaptive_integrator():
    aircraft = F16Longitudinal()
    start, command = aircraft.state, aircraft.state.elevator - 2

    def slope(_, x):
        state = LongitudinalState(*x)
        return [*aircraft.rates(state), 0, x[7], (command - x[6] - 2 * 0.707 * 0.03 * x[7]) / 0.03**2]

    expected = solve_ivp(slope, (0, 5), start, rtol=1e-8, atol=1e-8).y[:, -1]
    fly(aircraft, [command] * 250)
    assert aircraft.state.speed < start.speed - 5
    np.testing.assert_allclose(aircraft.state, expected, atol=5e-3)


def test_a_fixed_path_is_the_short_period_model_with_thrust():
    aircraft, commands = F16Longitudinal(fixed_path=True), np.full(150, -4.0)
    truth = fly(aircraft, commands)
    np.testing.assert_allclose(truth[:-1, :2], F16().fly(commands)[1][1:], atol=0.06)
    assert set(truth[:, 3]) == {150}


def test_the_autothrottle_reaches_another_speed_through_the_afterburner():
    aircraft, powers = F16Longitudinal(hold_speed=180), []
    for _ in range(2000):
        aircraft.step(-2 + aircraft.state.theta - aircraft.state.alpha + 0.5 * aircraft.state.q)
        powers.append(aircraft.state.power)
    assert max(powers) > 90
    assert aircraft.state.speed == pytest.approx(180, abs=1)


def test_gusts_have_the_dryden_correlations():
    air = Dryden(2.0, seed=1)
    gusts = np.array([air.advance(SCALE_LENGTH / 20) for _ in range(100_000)])
    np.testing.assert_allclose(rms(gusts, axis=0), 2, rtol=0.03)
    np.testing.assert_allclose((gusts[20:] * gusts[:-20]).mean(axis=0) / 4, [np.exp(-1), np.exp(-1) / 2], atol=0.03)


def test_turbulence_is_seeded_and_shakes_the_aircraft():
    first, again, other = (fly(F16Longitudinal(turbulence=3, seed=seed), [-2.3] * 300) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other)[:, 6].max() > 0.1


def test_sensors_come_in_the_order_asked_for():
    aircraft = F16Longitudinal(sensors=("load_factor", "alpha"), noise={"alpha": 0.5})
    readings = np.array([aircraft.measure() for _ in range(2000)])
    np.testing.assert_allclose(readings.mean(axis=0), aircraft.truth[[6, 0]], rtol=0.01)
    np.testing.assert_allclose(readings.std(axis=0), [0.005, 0.5], rtol=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speed": 60, "altitude": 12000}, "cannot fly level"),
        ({"sensors": ["beta"]}, "no sensor"),
        ({"speed": 0}, "above"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        F16Longitudinal(**options)
