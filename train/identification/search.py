"""The search over orders, widths and weight decays for each kind of model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from . import linear as starts
from .cross_validation import USUAL_HORIZON, Candidate, Fold, Path, Stage, best_stage, cross_validate, relax, score
from .dataset import Dataset, Indices
from .gru import gru
from .model import Model, poles
from .networks import SHARP, SMOOTH, Prior, add_units, weights_per_unit
from .segments import NOTHING, for_training
from .selection import choose_committee, held_out_errors
from .simulation_error import anchored, train
from .torch_dynamics import train_cell

Start = Callable[[Dataset, Sequence[slice], int, Indices], Model]

_CAUTIOUS_DECAYS = (1000.0, 30.0, 3.0)
_LINEAR_DECAYS = (0.3, 1e-3)
_NETWORK_DECAYS = (0.5, 5e-2, 5e-3, 5e-4, 2e-5)
_MAX_HORIZON = 2000
_STRUCTURES = [(kind, order) for order in (2, 3, 4, 6, 8) for kind in ("narx", "state-space")] + [("narx", 1)]
_STARTS: dict[str, Start] = {"narx": starts.arx, "state-space": starts.subspace}
_MAX_BASES = 4
_GRU_UNITS = (2, 4, 8)
_CELL_DECAYS = (2e-2, 1e-3, 5e-5)
_SHORT_LOG = 2500
_WORK_PER_EFFORT = 50.0


class Recipe(NamedTuple):
    prior: Prior
    units: int
    short_horizon: bool
    bases: int  # how many of the best structures to try it on


# A short log holds few long runs but many short ones, and wants many different models to take the middle of.
_SHORT_LOG_RECIPES = (
    Recipe(SHARP, 8, True, _MAX_BASES),
    Recipe(SMOOTH, 8, False, 2),
    Recipe(SHARP, 8, True, _MAX_BASES),
    Recipe(SHARP, 8, False, 2),
    *[Recipe(SHARP, 8, True, _MAX_BASES)] * 4,
)
_LONG_LOG_RECIPES = (
    Recipe(SMOOTH, 8, False, _MAX_BASES),
    Recipe(SHARP, 12, True, 2),
    Recipe(SMOOTH, 16, False, 2),
    Recipe(SHARP, 8, False, 2),
    *[Recipe(SMOOTH, 8, False, 2)] * 4,
)


def choose_horizon(data: Dataset, random: np.random.Generator) -> int:
    """Long enough for the slowest mode of a simple linear model to play out."""
    pilot = starts.arx(data, data.records, 2, np.zeros(len(data.inputs), dtype=np.int64))
    for horizon in (USUAL_HORIZON // 8, USUAL_HORIZON):
        pilot = train(pilot, for_training(data, NOTHING, horizon, 3000, random), 0.0, 10)
    slowest = 1 / max(1 - np.abs(poles(pilot, data)).max(), 1e-6)
    longest = max(record.stop - record.start for record in data.records)
    return int(max(USUAL_HORIZON, min(3 * slowest, _MAX_HORIZON, longest, len(data) / 3)))


@dataclass
class Search:
    """Tries the likeliest structures first and stops when its effort is spent.

    Effort is counted in arithmetic, never read from a clock, so a seed gives the same model on a busy machine.
    """

    data: Dataset
    folds: list[Fold]
    max_weights: int
    effort: float
    random: np.random.Generator
    report: Callable[[str, float], None]
    spent: float = 0.0  # in efforts
    linear: dict[tuple[str, int], Candidate] = field(default_factory=dict)

    def try_linear(self) -> list[Candidate]:
        dead_times = np.zeros(len(self.data.inputs), dtype=np.int64)
        suspected = starts.find_dead_times(self.data)
        if suspected.any():
            without, delayed = (self._fit_linear("narx", 2, times) for times in (dead_times, suspected))
            if without and delayed and delayed.score < 0.97 * without.score:
                dead_times = suspected
        for kind, order in _STRUCTURES:
            affordable = (
                self.spent < 0.15 * self.effort
                or order <= 2
                or (kind == "state-space" and order <= 4 + len(self.data.outputs) // 2)
            )
            if affordable and (candidate := self._fit_linear(kind, order, dead_times)):
                self.linear[kind, order] = candidate
        return list(self.linear.values())

    def try_networks(self, kinds: Sequence[str]) -> list[list[Candidate]]:
        """Add a tanh layer to the linear models, then try the best of those again in other ways."""
        queues = [
            sorted((t for (k, _), t in self.linear.items() if k == kind), key=lambda t: t.score * t.size**0.3)
            for kind in kinds
        ]
        bases = [queue[rank] for rank in range(max(map(len, queues))) for queue in queues if rank < len(queue)]
        first, *others = _SHORT_LOG_RECIPES if len(self.data) <= _SHORT_LOG else _LONG_LOG_RECIPES
        paths: list[list[Candidate]] = []
        scores: dict[Candidate, float] = {}
        halfway = (self.spent + self.effort) / 2
        for base in bases[: _MAX_BASES + 2]:
            if (self.spent < halfway or len(paths) < len(kinds)) and (path := self._fit_network(base, first)):
                paths.append(path)
                scores[base] = best_stage(path).score
        leaders = sorted(scores, key=scores.__getitem__)[:_MAX_BASES]
        for index, recipe in enumerate(others):
            # By now both priors have been tried.
            if index == 1 and paths and not self._promising(paths):
                break
            for base in leaders[: recipe.bases]:
                if self.spent < self.effort and (path := self._fit_network(base, recipe)):
                    paths.append(path)
        return paths

    def try_grus(self) -> list[list[Candidate]]:
        models = {units: gru(self.data, units, self.random) for units in _GRU_UNITS}
        allowed = {units: model for units, model in models.items() if len(model.parameters) <= self.max_weights}
        return [self.try_cell(f"GRU, {units} units", model) for units, model in allowed.items()]

    def try_cell(self, label: str, model: Model) -> list[Candidate]:
        """A PyTorch cell costs some ten times as much to train, so it is validated on fewer folds."""
        folds = self.folds[1::3] if len(self.data) <= _SHORT_LOG else self.folds[1:2]
        return self._validate(label, lambda fold: train_cell(model, fold, _CELL_DECAYS, self.effort), folds, 2)

    def _promising(self, paths: list[list[Candidate]]) -> bool:
        committee = choose_committee(paths, self.max_weights, len(self.data))
        return score(held_out_errors(committee)) < min(candidate.score for candidate in self.linear.values())

    def _fit_linear(self, kind: str, order: int, dead_times: Indices) -> Candidate | None:
        start = _STARTS[kind]
        if not all(starts.supports(start, self.data, fold.pieces, order) for fold in self.folds):
            return None
        if len(start(self.data, self.folds[0].pieces, order, dead_times).parameters) > self.max_weights:
            return None

        def unbounded(fold: Fold) -> Iterator[Stage]:
            # Where disturbances dominate, least squares is hard to beat, so the path starts close to it.
            fitted = anchored(start(self.data, fold.pieces, order, dead_times), fold.training)
            cautious = list(relax(fitted, fold.training, _CAUTIOUS_DECAYS, 4))
            yield from cautious
            model = replace(fitted, work=cautious[-1].model.work)
            for segments in fold.lead_in:
                model = train(anchored(model, segments), segments, 1e-2, 8)
            yield from relax(anchored(model, fold.training), fold.training, _LINEAR_DECAYS)

        def path(fold: Fold) -> Iterator[Stage]:
            return (Stage(starts.bounded(model, fold.training), decay) for model, decay in unbounded(fold))

        delay = f", dead time {'/'.join(map(str, dead_times))}" if dead_times.any() else ""
        return best_stage(self._validate(f"linear {kind}, order {order}{delay}", path, self.folds, 4))

    def _fit_network(self, base: Candidate, recipe: Recipe) -> list[Candidate]:
        seed = self.random.integers(2**32)
        units = min(recipe.units, (self.max_weights - base.size) // weights_per_unit(base.stage(self.folds[0]).model))

        def path(fold: Fold) -> Iterator[Stage]:
            segments = fold.lead_in[-1] if recipe.short_horizon else fold.training
            linear = anchored(base.stage(fold).model, segments)
            model = add_units(linear, units, recipe.prior, segments, np.random.default_rng(seed))
            return relax(model, segments, _NETWORK_DECAYS)

        label = f"{base.label.removeprefix('linear ')}, {units} units"
        return self._validate(label, path, self.folds, 4) if units > 0 else []

    def _validate(self, label: str, path: Path, folds: Sequence[Fold], least: int) -> list[Candidate]:
        candidates = cross_validate(label, path, folds, least)
        self.spent += sum(stage.model.work for stage in candidates[-1].stages.values()) / _WORK_PER_EFFORT
        self.report(label, min(1.0, self.spent / self.effort))
        return candidates
