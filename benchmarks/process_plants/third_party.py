"""Other people's simulators as plants. They are in the `bench` extra, and each is imported on first use."""

import contextlib
import io

import numpy as np

from .process import Process


class TcLab(Process):
    """Kantor and Sandrock's `tclab.TCLabModel`: two coupled heaters, read through a converter of 0.32 K a step.

    Its public properties take scalars and draw unseeded noise, so we set and read its fields, and repeat its sensor.
    """

    sample_time, noise = 5.0, 0.043
    command_columns, output_columns = ("Q1 (%)", "Q2 (%)"), ("T1 (degC)", "T2 (degC)")
    rest_command, low, high = (45.0, 45.0), (0.0, 0.0), (100.0, 100.0)
    RESOLUTION = 0.3223
    WARM_UP = 2000.0  # seconds

    def start(self) -> None:
        from tclab import TCLabModel

        with contextlib.redirect_stdout(io.StringIO()):
            self._lab = TCLabModel(synced=False)
        self._lab.tlast = 0.0
        self._lab._Q1, self._lab._Q2 = self.rest_command
        self._lab.update(self.WARM_UP)
        for field in ("_H1", "_H2", "_T1", "_T2"):
            setattr(self._lab, field, np.full(self.batch, getattr(self._lab, field))[()])

    def advance(self, felt: np.ndarray) -> None:
        self._lab._Q1, self._lab._Q2 = np.maximum(felt, 0).T
        self._lab.update(self._lab.tlast + self.sample_time)

    @property
    def truth(self) -> np.ndarray:
        return np.array([self._lab._T1, self._lab._T2]).T

    def sense(self) -> np.ndarray:
        """Rounded to the nearest step. The model rounds down, which is a bias that no law could remove."""
        return self.RESOLUTION * np.round(super().sense() / self.RESOLUTION)


class SeriesMotor(Process):
    """The series-wound DC motor of Paderborn University's `gym-electric-motor`, with its default speed-control load."""

    sample_time, noise = 0.002, 0.2
    command_columns, output_columns = ("duty",), ("speed (rad/s)",)
    rest_command, low, high = (0.35,), (0.0,), (1.0,)
    WARM_UP = 120  # samples

    def start(self) -> None:
        from gym_electric_motor import physical_systems as gem

        self._drives = [
            gem.DcMotorSystem(
                converter=gem.ContFourQuadrantConverter(),
                motor=gem.DcSeriesMotor(),
                load=gem.PolynomialStaticLoad({"a": 0.01, "b": 0.05, "c": 0.0, "j_load": 1e-4}),
                supply=gem.IdealVoltageSupply(60.0),
                ode_solver=gem.EulerSolver(),
                tau=self.sample_time,
            )
            for _ in np.ndindex(self.batch)
        ]
        for drive in self._drives:
            drive.reset()
        for _ in range(self.WARM_UP):
            self.advance(self.for_each_copy(self.rest_command))

    def advance(self, felt: np.ndarray) -> None:
        duties = np.maximum(felt, 0).reshape(-1, 1).tolist()
        speeds = [drive.simulate(duty)[0] * drive.limits[0] for drive, duty in zip(self._drives, duties, strict=True)]
        self._speed = np.reshape(speeds, (*self.batch, 1))

    @property
    def truth(self) -> np.ndarray:
        return self._speed


class Pendulum(Process):
    """The Farama Foundation's `gymnasium` Pendulum, held near upright. Only the angle is measured."""

    sample_time, noise = 0.05, 0.0003
    command_columns, output_columns = ("torque (N m)",), ("angle (rad)",)
    rest_command, low, high = (0.0,), (-2.0,), (2.0,)

    def start(self) -> None:
        from gymnasium.envs.classic_control import PendulumEnv

        self._pendulum = PendulumEnv()
        self._pendulum.max_torque = np.inf  # its limit applies to the command, before the gain and the load
        self._pendulum.state = np.zeros((2, *self.batch))

    def advance(self, felt: np.ndarray) -> None:
        self._pendulum.step(felt.T)

    @property
    def truth(self) -> np.ndarray:
        return self._pendulum.state[:1].T
