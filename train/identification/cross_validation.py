"""Blocked cross-validation on the training data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from .dataset import Array, Dataset
from .model import Model
from .segments import NOTHING, Segments, for_scoring, for_training, without
from .simulation_error import train

USUAL_HORIZON = 200
STAGE_ITERATIONS = 12
_SHORT_HORIZON = 50
_BLOCKS = 6
_MAX_SCORED_RUN = 6000
_MAX_SCORED_ROWS = 20_000
_GIVE_UP = 1.25


@dataclass(frozen=True, eq=False)
class Fold:
    pieces: list[slice]  # the rows that may be fitted
    lead_in: list[Segments]  # shorter horizons, which have fewer local minima
    training: Segments
    scoring: Segments
    horizon: int


class Stage(NamedTuple):
    model: Model
    decay: float


Path = Callable[[Fold], Iterator[Stage]]
"""Fits one structure to a fold, yielding ever less regularised models."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """One stage of a path, with its model and its held-out errors on each fold."""

    label: str
    path: Path
    index: int
    stages: dict[Fold, Stage]
    errors: list[Array]

    @property
    def size(self) -> int:
        return len(next(iter(self.stages.values())).model.parameters)

    @cached_property
    def score(self) -> float:
        return score(self.errors)

    def stage(self, fold: Fold) -> Stage:
        """This stage on any fold, such as one with nothing held out."""
        if fold not in self.stages:
            self.stages[fold] = next(islice(self.path(fold), self.index, None))
        return self.stages[fold]


def make_folds(data: Dataset, horizon: int, random: np.random.Generator) -> list[Fold]:
    """A short log holds out each block in turn. A longer one needs fewer folds for as sure an answer."""
    values = len(data) * len(data.outputs)
    count = _BLOCKS if values <= 2500 else 3 if values <= 10_000 else 2
    chosen = [(2 * index + 1) * _BLOCKS // (2 * count) for index in range(count)]
    blocks = [slice(len(data) * index // _BLOCKS, len(data) * (index + 1) // _BLOCKS) for index in chosen]
    return [make_fold(data, block, horizon, random) for block in blocks]


def make_fold(data: Dataset, block: slice, horizon: int, random: np.random.Generator) -> Fold:
    """Holds out `block`. With `NOTHING` held out, it scores the rows that it trains on."""
    # Several outputs make a step dearer, which leaves room for less overlap.
    samples = max(min(len(data) * 3 // 2, 4000), 3000 // len(data.outputs), 6 * horizon if horizon > 1000 else 0)
    lead_in = [_SHORT_HORIZON, *([USUAL_HORIZON] if horizon > 2 * USUAL_HORIZON else [])]
    scored = slice(0, len(data)) if block is NOTHING else block
    # Runs that start well before a short block show the drift that the block alone would hide.
    leads = (0, horizon // 2, horizon) if scored.stop - scored.start < 2 * horizon else (0,)
    return Fold(
        without(data.records, block),
        [for_training(data, block, short, min(samples, 4000), random) for short in lead_in],
        for_training(data, block, horizon, samples, random),
        for_scoring(data, scored, _MAX_SCORED_RUN, _MAX_SCORED_ROWS, leads),
        horizon,
    )


def relax(
    model: Model, segments: Segments, decays: Sequence[float], iterations: int = STAGE_ITERATIONS
) -> Iterator[Stage]:
    """Follow `decays` from strong to weak, each fit starting from the last."""
    for decay in decays:
        model = train(model, segments, decay, iterations)
        yield Stage(model, decay)


def cross_validate(label: str, path: Path, folds: Sequence[Fold], least: int) -> list[Candidate]:
    """A candidate for each stage. After `least` of them, the path is left once its error is well above its best."""
    candidates: list[Candidate] = []
    for index, stages in enumerate(zip(*map(path, folds), strict=True)):
        errors = [free_run_errors(stage.model, fold.scoring) for stage, fold in zip(stages, folds, strict=True)]
        candidates.append(Candidate(label, path, index, dict(zip(folds, stages, strict=True)), errors))
        if len(candidates) >= least and candidates[-1].score > _GIVE_UP * best_stage(candidates).score:
            break
    return candidates


def best_stage(candidates: Sequence[Candidate]) -> Candidate:
    """Of stages that score about the same, the earliest."""
    best = min(candidate.score for candidate in candidates)
    return next(candidate for candidate in candidates if candidate.score <= 1.005 * best)


def free_run_errors(model: Model, segments: Segments) -> Array:
    with np.errstate(all="ignore"):
        return np.nan_to_num((model.run(segments).outputs - segments.measured)[segments.scored], nan=1e6)


def score(errors: Sequence[Array]) -> float:
    """Standardised RMSE: the geometric mean over the outputs, then the mean over the folds."""
    return float(np.mean([np.exp(np.log(np.mean(fold**2, axis=0) + 1e-12).mean() / 2) for fold in errors]))
