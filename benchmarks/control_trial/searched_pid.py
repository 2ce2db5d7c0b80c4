"""The baseline: the best PID that a search finds on the true plant and the scored flight, and its record."""

import csv
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from process_plants import Gains
from scipy.optimize import differential_evolution

from .textbook_pid import LoggedResponse, detuned, simc_pid
from .trial import NOISE_LIMIT, Trial

RECORD = Path(__file__).parents[1] / "recorded_pids.csv"
TUNING_SEED = 0
GAIN_NAMES = Gains._fields[:-1]
WITHOUT_DERIVATIVE = {"tanks"}  # Johansson's crossed PI
POPULATION, GENERATIONS = 60, 70  # each for one loop; several loops get that many times as many of both

# The search's coordinates, for gains in units of command range over output range: asinh(kp / LINEAR_BELOW), log ki,
# asinh(kd / LINEAR_BELOW), the set-point weight and the filter's pole. So kp and kd can take either sign.
LINEAR_BELOW = 0.2
LOWER, UPPER = np.array([-3, -10, -4, 0, 0]), np.array([7, 2, 9, 2, 0.98])


def search_pid(trial: Trial, search_seed: int = 0) -> Gains:
    """The least cost over the pairings, among PIDs that keep the noise limit and settle, nominal and changed."""
    response = LoggedResponse(trial)
    starts = [detuned(simc_pid, response.loop_models(pairing), pairing) for pairing in response.pairings()]
    found = [_search_pairing(trial, textbook, search_seed) for textbook in starts]
    return min(found, key=lambda gains: _penalised_cost(trial, gains))


def _penalised_cost(trial: Trial, gains: Gains) -> np.ndarray:
    scores = trial.score_pid(gains)
    shares = np.array([scores.noise / NOISE_LIMIT, scores.unsettled, scores.changed_unsettled])
    excess = np.log(np.maximum(shares, 1)).sum(axis=0)
    return np.log(scores.cost) + 10 * excess


def _search_pairing(trial: Trial, textbook: Gains, search_seed: int) -> Gains:
    """Differential evolution, from random gains and some of the textbook's, which also give each loop's sign."""
    loops = len(textbook.pairing)
    unit = np.sign(textbook.ki[0]) * trial.command_span / trial.output_span
    derivative_unit = np.zeros(loops) if trial.case.name in WITHOUT_DERIVATIVE else unit

    def gains_at(points: np.ndarray) -> Gains:
        kp, ki, kd, weight, pole = np.moveaxis(points.reshape(len(GAIN_NAMES), loops, *points.shape[1:]), 1, -1)
        kp, kd = LINEAR_BELOW * np.sinh([kp, kd])
        return Gains(unit * kp, unit * np.exp(ki), derivative_unit * kd, weight, pole, textbook.pairing)

    lower, upper = np.repeat(LOWER, loops), np.repeat(UPPER, loops)
    rng = np.random.default_rng(search_seed)
    population = rng.uniform(lower, upper, (POPULATION * loops, len(lower)))
    kp, ki, kd = (gain[::2] / unit for gain in textbook[:3])
    known = np.c_[np.arcsinh(kp / LINEAR_BELOW), np.log(ki), np.arcsinh(kd / LINEAR_BELOW)]
    population[: len(known), : known.shape[1]] = known
    result = differential_evolution(
        lambda points: _penalised_cost(trial, gains_at(points)),
        np.c_[lower, upper],
        strategy="randtobest1bin",
        maxiter=GENERATIONS * loops,
        init=population,
        mutation=(0.4, 0.9),
        recombination=0.9,
        tol=0,
        atol=1e-3,
        seed=rng,
        polish=False,
        updating="deferred",
        vectorized=True,
    )
    return gains_at(result.x)


def read_record() -> dict[str, Gains]:
    loops: dict[str, list[dict[str, str]]] = {}
    with RECORD.open(newline="") as file:
        for row in csv.DictReader(file):
            loops.setdefault(row["plant"], []).append(row)
    return {
        plant: Gains(
            *(np.array([float(row[name]) for row in rows]) for name in GAIN_NAMES),
            pairing=tuple(int(row["output"]) for row in rows),
        )
        for plant, rows in loops.items()
    }


def write_record(pids: Mapping[str, Gains]) -> None:
    """A row for each command, in order."""
    with RECORD.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["plant", *GAIN_NAMES, "output"])
        for plant, gains in pids.items():
            writer.writerows([plant, *(f"{value:.6g}" for value in loop)] for loop in zip(*gains, strict=True))
