"""Plants from the textbooks. Sensor noise, sample times and actuator limits are ours."""

import numpy as np

from .process import OdeProcess


class Stage(OdeProcess):
    """A positioning stage: an integrator with viscous and Coulomb friction."""

    sample_time, substeps, noise = 0.005, 10, 0.005
    command_columns, output_columns = ("u (V)",), ("pos (mm)",)
    rest_command, low, high = (0.0,), (-10.0,), (10.0,)
    rest_state = (0.0, 0.0)
    mass = 1.0

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        speed = x[1]
        force = 400 * (u[0] - 0.8 * np.tanh(speed / 2)) - 8 * speed
        return np.array([speed, force / self.mass])


class Reactor(OdeProcess):
    """The exothermic CSTR of Seborg, Edgar and Mellichamp, at its unstable point. The command is the coolant's."""

    sample_time, substeps, noise = 3.0, 4, 0.05
    command_columns, output_columns = ("Tc (K)",), ("T (K)",)
    rest_command, low, high = (300.0,), (270.0,), (330.0,)
    rest_state, sensed_states = (0.5, 350.0), (1,)
    feed_temperature = 350.0
    heat_transfer = 5e4

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        concentration, temperature = x
        capped = np.minimum(np.maximum(temperature, 200), 420)  # so that a runaway stays finite
        reaction = 7.2e10 * np.exp(-8750 / capped) * concentration
        cooling = self.heat_transfer / 23900 * (temperature - u[0])
        heating = self.feed_temperature - temperature + 5e4 / 239 * reaction - cooling
        return np.array([1 - concentration - reaction, heating]) / 60


class FourTanks(OdeProcess):
    """Johansson's quadruple tank, at its non-minimum-phase setting. The two lower levels are measured."""

    sample_time, noise = 5.0, 0.05
    command_columns, output_columns = ("v1 (V)", "v2 (V)"), ("h1 (cm)", "h2 (cm)")
    rest_command, low, high = (3.15, 3.15), (0.0, 0.0), (6.0, 6.0)
    rest_state, sensed_states = (12.44, 13.17, 4.73, 4.99), (0, 1)
    leak = 0.0
    first_pump = 1.0

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        drain = (np.sqrt(1962 * np.maximum(x, 0)).T * (0.071, 0.057, 0.071, 0.057)).T
        first, second = 3.14 * self.first_pump * u[0], 3.29 * u[1]
        return np.array(
            [
                (drain[2] - drain[0] + 0.43 * first - self.leak) / 28,
                (drain[3] - drain[1] + 0.34 * second) / 32,
                (0.66 * second - drain[2]) / 28,
                (0.57 * first - drain[3]) / 32,
            ]
        )


class Pipe(OdeProcess):
    """Mixing ahead of a long pipe: exp(-Ls) / (1 + 0.3 Ls)^2, of the kind in Astrom and Hagglund's test batch."""

    sample_time, dead_time, noise = 1.0, 20, 0.08
    command_columns, output_columns = ("valve (%)",), ("temp (degC)",)
    rest_command, low, high = (50.0,), (0.0,), (100.0,)
    rest_state = (45.0, 45.0)

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        outlet, mixed = x
        return np.array([mixed - outlet, 15 + 0.6 * u[0] - mixed]) / 6


class VanDeVusse(OdeProcess):
    """The isothermal van de Vusse reactor, as in Bequette. More feed first dilutes the product: an inverse response."""

    sample_time, noise = 6.0, 0.001
    command_columns, output_columns = ("dilution (1/min)",), ("Cb (mol/L)",)
    rest_command, low, high = (0.4,), (0.0,), (1.2,)
    rest_state, sensed_states = (2.43958, 0.98370), (1,)
    feed_concentration = 10.0

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        a, b = x
        dilution = np.maximum(u[0], 0)
        a_rate = dilution * (self.feed_concentration - a) - 5 / 6 * a - a * a / 6
        return np.array([a_rate, 5 / 6 * a - (5 / 3 + dilution) * b]) / 60


