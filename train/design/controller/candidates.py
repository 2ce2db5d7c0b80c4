"""The laws that are tried on a plant, each checked in float64 and scored on the same fresh episodes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....blocks.control.goals import Goals
from ....blocks.control.incremental import IncrementalLaw
from ....blocks.control.incremental_program import incremental_program
from ....codegen import CheckError, InputError, Program
from .checks import NewLaw, first_failure
from .dynamics import Dynamics
from .episodes import draw, flown, fly
from .predictive import in_float, predictive_laws
from .region import find_region, is_unstable
from .training import Scoring, running
from .tuning import Tuner

LAWS = "pid", "linear", "neural", "mpc"  # the cheapest first
TRIED = {"auto": LAWS, "pid": ("pid",), "linear": LAWS[:2], "neural": LAWS[:3], "mpc": ("mpc",)}
SCORED_EPISODES = 120


@dataclass
class Candidate:
    """error: the cost that training lowers, on episodes that it never saw. failure: why the law is not safe.

    program: the law as it was tuned, without learning. least_effect: that its C assumes of an actuator, if it learns.
    """

    law: str
    error: float = math.inf
    failure: str | None = None
    program: Program | None = None
    gains: IncrementalLaw | None = None
    is_checked: bool = True  # in float64; the C of the law that is written always is
    least_effect: float | None = None


class Designer:
    """share: of the operating points' range, that set points are held to. On an unstable plant they always are."""

    def __init__(
        self, goals: Goals, seed: int, progress: Callable[[str], object], share: float = 1.0, learns: bool = False
    ) -> None:
        self.share, self.learns = share, learns
        self.goals, self._progress, self._random = goals, progress, np.random.default_rng(seed)
        progress("Finding the operating points that the commands can hold")
        self.region = find_region(Dynamics(goals, goals.plant), self._random)
        if share < 1 or is_unstable(self.region):
            self.region = self.region.confined(share)
            self.goals = goals = self.region.dynamics.goals
        members = [member for member in goals.plant.members if member is not goals.plant]
        regions = [self.region.of_member(Dynamics(goals, member)) for member in members]
        self.tuner = Tuner([self.region, *filter(None, regions)], self._random)

    def candidates(self, wanted: str) -> list[Candidate]:
        """The law that is wanted, after the simpler ones that it may fall back to."""
        laws = LAWS[-1:] if self.goals.limits_untracked else TRIED[wanted]
        candidates: list[Candidate] = []
        for law in (law for law in laws if law != "mpc" or not self.learns):
            self._progress(f"Tuning the {law} law")
            try:
                rival = min((candidate.error for candidate in candidates if not candidate.failure), default=math.inf)
                candidates.append(self._predictive(rival) if law == "mpc" else self._incremental(law))
            except CheckError as error:
                candidates.append(Candidate(law, failure=str(error)))
        return candidates

    def _predictive(self, rival: float) -> Candidate:
        """rival: the least error of a safe law that is cheaper. MPC is slow to check, so it must beat that first."""
        try:
            for program in predictive_laws(self.goals, self.tuner.scales):
                new_law = in_float(self.goals, program)
                if (error := self._error(new_law)) >= rival:
                    return Candidate("mpc", error, program=program, is_checked=False)
                if not (failure := first_failure(new_law, self.tuner.trials(), self.tuner.length)):
                    break
        except InputError as refusal:  # the goals are sound, so it is this law that cannot serve
            raise CheckError(str(refusal).rstrip(".")) from None
        return Candidate("mpc", error, failure.reason if failure else None, program)

    def _incremental(self, law: str) -> Candidate:
        gains, failure = getattr(self.tuner, law)
        program = incremental_program(gains, self.region.holding)
        return Candidate(law, self._error(running(gains)), failure and failure.reason, program, gains)

    @cached_property
    def _scoring(self) -> Scoring:
        return Scoring(self.region, draw(self.region, SCORED_EPISODES, 1 / 3, self._random), self.tuner.length)

    def _error(self, new_law: NewLaw) -> float:
        episodes = self._scoring.episodes
        samples = fly(self.region, episodes, new_law(self.region, episodes), np.random.default_rng(0))
        return float(self._scoring.residuals(flown(samples, self._scoring.length)).costs.sum())
