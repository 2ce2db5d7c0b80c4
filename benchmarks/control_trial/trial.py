"""The flights and scores that every law gets, ours and the PIDs alike."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from process_plants import Case, Flight, Gains, Law, Pid, Scenario

CHANGED_GAIN = 1.4  # and a sample more delay
MOVE_PRICE = 0.25  # a move of the whole command range costs this much of the whole output range
NOISE_LIMIT = 0.02  # of the command's range: the RMS move, in a sample, that sensor noise causes
LIMIT_SLACK = 0.002  # of the command's range, for rounding
SETTLING_BAND = 0.02  # of the set points' span
SETTLED_MOVE = 0.05  # of the command's range, in a sample
SETTLING_SHARE = 0.2  # the end of each stretch, over which those two are averaged


class Scores(NamedTuple):
    """Each figure has the shape of the batch."""

    nominal: Flight
    changed: Flight
    error: np.ndarray  # mean absolute, in the outputs' unit
    changed_error: np.ndarray
    move: np.ndarray  # mean absolute, as a share of the command's range
    noise: np.ndarray  # as NOISE_LIMIT, for the worst command
    unsettled: np.ndarray  # at most 1 if the nominal flight settles
    changed_unsettled: np.ndarray
    cost: np.ndarray  # the error and the priced move, as shares of the ranges, under two draws of noise


class Trial:
    """A plant under one seed, which draws its log, and so its command limits, and the noise of its flights."""

    def __init__(self, case: Case, seed: int) -> None:
        self.case, self.seed = case, seed
        self.name = f"{case.name}-{seed}"
        self.log = case.log(seed)
        self.logged_commands = self.log[:, 1 : 1 + len(case.plant.command_columns)]
        self.logged_outputs = self.log[:, -len(case.outputs) :]
        self.low, self.high = self.logged_commands.min(axis=0), self.logged_commands.max(axis=0)
        self.command_span = self.high - self.low
        self.output_span = np.ptp(self.logged_outputs, axis=0).mean()

    def score(self, new_law: Callable[[], Law], batch: tuple[int, ...] = ()) -> Scores:
        scenario = self.case.scenario
        nominal = self.fly(scenario, new_law(), batch)
        other_noise = self.fly(scenario, new_law(), batch, draw=1)
        changed = self.fly(scenario, new_law(), batch, changed=True)
        # Two flights that differ only in their noise have twice the variance of one between them.
        noise_moves = (self._moves(nominal) - self._moves(other_noise)) / np.sqrt(2)
        return Scores(
            nominal,
            changed,
            error=self.error(nominal),
            changed_error=self.error(changed),
            move=self._mean_move(nominal),
            noise=np.sqrt(np.mean(noise_moves**2, axis=0)).max(axis=-1),
            unsettled=self._unsettled(nominal),
            changed_unsettled=self._unsettled(changed),
            cost=(self._cost(nominal) + self._cost(other_noise)) / 2,
        )

    def score_pid(self, gains: Gains) -> Scores:
        new_pid = partial(Pid, gains, self.case.plant.rest_command, self.low, self.high)
        return self.score(new_pid, np.shape(gains.kp)[:-1])

    def fly(
        self, scenario: Scenario, law: Law, batch: tuple[int, ...] = (), draw: int = 0, changed: bool = False
    ) -> Flight:
        plant = self.case.plant(np.random.default_rng([self.seed, 1 + draw]), batch)
        plant.gain = CHANGED_GAIN if changed else 1.0
        with np.errstate(all="ignore"):
            return scenario.fly(plant, law, extra_delay=1 if changed else 0)

    def error(self, flight: Flight, start: int = 0) -> np.ndarray:
        return self._distances(flight)[start:].mean(axis=(0, -1))

    def fault(self, flight: Flight) -> str | None:
        if np.any(self._distances(flight) >= self.output_span) or np.isnan(flight.commands).any():
            return "diverges"
        slack = LIMIT_SLACK * self.command_span
        if np.any((flight.commands < self.low - slack) | (flight.commands > self.high + slack)):
            return "leaves the command limits"
        return None

    def _distances(self, flight: Flight) -> np.ndarray:
        """Capped at the logged range, NaN included, so that one runaway does not decide a mean."""
        return np.fmin(np.abs(flight.errors), self.output_span)

    def _moves(self, flight: Flight) -> np.ndarray:
        moves = np.diff(flight.commands, axis=0, prepend=flight.commands[:1]) / self.command_span
        return np.nan_to_num(moves, nan=1.0)

    def _mean_move(self, flight: Flight) -> np.ndarray:
        return np.abs(self._moves(flight)).mean(axis=(0, -1))

    def _cost(self, flight: Flight) -> np.ndarray:
        return self.error(flight) / self.output_span + MOVE_PRICE * self._mean_move(flight)

    def _unsettled(self, flight: Flight) -> np.ndarray:
        scenario = self.case.scenario
        band = SETTLING_BAND * np.ptp(scenario.set_points, axis=0).max()
        shares = np.concatenate([self._distances(flight) / band, np.abs(self._moves(flight)) / SETTLED_MOVE], axis=-1)
        ends = [slice(part.stop - round(SETTLING_SHARE * len(part)), part.stop) for part in scenario.stretches]
        return np.max([shares[end].mean(axis=0) for end in ends], axis=(0, -1))
