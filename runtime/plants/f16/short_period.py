"""The short-period motion of an F-16: angle of attack and pitch rate at constant speed and height.

Angles are in degrees and rates in degrees per second. A positive elevator pitches the nose down.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import make_interp_spline
from scipy.optimize import root

from ....codegen import InputError
from . import tables

Interpolation = Literal["linear", "spline"]

MASS = 9295.44  # kg
PITCH_INERTIA = 75673.6  # kg m^2
WING_AREA = 27.87  # m^2
CHORD = 3.45  # m
REFERENCE_CG = 0.35  # fraction of the chord
GRAVITY = 9.80665  # m/s^2
ACTUATOR_TIME_CONSTANT = 0.03  # s
ACTUATOR_DAMPING = 0.707
ACTUATOR = [1.0], [ACTUATOR_TIME_CONSTANT**2, 2.0 * ACTUATOR_DAMPING * ACTUATOR_TIME_CONSTANT, 1.0]  # in s
ELEVATOR_LIMIT = 25.0  # deg
ELEVATOR_RATE_LIMIT = 60.0  # deg/s
MAX_SUBSTEP = 0.01  # s; a third of the actuator's time constant
TROPOPAUSE = 11_000.0  # m

_ACTUATOR_LAG = ACTUATOR[1][1]
_ACTUATOR_STIFFNESS = ACTUATOR_TIME_CONSTANT**-2
_SPLINE_REFINEMENT = 64  # leaves the sampled spline within 1e-5 of the exact one


class F16State(NamedTuple):
    alpha: float
    q: float
    elevator: float
    elevator_rate: float = 0.0


class Aerodynamics:
    """Table look-up. A spline is sampled on a fine grid once, so both kinds share one fast bilinear path."""

    def __init__(self, interpolation: Interpolation) -> None:
        degree, refinement = (3, _SPLINE_REFINEMENT) if interpolation == "spline" else (1, 1)

        def resample(grid: tuple[float, ...], values: ArrayLike, axis: int = 0) -> NDArray[np.float64]:
            fine = np.linspace(grid[0], grid[-1], (len(grid) - 1) * refinement + 1)
            return np.asarray(make_interp_spline(grid, values, k=degree, axis=axis)(fine))

        self._alpha_step = (tables.ALPHA[1] - tables.ALPHA[0]) / refinement
        self._elevator_step = (tables.ELEVATOR[1] - tables.ELEVATOR[0]) / refinement
        curves = np.transpose([tables.CZ, tables.CX_Q, tables.CZ_Q, tables.CM_Q])
        self._curves: list[list[float]] = resample(tables.ALPHA, curves).tolist()
        self._cx: list[list[float]] = resample(tables.ELEVATOR, resample(tables.ALPHA, tables.CX), 1).tolist()
        self._cm: list[list[float]] = resample(tables.ELEVATOR, resample(tables.ALPHA, tables.CM), 1).tolist()

    def coefficients(self, alpha: float, elevator: float, q_hat: float, cg: float) -> tuple[float, float, float]:
        """CX, CZ and Cm, where q_hat is q c / (2 V) with q in rad/s. Extrapolates linearly off the tables."""
        row, down = _cell((alpha - tables.ALPHA[0]) / self._alpha_step, len(self._cx))
        column, across = _cell((elevator - tables.ELEVATOR[0]) / self._elevator_step, len(self._cx[0]))
        first, second = self._curves[row], self._curves[row + 1]
        up = 1.0 - down
        cx = _bilinear(self._cx, row, down, column, across) + q_hat * (up * first[1] + down * second[1])
        cz = up * (first[0] + q_hat * first[2]) + down * (second[0] + q_hat * second[2])
        cz += tables.CZ_PER_ELEVATOR * elevator
        cm = _bilinear(self._cm, row, down, column, across) + q_hat * (up * first[3] + down * second[3])
        return cx, cz, cm + cz * (REFERENCE_CG - cg)


@cache
def aerodynamics(interpolation: Interpolation = "linear") -> Aerodynamics:
    return Aerodynamics(interpolation)


class F16:
    """The airframe behind its elevator actuator, with noisy sensors. It starts in level trim.

    `state` is the noise-free truth. `effectiveness` (1 when healthy) scales the deflection that the air sees; it and
    `cg` may be changed between steps to inject a fault.
    """

    def __init__(
        self,
        *,
        speed: float = 150.0,
        altitude: float = 3000.0,
        cg: float = 0.30,
        sample_time: float = 0.02,
        noise: tuple[float, float] = (0.01, 0.01),
        interpolation: Interpolation = "linear",
        seed: int | np.random.Generator = 0,
    ) -> None:
        self.speed = speed
        self.dynamic_pressure = 0.5 * air_density(altitude) * speed**2
        self.cg = cg
        self.effectiveness = 1.0
        self.sample_time = sample_time
        self.noise = np.array(noise)
        self._aerodynamics = aerodynamics(interpolation)
        self._random = np.random.default_rng(seed)
        self.state = self.trim()

    @property
    def truth(self) -> NDArray[np.float64]:
        """Angle of attack and pitch rate, free of noise."""
        return np.array(self.state[:2])

    def measure(self) -> NDArray[np.float64]:
        """Angle of attack and pitch rate as the sensors read them, with fresh noise on every call."""
        return self._random.normal(self.truth, self.noise)

    def lift_and_moment(self, alpha: float, q: float, elevator: float) -> tuple[float, float]:
        """The coefficients CL and Cm."""
        q_hat = math.radians(q) * CHORD / (2.0 * self.speed)
        cx, cz, cm = self._aerodynamics.coefficients(alpha, self.effectiveness * elevator, q_hat, self.cg)
        angle = math.radians(alpha)
        return cx * math.sin(angle) - cz * math.cos(angle), cm

    def rates(self, alpha: float, q: float, elevator: float) -> tuple[float, float]:
        """Time derivatives of angle of attack and pitch rate, with the pitch angle taken as zero."""
        lift, moment = self.lift_and_moment(alpha, q, elevator)
        force = self.dynamic_pressure * WING_AREA
        return (
            q + math.degrees((GRAVITY - force * lift / MASS) / self.speed),
            math.degrees(force * CHORD * moment / PITCH_INERTIA),
        )

    def trim(self, alpha: float | None = None) -> F16State:
        """The steady pull-up that holds `alpha`, or level flight without it. The plant's own state is not changed."""

        def candidate(unknown: NDArray[np.float64]) -> tuple[float, float, float]:
            free, elevator = unknown.tolist()
            return (free, 0.0, elevator) if alpha is None else (alpha, free, elevator)

        solution = root(lambda unknown: self.rates(*candidate(unknown)), [2.0, -2.0])
        state = F16State(*candidate(solution.x))
        if np.abs(solution.fun).max() > 1e-6 or abs(state.elevator) > ELEVATOR_LIMIT:
            goal = "level flight" if alpha is None else f"an angle of attack of {alpha:g} deg"
            raise InputError(f"The elevator cannot hold {goal} at {self.speed:g} m/s. Choose another flight condition.")
        return state

    def reset(self, alpha: float | None = None) -> F16State:
        """Move to `trim(alpha)` and return it. Commanding its elevator keeps the aircraft there."""
        self.state = self.trim(alpha)
        return self.state

    def linearize(self, at: F16State) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Continuous-time A (2 x 2) and B (2 x 1) of the airframe, with the elevator's position as input."""
        point = np.array(at[:3])
        fd_step = 1e-4
        differences = [np.subtract(self.rates(*(point + d)), self.rates(*(point - d))) for d in fd_step * np.eye(3)]
        jacobian = np.transpose(differences) / (2 * fd_step)
        return jacobian[:, :2], jacobian[:, 2:]

    def step(self, command: ArrayLike) -> NDArray[np.float64]:
        """Hold an elevator command for one sample, then measure."""
        held = elevator_command(command)
        substeps = math.ceil(self.sample_time / MAX_SUBSTEP - 1e-9)
        for _ in range(substeps):
            self._advance(held, self.sample_time / substeps)
        return self.measure()

    def fly(self, commands: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Measured and true (alpha, q), open loop. Row k is the instant at which command k is given, as in a log."""
        measured, truth = [self.measure()], [self.truth]
        for command in np.ravel(commands):
            measured.append(self.step(command))
            truth.append(self.truth)
        return np.array(measured[:-1]), np.array(truth[:-1])

    def _advance(self, command: float, duration: float) -> None:
        """One Runge-Kutta step in plain floats, which is several times faster than NumPy at this size."""
        alpha, q, elevator, rate = self.state
        stages, elevator, rate = move_elevator(elevator, rate, command, duration)
        half = duration / 2
        a1, q1 = self.rates(alpha, q, stages[0])
        a2, q2 = self.rates(alpha + half * a1, q + half * q1, stages[1])
        a3, q3 = self.rates(alpha + half * a2, q + half * q2, stages[2])
        a4, q4 = self.rates(alpha + duration * a3, q + duration * q3, stages[3])
        alpha += duration / 6 * (a1 + 2 * (a2 + a3) + a4)
        self.state = F16State(alpha, q + duration / 6 * (q1 + 2 * (q2 + q3) + q4), elevator, rate)


def elevator_command(command: ArrayLike) -> float:
    """A number, or a row of one, within the elevator's travel."""
    return _limit(float(np.asarray(command).item()), ELEVATOR_LIMIT)


def move_elevator(position: float, rate: float, command: float, duration: float) -> tuple[list[float], float, float]:
    """One Runge-Kutta step of the actuator: its position at the four stages, then its next position and rate."""
    stages, speed, drive, travel, gain = [], 0.0, 0.0, 0.0, 0.0
    for ahead, weight in (0.0, 1 / 6), (duration / 2, 1 / 3), (duration / 2, 1 / 3), (duration, 1 / 6):
        at = _limit(position + ahead * speed, ELEVATOR_LIMIT)
        speed = _limit(rate + ahead * drive, ELEVATOR_RATE_LIMIT)
        drive = (command - at - _ACTUATOR_LAG * speed) * _ACTUATOR_STIFFNESS
        stages.append(at)
        travel += weight * speed
        gain += weight * drive
    position += duration * travel
    if abs(position) > ELEVATOR_LIMIT:
        return stages, _limit(position, ELEVATOR_LIMIT), 0.0
    return stages, position, _limit(rate + duration * gain, ELEVATOR_RATE_LIMIT)


def air_density(altitude: float) -> float:
    """The standard atmosphere below 20,000 m, in kg/m^3."""
    if altitude > TROPOPAUSE:
        return air_density(TROPOPAUSE) * math.exp((TROPOPAUSE - altitude) / 6341.6)
    return 1.225 * math.pow(1.0 - 2.25577e-5 * altitude, 4.25588)


def speed_of_sound(altitude: float) -> float:
    return 340.294 * math.sqrt(1.0 - 2.25577e-5 * min(altitude, TROPOPAUSE))


def thrust(power: float, mach: float, altitude: float) -> float:
    """In N. Power runs from 0 at idle through 50 at military thrust to 100 with full afterburner."""
    row, down = _cell(mach / tables.MACH_STEP, len(tables.IDLE))
    column, across = _cell(max(altitude, 0.0) / tables.ALTITUDE_STEP, len(tables.IDLE[0]))
    military = _bilinear(tables.MILITARY, row, down, column, across)
    other = _bilinear(tables.IDLE if power < 50.0 else tables.MAXIMUM, row, down, column, across)
    return tables.POUND_FORCE * (military + (other - military) * abs(power - 50.0) / 50.0)


def _limit(value: float, bound: float) -> float:
    return bound if value > bound else -bound if value < -bound else value


def _cell(position: float, points: int) -> tuple[int, float]:
    index = 0 if position < 0 else points - 2 if position > points - 2 else int(position)
    return index, position - index


def _bilinear(table: Sequence[Sequence[float]], row: int, down: float, column: int, across: float) -> float:
    first, second = table[row], table[row + 1]
    left = first[column] + down * (second[column] - first[column])
    right = first[column + 1] + down * (second[column + 1] - first[column + 1])
    return left + across * (right - left)
