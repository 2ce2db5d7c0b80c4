"""Each plant's experiment and scenario."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import textbook, third_party
from .experiments import Experiment, Feedback, Steps
from .pid import Gains
from .process import Process
from .scenario import Scenario


def _names(columns: tuple[str, ...]) -> list[str]:
    return [column.partition(" (")[0] for column in columns]


@dataclass(frozen=True)
class Case:
    name: str
    kind: str  # stable, integrating or unstable
    plant: type[Process]
    experiment: Experiment
    scenario: Scenario

    @property
    def disturbances(self) -> list[str]:
        return _names(self.plant.disturbance_columns)

    @property
    def inputs(self) -> list[str]:
        """The commands, then the measured disturbances."""
        return _names(self.plant.command_columns) + self.disturbances

    @property
    def outputs(self) -> list[str]:
        return _names(self.plant.output_columns)

    def log(self, seed: int) -> np.ndarray:
        """Rows of time, inputs and outputs."""
        return self.experiment.run(self.plant(np.random.default_rng(seed)))

    def write_log(self, path: str | Path, seed: int) -> Path:
        plant = self.plant
        header = ",".join(["time (s)", *plant.command_columns, *plant.disturbance_columns, *plant.output_columns])
        np.savetxt(path, self.log(seed), fmt="%.6f", delimiter=",", header=header, comments="")
        return Path(path)


_CASES = [
    Case(
        "stage",
        "integrating",
        textbook.Stage,
        Experiment(Steps(-2, 2, 2, 12), Feedback(Gains(0.8, 0.005, 8), Steps(-40, 40, 40, 150))),
        Scenario(
            900, {0: (0,), 20: (30,), 200: (-20,), 380: (-19,), 700: (10,)}, {520: ("load", -2), 620: ("mass", 1.4)}
        ),
    ),
    Case(
        "reactor",
        "unstable",
        textbook.Reactor,
        Experiment(Steps(-4, 4, 1, 6), Feedback(Gains(6, 0.3, 5, 0.3), Steps(335, 362, 30, 90))),
        Scenario(
            500,
            {0: (350,), 20: (355,), 120: (345,), 220: (358,), 420: (350,)},
            {290: ("feed_temperature", 355), 350: ("heat_transfer", 4.25e4)},
            delay=0,  # with one, no PID was found that settles on the changed plant
        ),
    ),
    Case(
        "tanks",
        "stable",
        textbook.FourTanks,
        Experiment(Steps(1.8, 4.5, 5, 80), samples=2000),
        Scenario(
            1200, {0: (12.4, 13.2), 20: (15, 15), 320: (14, 15.5)}, {620: ("leak", 0.7), 900: ("first_pump", 0.85)}
        ),
    ),
    Case(
        "pipe",
        "stable",
        textbook.Pipe,
        Experiment(Steps(10, 90, 10, 90)),
        Scenario(1270, {0: (45,), 20: (55,), 270: (38,), 770: (48,)}, {520: ("load", 10), 1020: ("load", -5)}),
    ),
    Case(
        "vandevusse",
        "stable",
        textbook.VanDeVusse,
        Experiment(Steps(0.15, 0.9, 4, 40)),
        Scenario(
            770,
            {0: (0.984,), 20: (1.1,), 170: (0.85,), 470: (1.0,)},
            {320: ("load", 0.06), 620: ("feed_concentration", 9.2)},
        ),
    ),
    Case(
        "ph",
        "stable",
        textbook.Neutraliser,
        Experiment(Steps(-1, 1, 2, 10), Feedback(Gains(1.5, 0.2), Steps(5.8, 8.6, 30, 90))),
        Scenario(
            720,
            {0: (7.03,), 20: (6.3,), 220: (7.0,), 320: (8.0,), 620: (6.7,)},
            {120: ("load", 0.8), 420: ("load", 0.2), 520: ("buffer_flow", 0.45)},
        ),
    ),
    Case(
        "flexure",
        "stable",
        textbook.Flexure,
        Experiment(Steps(-5, 5, 5, 80)),
        Scenario(770, {0: (0,), 20: (25,), 170: (-20,), 470: (5,)}, {320: ("load", 1.5), 620: ("load", -1)}),
    ),
    Case(
        "level",
        "integrating",
        textbook.Level,
        Experiment(Steps(-10, 10, 3, 20), Feedback(Gains(1.2, 0.01, 0, 0.7), Steps(70, 130, 60, 180)), wander=3),
        Scenario(920, {0: (100,), 20: (115,), 200: (90,), 560: (100,)}, {380: ("load", -12), 740: ("load", 5)}),
    ),
    Case(
        "levitator",
        "unstable",
        textbook.Levitator,
        Experiment(
            Steps(-0.1, 0.1, 2, 10),
            Feedback(Gains(-0.45, -0.005, -5, 0.3), Steps(6, 10, 60, 180)),
            wander=0.02,
        ),
        Scenario(770, {0: (8,), 20: (9,), 170: (7,), 470: (8,)}, {320: ("load", -0.1), 620: ("load", 0.05)}),
    ),
    Case(
        "heater",
        "stable",
        textbook.Heater,
        Experiment(
            Steps(-700, 700, 3, 15),
            Feedback(Gains(35, 1.2), Steps(300, 400, 50, 150)),
            wander=150,
            disturbance=Steps(60, 140, 20, 120),
        ),
        Scenario(
            740,
            {0: (350,), 20: (375,), 260: (330,), 620: (350,)},
            {140: ("disturbance", (70,)), 380: ("load", 600), 500: ("disturbance", (120,))},
        ),
    ),
    Case(
        "tclab",
        "stable",
        third_party.TcLab,
        Experiment(Steps(0, 100, 10, 80)),
        Scenario(
            770,
            {0: (50.2, 39), 20: (56, 41), 170: (44, 40), 470: (50, 36)},
            {320: ("load", (-15, 0)), 620: ("load", (0, 15))},
        ),
    ),
    Case(
        "motor",
        "stable",
        third_party.SeriesMotor,
        Experiment(Steps(0.1, 0.8, 5, 60)),
        Scenario(420, {0: (149,), 20: (200,), 100: (120,), 260: (170,)}, {180: ("load", 0.08), 340: ("load", -0.06)}),
    ),
    Case(
        "pendulum",
        "unstable",
        third_party.Pendulum,
        Experiment(
            Steps(-0.3, 0.3, 1, 6), Feedback(Gains(12, 0.4, 55, 0.0, 0.1), Steps(-0.2, 0.2, 40, 120)), wander=0.05
        ),
        Scenario(620, {0: (0,), 20: (0.1,), 140: (-0.1,), 380: (0.05,)}, {260: ("load", 0.25), 500: ("load", -0.1)}),
    ),
]
CASES = {case.name: case for case in _CASES}
