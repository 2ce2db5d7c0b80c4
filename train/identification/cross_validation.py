"""Blocked cross-validation on the training data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from .criterion import Criterion
from .dataset import Array, Dataset
from .model import Model
from .residuals import whitened
from .segments import (
    NOTHING,
    SHORT_LOG,
    USUAL_HORIZON,
    Segments,
    after,
    for_prediction,
    for_scoring,
    for_training,
    usual_warmup,
    within,
    without,
)
from .simulation_error import evaluate, train

STAGE_ITERATIONS = 12
_SHORT_HORIZON = 50
_BLOCKS = 6
_MAX_SCORED_RUN = 6000
_MAX_SCORED_ROWS = 20_000
_MAX_PREDICTED_VALUES = 8000


@dataclass(frozen=True, eq=False)
class Fold:
    block: slice  # the rows that are scored
    pieces: list[slice]  # the rows that may be fitted
    lead_in: list[Segments]  # shorter horizons, which have fewer local minima
    training: Segments
    scoring: Segments
    horizon: int
    blind: int  # rows at the start of each record that are not fitted

    @property
    def usual(self) -> Segments:
        """The training rows, in runs of about the usual horizon."""
        return self.lead_in[-1] if len(self.lead_in) > 1 else self.training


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
        return int(self.model.free.sum())

    @property
    def memory(self) -> int:
        """Its states, and the delayed inputs that it weighs."""
        return int(self.model.gain.shape[1]) + len(self.model.taps)

    @property
    def model(self) -> Model:
        """That of the first fold."""
        return next(iter(self.stages.values())).model

    @cached_property
    def score(self) -> float:
        return score(self.errors)

    @cached_property
    def noise(self) -> float:
        """The score of the part of the errors that their past does not predict."""
        folds = list(self.stages.items())[: len(self.errors)]
        with np.errstate(all="ignore"):
            return score([whitened(stage.model.run(f.scoring).outputs, f.scoring).values for f, stage in folds])

    def stage(self, fold: Fold) -> Stage:
        """This stage on any fold, such as one with nothing held out."""
        if fold not in self.stages:
            self.stages[fold] = next(islice(self.path(fold), self.index, None))
        return self.stages[fold]


def make_folds(data: Dataset, criterion: Criterion, random: np.random.Generator) -> list[Fold]:
    """A short log holds out each block in turn. A longer one needs fewer folds for as sure an answer."""
    values = len(data) * len(data.outputs)
    count = _BLOCKS if values <= SHORT_LOG else 3 if values <= 10_000 else 2
    chosen = [(2 * index + 1) * _BLOCKS // (2 * count) for index in range(count)]
    blocks = [slice(len(data) * index // _BLOCKS, len(data) * (index + 1) // _BLOCKS) for index in chosen]
    return [make_fold(data, block, criterion, random) for block in blocks]


def make_fold(data: Dataset, block: slice, criterion: Criterion, random: np.random.Generator) -> Fold:
    """Holds out `block`. With `NOTHING` held out, it scores the rows that it trains on."""
    horizon, blind = criterion.horizon, max(int(criterion.suspected.max()) - 1, 0)
    pieces = without([after(record, blind) for record in data.records], block)
    scored = slice(0, len(data)) if block is NOTHING else block
    if not criterion.runs_free:
        samples = max(_MAX_PREDICTED_VALUES // len(data.outputs), 2000)
        primed = within(data.records, slice(scored.start - usual_warmup(data), scored.stop))
        *shorter, training = (
            for_prediction(data, pieces, n, samples) for n in (_SHORT_HORIZON, USUAL_HORIZON, horizon)
        )
        scoring = for_prediction(data, primed, horizon, _MAX_SCORED_ROWS)
        return Fold(scored, pieces, shorter, training, scoring, horizon, blind)
    # Several outputs make a step dearer, which leaves room for less overlap.
    samples = max(min(len(data) * 3 // 2, 4000), 3000 // len(data.outputs), 6 * horizon if horizon > 1000 else 0)
    lead_in = [_SHORT_HORIZON, *([USUAL_HORIZON] if horizon > 2 * USUAL_HORIZON else [])]
    # Runs that start well before a short block show the drift that the block alone would hide.
    leads = (0, horizon // 2, horizon) if scored.stop - scored.start < 2 * horizon else (0,)
    return Fold(
        scored,
        pieces,
        [for_training(data, block, short, min(samples, 4000), random, blind) for short in lead_in],
        for_training(data, block, horizon, samples, random, blind),
        for_scoring(data, scored, _MAX_SCORED_RUN, _MAX_SCORED_ROWS, leads),
        horizon,
        blind,
    )


def relax(
    model: Model, segments: Segments, decays: Sequence[float], iterations: int = STAGE_ITERATIONS
) -> Iterator[Stage]:
    """Follow `decays` from strong to weak, each fit starting from the last."""
    for decay in decays:
        model = train(model, segments, decay, iterations)
        yield Stage(model, decay)


def cross_validate(label: str, path: Path, folds: Sequence[Fold]) -> Iterator[Candidate]:
    """A candidate for each stage, fitted when it is asked for."""
    for index, stages in enumerate(zip(*map(path, folds), strict=True)):
        errors = [errors_on(stage.model, fold.scoring) for stage, fold in zip(stages, folds, strict=True)]
        yield Candidate(label, path, index, dict(zip(folds, stages, strict=True)), errors)


def best_stage(candidates: Sequence[Candidate]) -> Candidate:
    """Of stages that score about the same, the earliest."""
    best = min(candidate.score for candidate in candidates)
    return next(candidate for candidate in candidates if candidate.score <= 1.005 * best)


def errors_on(model: Model, segments: Segments) -> Array:
    return np.nan_to_num(-evaluate(model, segments).residuals.values, nan=1e6)


def score(errors: Sequence[Array]) -> float:
    """Standardised RMSE: the geometric mean over the outputs, then the mean over the folds."""
    return float(np.mean([np.exp(np.log(np.mean(fold**2, axis=0) + 1e-12).mean() / 2) for fold in errors]))
