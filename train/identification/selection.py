"""From cross-validated candidates to the models that ship."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .cross_validation import USUAL_HORIZON, Candidate, Fold, best_stage, free_run_errors, score
from .dataset import Array, Dataset
from .model import Model
from .networks import Network
from .segments import NOTHING, Segments, for_scoring, for_training
from .simulation_error import train, work_per_iteration
from .torch_dynamics import cell_iterations

_ALONE = 1.25  # nothing outvotes a single network where it strays
_LUCK = 25.0  # over the square root of rows times members
_PER_MEMBER = 0.003  # the gain that pays for another member
_WORST_MEMBER = 2.0  # times the best candidate's error
_WORTHWHILE = 0.95  # times the linear model's error
_STRAYED = 1.3  # times the error of the best fold's model
_MAX_POLISH_ROWS = 20_000
_POLISH_WORK = 30.0  # at an effort of one
_MAX_CELL_ROWS = 10_000
_CELL_ITERATIONS = 40


def combine(predictions: Sequence[Array]) -> Array:
    """A committee's answer: the mean of its middle members, so that those that stray do no harm."""
    dropped = trimmed(len(predictions))
    return np.asarray(np.sort(predictions, axis=0)[dropped : len(predictions) - dropped].mean(axis=0))


def trimmed(members: int) -> int:
    """How many of a committee's answers are dropped at each end."""
    return (members + 1) // 4


def held_out_errors(members: Sequence[Candidate]) -> list[Array]:
    return [combine(errors) for errors in zip(*(member.errors for member in members), strict=True)]


def choose_committee(paths: Sequence[Sequence[Candidate]], max_weights: int, rows: int) -> list[Candidate]:
    """The best few candidates, at most one from each path.

    Averaging does part of the work of weight decay, so committees that skip the early stages are tried too.
    A small committee may owe its score to luck, the more so on a short log, so it is handicapped.
    """
    committees = []
    for skipped in range(max(map(len, paths))):
        ranked = sorted((best_stage(path[skipped:]) for path in paths if path[skipped:]), key=lambda t: t.score)
        members: list[Candidate] = []
        for candidate in ranked:
            affordable = sum(member.size for member in members) + candidate.size <= max_weights
            if affordable and candidate.score <= _WORST_MEMBER * ranked[0].score:
                members.append(candidate)
                if len(members) % 2:
                    committees.append(members.copy())

    def expected_error(members: list[Candidate]) -> float:
        luck = 1 + _LUCK / np.sqrt(rows * len(members))
        risk = _ALONE if len(members) == 1 else 1 + _PER_MEMBER * len(members)
        return float(score(held_out_errors(members)) * luck * risk)

    return min(committees, key=expected_error)


def unfamiliar_inputs(data: Dataset) -> Segments:
    """Runs on the logged inputs played backwards, each channel shifted differently. Their true outputs are unknown."""
    segments = for_scoring(data, slice(0, len(data)), 1000, 5000)
    channels = data.inputs.values[::-1].T
    values = np.column_stack([np.roll(u, k * len(u) // (len(channels) + 1)) for k, u in enumerate(channels)])
    priming = segments.rows[segments.primed]
    values[priming] = data.inputs.values[priming]
    return replace(segments, data=replace(data, inputs=replace(data.inputs, values=values)))


def disagreement(members: Sequence[Candidate], folds: Sequence[Fold], unfamiliar: Segments) -> float:
    """How far the folds' models differ on new inputs. A log with a few long steps hides this from validation."""
    runs = np.array([combine([free_run_errors(m.stage(fold).model, unfamiliar) for m in members]) for fold in folds])
    return score(list(runs - runs.mean(axis=0)))


def choose_linear(candidates: Sequence[Candidate], folds: Sequence[Fold], unfamiliar: Segments) -> Candidate:
    def expected_error(candidate: Candidate) -> float:
        return float(np.hypot(candidate.score, disagreement([candidate], folds, unfamiliar)) * candidate.size**0.01)

    return min(candidates, key=expected_error)


def beats_linear(members: Sequence[Candidate], linear: Candidate, folds: Sequence[Fold], unfamiliar: Segments) -> bool:
    """Networks must be clearly better on held-out rows, and their disagreement alone must not undo the gain."""
    linear_error = np.hypot(linear.score, disagreement([linear], folds, unfamiliar))
    better = score(held_out_errors(members)) < _WORTHWHILE * linear.score
    return bool(better and disagreement(members, folds, unfamiliar) < linear_error)


def refit(candidate: Candidate, full_fold: Fold, effort: float, random: np.random.Generator) -> Model:
    """Fit again with nothing held out. Keeps a fold's model if that runs better over the whole log."""

    def error(model: Model) -> float:
        return score([free_run_errors(model, full_fold.scoring)])

    stages = list(candidate.stages.values())
    best = min((stage.model for stage in stages), key=error)
    decay = stages[0].decay
    data, segments = full_fold.training.data, full_fold.training
    if isinstance(best.dynamics, Network):
        replayed = candidate.stage(full_fold).model
        best = replayed if error(replayed) < _STRAYED * error(best) else best
        if len(data) <= segments.rows.size:
            return best
        # The search saw a sample of a long log. More rows bear out more detail, and so want less decay.
        segments = for_training(data, NOTHING, full_fold.horizon, _MAX_POLISH_ROWS // len(data.outputs), random)
        decay *= full_fold.training.rows.size / segments.rows.size
        iterations = int(np.clip(effort * _POLISH_WORK / work_per_iteration(best, segments), 5, 300))
    else:
        segments = for_training(data, NOTHING, USUAL_HORIZON, min(_MAX_CELL_ROWS, 4 * len(data)), random)
        iterations = cell_iterations(_CELL_ITERATIONS, effort)
    return min(best, train(best, segments, decay, iterations, tolerance=2e-4), key=error)
