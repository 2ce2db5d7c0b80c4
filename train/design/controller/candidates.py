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
from ....codegen import CheckError, Program
from .checks import NewLaw
from .dynamics import Dynamics
from .episodes import draw, flown, fly
from .region import find_region
from .training import Scoring, running
from .tuning import Tuner

LAWS = "pid", "linear", "neural", "mpc"  # the cheapest first
TRIED = {"auto": LAWS[:3], "pid": ("pid",), "linear": LAWS[:2], "neural": LAWS[:3], "mpc": ("mpc",)}
SCORED_EPISODES = 120


@dataclass
class Candidate:
    """error: the cost that training lowers, on episodes that it never saw. failure: why the law is not safe."""

    law: str
    error: float = math.inf
    failure: str | None = None
    program: Program | None = None
    gains: IncrementalLaw | None = None


class Designer:
    def __init__(self, goals: Goals, seed: int, progress: Callable[[str], object]) -> None:
        self.goals, self._progress, self._random = goals, progress, np.random.default_rng(seed)
        progress("Finding the operating points that the commands can hold")
        self.region = find_region(Dynamics(goals, goals.plant), self._random)
        members = [member for member in goals.plant.members if member is not goals.plant]
        regions = [self.region.of_member(Dynamics(goals, member)) for member in members]
        self.tuner = Tuner([self.region, *filter(None, regions)], self._random)

    def candidates(self, wanted: str) -> list[Candidate]:
        """The law that is wanted, after the simpler ones that it may fall back to."""
        return [self._candidate(law) for law in TRIED[wanted]]

    def _candidate(self, law: str) -> Candidate:
        self._progress(f"Tuning the {law} law")
        try:
            gains, failure = getattr(self.tuner, law)
        except CheckError as error:
            return Candidate(law, failure=str(error))
        program = incremental_program(gains, self.region.holding)
        return Candidate(law, self._error(running(gains)), failure and failure.reason, program, gains)

    @cached_property
    def _scoring(self) -> Scoring:
        return Scoring(self.region, draw(self.region, SCORED_EPISODES, 1 / 3, self._random), self.tuner.length)

    def _error(self, new_law: NewLaw) -> float:
        episodes = self._scoring.episodes
        samples = fly(self.region, episodes, new_law(self.region, episodes), np.random.default_rng(0))
        return float(self._scoring.residuals(flown(samples, self._scoring.length)).costs.sum())