class Neutraliser(OdeProcess):
    """Henson and Seborg's pH neutralisation, at a constant level. The states are its two reaction invariants."""

    sample_time, substeps, noise = 10.0, 1, 0.005
    command_columns, output_columns = ("base (mL/s)",), ("pH",)
    rest_command, low, high = (15.6,), (5.0,), (25.0,)
    rest_state = (-4.3603e-4, 5.2763e-4)
    buffer_flow = 0.55

    def start(self) -> None:
        super().start()
        self._ph = self._solve_charge_balance()

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        charge, carbonate = x
        acid, buffer, base = 16.6, self.buffer_flow, u[0]
        outflow = acid + buffer + base
        charge_in = 3e-3 * acid - 3e-2 * buffer - 3.05e-3 * base
        carbonate_in = 3e-2 * buffer + 5e-5 * base
        return np.array([charge_in - outflow * charge, carbonate_in - outflow * carbonate]) / 2900

    def advance(self, felt: np.ndarray) -> None:
        super().advance(felt)
        self._ph = self._solve_charge_balance()

    @property
    def truth(self) -> np.ndarray:
        return self._ph[..., None]

    def _solve_charge_balance(self) -> np.ndarray:
        """Bisection between pH 2 and 12, to within 0.0001."""
        charge, carbonate = self.state
        ph = np.full(self.batch, 7.0)
        for step in 2.5 / 2.0 ** np.arange(17):
            protons = 10.0**-ph
            first, second = protons * 10**6.35, 10**-10.25 / protons
            excess = charge + 1e-14 / protons - protons + carbonate * (1 + 2 * second) / (1 + first + second)
            ph = ph - step * np.sign(excess)
        return np.asarray(ph)


class Flexure(OdeProcess):
    """Ogata's mass, spring and damper, at 20 Hz with a damping ratio of 0.03, behind an amplifier's lag."""

    sample_time, substeps, noise = 0.002, 4, 0.05
    command_columns, output_columns = ("drive (V)",), ("pos (um)",)
    rest_command, low, high = (0.0,), (-10.0,), (10.0,)
    rest_state = (0.0, 0.0, 0.0)

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        position, speed, drive = x
        frequency = 2 * np.pi * 20
        acceleration = frequency**2 * (10 * drive - position) - 2 * 0.03 * frequency * speed
        return np.array([speed, acceleration, (u[0] - drive) / 0.002])


class Level(OdeProcess):
    """Seborg, Edgar and Mellichamp's tank with a pumped outflow, which integrates, fed by a slow valve and a pipe."""

    sample_time, dead_time, noise = 2.0, 3, 0.05
    command_columns, output_columns = ("valve (%)",), ("level (cm)",)
    rest_command, low, high = (45.0,), (0.0,), (100.0,)
    rest_state = (100.0, 45.0)

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        opening = x[1]
        return np.array([0.015 * (opening - 45), (u[0] - opening) / 10])


class Levitator(OdeProcess):
    """A steel ball under an electromagnet, as in Franklin, Powell and Emami-Naeini. More current closes the gap."""

    sample_time, noise = 0.001, 0.001
    command_columns, output_columns = ("current (A)",), ("gap (mm)",)
    rest_command, low, high = (1.0,), (0.0,), (2.5,)
    rest_state = (8.0, 0.0, 1.0)

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        gap, speed, current = x
        lift = (8 * current / np.maximum(gap, 1)) ** 2  # as a share of the weight
        return np.array([speed, 9810 * (1 - lift), (np.maximum(u[0], 0) - current) / 0.002])


class Heater(OdeProcess):
    """Seborg, Edgar and Mellichamp's stirred tank with a heating element. The inlet temperature is measured."""

    sample_time, noise = 20.0, 0.2
    command_columns, output_columns = ("power (kcal/min)",), ("temp (degC)",)
    disturbance_columns, disturbance = ("inlet (degC)",), (100.0,)
    rest_command, low, high = (5000.0,), (0.0,), (10000.0,)
    rest_state = (350.0, 600.0)

    def rates(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        liquid, element = x
        transfer = element - liquid
        return np.array([(self.disturbance[0] - liquid + transfer) / 10, 0.05 * u[0] - transfer]) / 60
