"""The full longitudinal motion of an F-16, with its engine, the atmosphere and turbulence.

Angles are in degrees, rates in degrees per second, and the rest in SI units. A positive elevator pitches the nose down.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import root

from ....codegen import InputError
from ....codegen.ir.graph import Array
from . import short_period
from .short_period import CHORD, GRAVITY, MASS, PITCH_INERTIA, WING_AREA
from .turbulence import Dryden


class Signals(NamedTuple):
    """What can be measured, in the order of `truth`. The angle of attack and the speed are relative to the air."""

    alpha: float
    q: float
    elevator: float
    speed: float
    theta: float
    altitude: float
    load_factor: float  # in g, along the body's upward axis
    dynamic_pressure: float


NOISE = Signals(0.01, 0.01, 0.01, 0.1, 0.01, 1.0, 0.005, 10.0)
_DEGREE = math.pi / 180
THROTTLE_GAIN = 0.1  # of full travel for each m/s


class LongitudinalState(NamedTuple):
    speed: float
    alpha: float
    q: float
    theta: float  # not wrapped: a loop adds 360
    altitude: float
    power: float  # 0 at idle, 50 at military thrust, 100 with full afterburner
    elevator: float
    elevator_rate: float = 0.0


class Sensors:
    """Reads the named signals, with Gaussian noise."""

    def __init__(self, names: Sequence[str], noise: Mapping[str, float] | None, random: np.random.Generator) -> None:
        if unknown := [name for name in (*names, *(noise or {})) if name not in Signals._fields]:
            raise InputError(f"there is no sensor '{unknown[0]}'. Choose from {', '.join(Signals._fields)}.")
        self._indices = np.array([Signals._fields.index(name) for name in names])
        self._noise = np.array(NOISE._replace(**(noise or {})))[self._indices]
        self._random = random

    def read(self, truth: Array) -> Array:
        return np.asarray(truth[self._indices] + self._noise * self._random.standard_normal(len(self._noise)))


class F16Longitudinal:
    """A plant whose command is the elevator's. It starts in level trim, and `truth` is a row of `Signals`.

    The throttle stays where it is put, unless `hold_speed` gives a proportional autothrottle a speed to hold. With
    `fixed_path`, only the short period moves: the speed and altitude stay, and gravity acts as in level flight.
    `state`, `throttle`, `hold_speed`, `cg` and `effectiveness` may be changed between steps.
    """

    def __init__(
        self,
        *,
        speed: float = 150.0,
        altitude: float = 3000.0,
        cg: float = 0.30,
        sample_time: float = 0.02,
        sensors: Sequence[str] = ("alpha", "q", "elevator"),
        noise: Mapping[str, float] | None = None,
        turbulence: float = 0.0,
        hold_speed: float | None = None,
        fixed_path: bool = False,
        seed: int | np.random.Generator = 0,
    ) -> None:
        if not (0 < speed < math.inf and 0 < sample_time <= 0.1 and turbulence >= 0):
            raise InputError("the F-16 needs a speed above zero, a sample time up to 0.1 s and no negative turbulence.")
        self.sample_time, self.cg, self.effectiveness = sample_time, cg, 1.0
        self.hold_speed, self.fixed_path = hold_speed, fixed_path
        sensing, gusting = np.random.default_rng(seed).spawn(2)
        self._sensors = Sensors(sensors, noise, sensing)
        self._air = Dryden(turbulence, gusting)
        self._coefficients = short_period.aerodynamics().coefficients
        self._gust = (0.0, 0.0)
        self._substeps = math.ceil(sample_time / (2 * short_period.MAX_SUBSTEP) - 1e-9)
        self.state, self.throttle = self._trim(speed, altitude)

    @property
    def state(self) -> LongitudinalState:
        return self._state

    @state.setter
    def state(self, state: LongitudinalState) -> None:
        self._state, (speed, alpha, q, theta, altitude, _, elevator, _) = state, state
        airspeed, incidence, pressure, _, cz, _ = self._airflow(
            speed, alpha, q, elevator, short_period.air_density(altitude)
        )
        load_factor = -pressure * WING_AREA * cz / (MASS * GRAVITY)
        self.truth = np.array((incidence, q, elevator, airspeed, theta, altitude, load_factor, pressure))

    def measure(self) -> Array:
        return self._sensors.read(self.truth)

    def rates(self, state: LongitudinalState) -> tuple[float, ...]:
        """Time derivatives of speed, alpha, q, theta and altitude."""
        return self._rates(*state[:4], state.elevator, *_density_and_thrust(state))

    def _trim(self, speed: float, altitude: float) -> tuple[LongitudinalState, float]:
        """Steady level flight, and the throttle that keeps it."""

        def candidate(unknown: Array) -> LongitudinalState:
            alpha, elevator, power = unknown.tolist()
            return LongitudinalState(speed, alpha, 0.0, alpha, altitude, power, elevator)

        lift = MASS * GRAVITY / (0.5 * short_period.air_density(altitude) * speed**2 * WING_AREA)
        solution = root(lambda unknown: self.rates(candidate(unknown))[:3], [min(15.0 * lift, 45.0), 0.0, 30.0])
        state = candidate(solution.x)
        balanced = np.abs(solution.fun).max() < 1e-6
        if not (balanced and abs(state.elevator) <= short_period.ELEVATOR_LIMIT and 0 <= state.power <= 100):
            raise InputError(f"the F-16 cannot fly level at {speed:g} m/s and {altitude:g} m. Choose other values.")
        return state, min(state.power / 64.94, (state.power + 117.38) / 217.38)

    def step(self, command: ArrayLike) -> Array:
        """Hold an elevator command for one sample, then measure."""
        held = short_period.elevator_command(command)
        state = self._state
        throttle = self.throttle
        if self.hold_speed is not None:
            throttle += THROTTLE_GAIN * (self.hold_speed - state.speed)
        for _ in range(self._substeps):
            state = self._advance(state, held, min(max(throttle, 0.0), 1.0), self.sample_time / self._substeps)
        if self._air.intensity:
            self._gust = self._air.advance(abs(state.speed) * self.sample_time)
        self.state = state
        return self.measure()

    def _airflow(self, speed: float, alpha: float, q: float, elevator: float, density: float) -> tuple[float, ...]:
        """Airspeed, angle of attack, dynamic pressure, CX, CZ and Cm, in the present gust."""
        headwind, updraught = self._gust
        if headwind or updraught:
            alpha += math.atan2(updraught, speed + headwind) / _DEGREE
            speed = math.hypot(updraught, speed + headwind)
        q_hat = q * _DEGREE * CHORD / (2.0 * speed)
        cx, cz, cm = self._coefficients(alpha, self.effectiveness * elevator, q_hat, self.cg)
        return speed, alpha, 0.5 * density * speed * speed, cx, cz, cm

    def _rates(
        self, speed: float, alpha: float, q: float, theta: float, elevator: float, density: float, thrust: float
    ) -> tuple[float, ...]:
        _, _, pressure, cx, cz, cm = self._airflow(speed, alpha, q, elevator, density)
        force = pressure * WING_AREA
        forward, down = (force * cx + thrust) / MASS, force * cz / MASS
        sine, cosine = math.sin(alpha * _DEGREE), math.cos(alpha * _DEGREE)
        path = 0.0 if self.fixed_path else (theta - alpha) * _DEGREE
        climb = math.sin(path)
        return (
            forward * cosine + down * sine - GRAVITY * climb,
            q + (down * cosine - forward * sine + GRAVITY * math.cos(path)) / (speed * _DEGREE),
            force * CHORD * cm / (PITCH_INERTIA * _DEGREE),
            q,
            speed * climb,
        )

    def _advance(self, state: LongitudinalState, command: float, throttle: float, span: float) -> LongitudinalState:
        """Two steps of the actuator inside one third-order step of the slower airframe, all in plain floats."""
        speed, alpha, q, theta, altitude, power, first, rate = state
        half = span / 2
        density, thrust = _density_and_thrust(state)
        _, middle, rate = short_period.move_elevator(first, rate, command, half)
        _, last, rate = short_period.move_elevator(middle, rate, command, half)
        v1, a1, q1, t1, h1 = self._rates(speed, alpha, q, theta, first, density, thrust)
        v2, a2, q2, t2, h2 = self._rates(
            speed + half * v1, alpha + half * a1, q + half * q1, theta + half * t1, middle, density, thrust
        )
        v3, a3, q3, t3, h3 = self._rates(
            speed + span * (2 * v2 - v1),
            alpha + span * (2 * a2 - a1),
            q + span * (2 * q2 - q1),
            theta + span * (2 * t2 - t1),
            last,
            density,
            thrust,
        )
        sixth = span / 6
        alpha += sixth * (a1 + 4 * a2 + a3)
        q += sixth * (q1 + 4 * q2 + q3)
        if self.fixed_path:
            return LongitudinalState(speed, alpha, q, alpha, altitude, power, last, rate)
        speed += sixth * (v1 + 4 * v2 + v3)
        theta += sixth * (t1 + 4 * t2 + t3)
        altitude += sixth * (h1 + 4 * h2 + h3)
        power += span * _power_rate(power, throttle)
        return LongitudinalState(speed, alpha, q, theta, altitude, power, last, rate)


def _density_and_thrust(state: LongitudinalState) -> tuple[float, float]:
    mach = state.speed / short_period.speed_of_sound(state.altitude)
    return short_period.air_density(state.altitude), short_period.thrust(state.power, mach, state.altitude)


def _power_rate(power: float, throttle: float) -> float:
    """The engine's lag. It aims past the afterburner's threshold to cross it, and spools slowly below it."""
    wanted = max(64.94 * throttle, 217.38 * throttle - 117.38)
    if power >= 50.0:
        return 5.0 * ((wanted if wanted >= 50.0 else 40.0) - power)
    gap = (wanted if wanted < 50.0 else 60.0) - power
    return min(max(1.9 - 0.036 * gap, 0.1), 1.0) * gap
