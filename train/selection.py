"""From cross-validated trials to the models that ship."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .dataset import Array, Dataset
from .levenberg import train, work_per_iteration
from .model import Model
from .networks import Network
from .segments import NOTHING, Segments, for_scoring, for_training
from .validation import Fold, Trial, free_run_errors, score

_COMMITTEE_SIZES = (1, 3, 5)
_WORST_MEMBER = 2.0  # times the best trial's error
_WORTHWHILE = 0.95  # times the linear model's error
_MOST_POLISH_ROWS = 30_000
_WEAK_DECAY = 1e-3


def combine(predictions: Sequence[Array]) -> Array:
    """A committee's answer: the mean without the highest and the lowest, so that one stray member does no harm."""
    ordered = np.sort(predictions, axis=0)
    return np.asarray((ordered[1:-1] if len(ordered) > 2 else ordered).mean(axis=0))


def held_out_errors(members: Sequence[Trial]) -> list[Array]:
    return [combine(errors) for errors in zip(*(member.errors for member in members), strict=True)]


def choose_committee(trials: Sequence[Trial], max_weights: int, rows: int) -> list[Trial]:
    """The best trial, or the best few. On a short log the best one was partly lucky, so it is handicapped."""
    members: list[Trial] = []
    ranked = sorted(trials, key=lambda trial: trial.score)
    for trial in ranked:
        if trial.score <= _WORST_MEMBER * ranked[0].score and sum(m.size for m in members) + trial.size <= max_weights:
            members.append(trial)

    def expected_error(size: int) -> float:
        return float(score(held_out_errors(members[:size])) * (1 + 5 / np.sqrt(rows * size)) * (1 + 0.005 * size))

    return members[: min((size for size in _COMMITTEE_SIZES if size <= len(members)), key=expected_error)]


def unfamiliar_inputs(data: Dataset) -> Segments:
    """Runs on the logged inputs played backwards, each channel shifted differently. Their true outputs are unknown."""
    segments = for_scoring(data, slice(0, len(data)), 1000, 5000)
    channels = data.inputs.values[::-1].T
    values = np.column_stack([np.roll(u, k * len(u) // (len(channels) + 1)) for k, u in enumerate(channels)])
    priming = segments.rows[segments.primed]
    values[priming] = data.inputs.values[priming]
    return replace(segments, data=replace(data, inputs=replace(data.inputs, values=values)))


def disagreement(members: Sequence[Trial], folds: Sequence[Fold], unfamiliar: Segments) -> float:
    """How far the folds' models differ on new inputs. A log with a few long steps hides this from validation."""
    runs = np.array([combine([free_run_errors(m.stage(fold).model, unfamiliar) for m in members]) for fold in folds])
    return score(list(runs - runs.mean(axis=0)))


def choose_linear(trials: Sequence[Trial], folds: Sequence[Fold], unfamiliar: Segments) -> Trial:
    def expected_error(trial: Trial) -> float:
        return float(np.hypot(trial.score, disagreement([trial], folds, unfamiliar)) * trial.size**0.01)

    return min(trials, key=expected_error)


def beats_linear(members: Sequence[Trial], linear: Trial, folds: Sequence[Fold], unfamiliar: Segments) -> bool:
    """Networks must be clearly better on held-out rows, and their disagreement alone must not undo the gain."""
    linear_error = np.hypot(linear.score, disagreement([linear], folds, unfamiliar))
    better = score(held_out_errors(members)) < _WORTHWHILE * linear.score
    return bool(better and disagreement(members, folds, unfamiliar) < linear_error)


def refit(trial: Trial, whole: Fold, effort: float, random: np.random.Generator) -> Model:
    """Fit again with nothing held out. Keeps a fold's model if that runs better over the whole log."""

    def error(model: Model) -> float:
        return score([free_run_errors(model, whole.scoring)])

    stages = list(trial.stages.values())
    best, decay = min((stage.model for stage in stages), key=error), stages[0].decay
    data, segments = whole.training.data, whole.training
    if isinstance(best.dynamics, Network):
        models = [trial.stage(whole).model, best]
        if len(data) > segments.rows.size:
            # The search saw a sample of a long log. More rows bear out more detail, and so want less decay.
            segments = for_training(data, NOTHING, whole.horizon, _MOST_POLISH_ROWS, random)
            decay *= whole.training.rows.size / segments.rows.size
        if segments is whole.training and decay > _WEAK_DECAY:
            return min(models, key=error)
        best = min(models, key=error)
        iterations = int(np.clip(effort / work_per_iteration(best, segments), 5, 300))
    else:
        iterations = 40
    return min(best, train(best, segments, decay, iterations, tolerance=2e-4), key=error)
