"""What users have today: a second-order model with dead time, fitted to the log, and Skogestad's SIMC rule.

Times are in samples throughout.
"""

from collections.abc import Callable
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from process_plants import Gains
from scipy.optimize import least_squares
from scipy.signal import welch

from .trial import NOISE_LIMIT, Trial

ARX_ORDER = 30
FREQUENCIES = np.geomspace(0.01, 1.5, 60)  # radians a sample
DETUNINGS = 2 ** np.arange(0, 8, 0.25)  # closed-loop time constants, in dead times; SIMC's own choice is 1
DERIVATIVE_FILTER = 0.1  # of the derivative time


class LowOrderModel(NamedTuple):
    """gain exp(-dead_time s) / (s^2 + a1 s + a0)"""

    gain: float
    a1: float
    a0: float
    dead_time: float

    def response(self) -> np.ndarray:
        s = 1j * FREQUENCIES
        return self.gain * np.exp(-self.dead_time * s) / (s * s + self.a1 * s + self.a0)


class LoggedResponse:
    """The frequency response of a high-order ARX model, which holds under feedback and for unstable plants.

    `values` and `confidence`, which goes from 0 in noise to 1, are [frequencies, outputs, commands].
    """

    def __init__(self, trial: Trial) -> None:
        self.delay = trial.case.scenario.delay
        signals = trial.log[:, 1:] - trial.log[:, 1:].mean(axis=0)
        commands, outputs = trial.logged_commands.shape[1], trial.logged_outputs.shape[1]
        past = sliding_window_view(signals[:-1], ARX_ORDER, axis=0)  # [rows, signals, lags], oldest first
        regressors = np.c_[past.reshape(len(past), -1), np.ones(len(past))]
        targets = signals[ARX_ORDER:, -outputs:]
        weights = np.linalg.lstsq(regressors, targets)[0]
        variance = np.var(targets - regressors @ weights, axis=0)

        shifts = np.exp(-1j * np.outer(FREQUENCIES, np.arange(ARX_ORDER, 0, -1)))
        polynomials = np.einsum("fl,slo->fos", shifts, weights[:-1].reshape(-1, ARX_ORDER, outputs))
        numerators = polynomials[..., :commands]
        self.values = np.linalg.solve(np.eye(outputs) - polynomials[..., -outputs:], numerators)

        grid, spectra = welch(signals[:, :commands].T, fs=2 * np.pi, nperseg=256)
        power = np.pi * np.transpose([np.interp(FREQUENCIES, grid, spectrum) for spectrum in spectra])
        signal_to_noise = np.abs(numerators) ** 2 * power[:, None] / variance[:, None]
        self.confidence = signal_to_noise / (1 + signal_to_noise)

    def pairings(self) -> list[tuple[int, ...]]:
        """Those whose relative gains, at the lowest frequency, are positive, with the nearest to 1 first."""
        gains = self.values[0]
        relative = gains * np.linalg.inv(gains).T
        loops = range(len(gains))
        usable = [outputs for outputs in permutations(loops) if np.all(relative[outputs, loops].real > 0)]
        return sorted(usable, key=lambda outputs: np.abs(relative[outputs, loops] - 1).sum())

    def loop_models(self, pairing: tuple[int, ...]) -> list[LowOrderModel]:
        """With the command's delay, which the log does not have."""
        models = [self._reduce(output, command) for command, output in enumerate(pairing)]
        return [model._replace(dead_time=model.dead_time + self.delay) for model in models]

    def _reduce(self, output: int, command: int) -> LowOrderModel:
        response, confidence = self.values[:, output, command], self.confidence[:, output, command]

        def with_best_gain(shape: np.ndarray) -> LowOrderModel:
            unit = confidence * LowOrderModel(1, *shape).response() / response
            return LowOrderModel(np.sum(confidence * unit.real) / np.sum(np.abs(unit) ** 2), *shape)

        def residuals(shape: np.ndarray) -> np.ndarray:
            relative = confidence * (with_best_gain(shape).response() / response - 1)
            return np.r_[relative.real, relative.imag]

        starts = product([0.05, 0.5], [-0.01, 0.001, 0.05], [1, 5, 20])
        bounds = ([-1, -1, 0.5], [10, 10, ARX_ORDER])  # holding a command is half a sample of dead time
        fits = [least_squares(residuals, start, bounds=bounds, x_scale="jac", max_nfev=40) for start in starts]
        return with_best_gain(min(fits, key=lambda fit: fit.cost).x)


Tuning = tuple[float, float, float, float, float]  # one loop's Gains


def simc_pid(model: LowOrderModel, detuning: float) -> Tuning:
    """The zeros cancel the poles, but for those slower than 4 (closed-loop time + dead time), or unstable.

    That is SIMC's rule for lags, integrators and double integrators, and the IMC rule for an oscillating pair.
    """
    lag = (detuning + 1) * model.dead_time
    slowest = 1 / (4 * lag)
    rates = -np.roots([1, model.a1, model.a0])
    if np.iscomplexobj(rates) and model.a1 > 0 and abs(rates[0]) > slowest:
        zero_sum, zero_product = model.a1, model.a0
    else:
        zeros = np.maximum(rates.real, slowest)
        zero_sum, zero_product = zeros.sum(), zeros.prod()
    kd = 1 / (model.gain * lag)
    filter_time = DERIVATIVE_FILTER / zero_sum
    return kd * zero_sum, kd * zero_product, kd, 1.0, filter_time / (1 + filter_time)


def simc_pi(model: LowOrderModel, detuning: float) -> Tuning:
    """By the half rule: the shorter lag goes half to the longer one, and half to the dead time."""
    rates = -np.roots([1, model.a1, model.a0])
    slow, fast = np.sort(rates.real) if np.isrealobj(rates) else np.abs(rates)
    half_lag = 0.5 / max(fast, FREQUENCIES[0])
    stretch = 1 + max(slow, 0) * half_lag
    slope = 2 * half_lag * model.gain / stretch
    lag = (detuning + 1) * (model.dead_time + half_lag)
    kp = 1 / (slope * lag)
    return kp, kp * max(slow / stretch, 1 / (4 * lag)), 0.0, 1.0, 0.0


def detuned(
    rule: Callable[[LowOrderModel, float], Tuning], models: list[LowOrderModel], pairing: tuple[int, ...]
) -> Gains:
    """A batch, with a row for each of DETUNINGS."""
    table = np.array([[rule(model, detuning) for model in models] for detuning in DETUNINGS])
    return Gains(*np.moveaxis(table, -1, 0), pairing)


def textbook_pid(trial: Trial) -> Gains:
    """The better of SIMC's PI and PID, each detuned on the plant, as an engineer would, until it is quiet and settles.

    If neither ever settles, it is the quiet one with the least cost.
    """
    response = LoggedResponse(trial)
    pairing = response.pairings()[0]
    models = response.loop_models(pairing)
    candidates = []
    for rule in (simc_pi, simc_pid):
        family = detuned(rule, models, pairing)
        scores = trial.score_pid(family)
        quiet = scores.noise <= NOISE_LIMIT
        acceptable = quiet & (scores.unsettled <= 1)
        row = np.argmax(acceptable) if acceptable.any() else np.argmin(np.where(quiet, scores.cost, np.inf))
        rank = (not acceptable[row], not quiet[row], scores.cost[row])
        candidates.append((rank, Gains(*(column[row] for column in family[:-1]), pairing)))
    return min(candidates, key=lambda candidate: candidate[0])[1]
