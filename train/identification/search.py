"""The search over orders, widths and weight decays for each kind of model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from . import linear as starts
from .criterion import Criterion
from .cross_validation import STAGE_ITERATIONS, Candidate, Fold, Path, Stage, best_stage, cross_validate, relax, score
from .dataset import Dataset, Indices
from .growth import grow
from .gru import gru
from .model import Model, poles
from .networks import SHARP, SMOOTH, Prior, add_units, network_of, weights_per_unit
from .segments import SHORT_LOG
from .selection import choose_committee, doubt_of_input_units, held_out_errors, integrators, margin
from .simulation_error import affordable_iterations, anchored, train, work_per_iteration
from .torch_dynamics import train_cell

Enough = Callable[[list[Candidate]], bool]  # whether to leave a path after these stages

_CAUTIOUS_DECAYS = (1000.0, 30.0, 3.0)
_LINEAR_DECAYS = (0.3, 1e-3)
_NETWORK_DECAYS = (0.5, 5e-2, 5e-3, 5e-4, 2e-5)
_PREDICTOR_DECAY = 1e-5
_LINEAR_ITERATIONS = 40  # about as many as a whole path takes
_ORDERS = (2, 3, 4, 6, 8)
_ORDERS_OF_MANY_OUTPUTS = (10, 12, 16, 20)
_MAX_BASES = 4
_LARGE_BASE = 400  # weights: on such a linear model, even the first wide layers take minutes
_GRU_UNITS = (2, 4, 8)
_CELL_DECAYS = (2e-2, 1e-3, 5e-5)
_WORK_PER_EFFORT = (25.0, 60.0)  # for few signals, and the most for many
_ITERATIONS_PER_EFFORT = 100  # of a second-order linear model
_GIVE_UP = 1.25
_NEAR_ONE = 0.01  # a predictor's pole that may be an integrator
_AT_THE_NOISE = 1.06
_INTEGRATOR_FAVOUR = 0.75


class Structure(NamedTuple):
    kind: str
    order: int
    dead_times: tuple[int, ...]
    integrators: int = 0

    def __str__(self) -> str:
        delay = f", dead time {'/'.join(map(str, self.dead_times))}" if any(self.dead_times) else ""
        exact = f", {self.integrators} integrator{'s' if self.integrators > 1 else ''}" if self.integrators else ""
        return f"{self.kind}, order {self.order}{exact}{delay}"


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


@dataclass
class Search:
    """Tries the likeliest structures first and stops when its effort is spent.

    Effort is counted in arithmetic, never read from a clock, so a seed gives the same model on a busy machine.
    """

    data: Dataset
    criterion: Criterion
    folds: list[Fold]
    max_weights: int
    effort: float
    random: np.random.Generator
    report: Callable[[str, float], None]
    spent: float = 0.0  # in efforts
    linear: dict[Structure, Candidate] = field(default_factory=dict)
    _tried: dict[Structure, Candidate | None] = field(default_factory=dict, init=False)
    remarks: list[str] = field(default_factory=list)  # on models that were ruled out

    def try_linear(self) -> list[Candidate]:
        dead_times = self._choose_dead_times()
        outputs = len(self.data.outputs)
        structures = [(kind, order) for order in _ORDERS for kind in ("narx", "state-space")]
        structures += [("state-space", order) for order in _ORDERS_OF_MANY_OUTPUTS if order <= 2 * outputs]
        for kind, order in [*structures, ("narx", 1)]:
            affordable = (
                self.spent < 0.15 * self.effort
                or order <= 2
                or (kind == "state-space" and (order <= 4 or (order <= 2 * outputs and self.spent < self.effort)))
                or (not self.criterion.runs_free and order <= 4)
            )
            structure = Structure(kind, order, dead_times)
            while affordable and self._order_still_pays(order) and (candidate := self._fit_linear(structure)):
                self.linear[structure] = candidate
                if not self._may_integrate(candidate, structure.integrators + 1):
                    break
                structure = structure._replace(integrators=structure.integrators + 1)
        return list(self.linear.values())

    def try_networks(self, kinds: Sequence[str]) -> list[list[Candidate]]:
        """Grow small tanh layers on the best linear models. Unless that leaves only noise, try wide random ones too."""
        ranked = sorted(self.linear, key=self._promise)
        queues = [[self.linear[structure] for structure in ranked if structure.kind == kind] for kind in kinds]
        bases = [queue[rank] for rank in range(max(map(len, queues))) for queue in queues if rank < len(queue)]
        paths: list[list[Candidate]] = []
        if self.criterion.runs_free and bases and integrators(bases[0].model):
            paths = [path for base in bases[:3] if (path := self._grow(base, affine=True))]
            if paths and (free := self._grow(bases[0])):
                if rejection := doubt_of_input_units(paths, free, self.folds):
                    self.remarks.append(rejection)
                    return paths
                paths.append(free)
        for base in bases[: 3 if self.criterion.runs_free else 6]:
            if (not paths or self.spent < (0.4 if self.criterion.runs_free else 1) * self.effort) and (
                path := self._grow(base)
            ):
                paths.append(path)
                if self.criterion.runs_free and self._at_the_noise(paths):
                    return paths
        is_spent = paths and self.spent > self.effort and len(bases[0].model.parameters) > _LARGE_BASE
        if self.criterion.runs_free and not is_spent:
            paths += self._try_recipes(bases, len(kinds))
        return paths

    @cached_property
    def _work_per_effort(self) -> float:
        fold = self.folds[0]
        usual = starts.arx(self.data, fold.pieces, 2, self.criterion.earliest)
        work = _ITERATIONS_PER_EFFORT * len(self.folds) * work_per_iteration(usual, fold.training)
        return float(np.clip(work, *_WORK_PER_EFFORT))

    @property
    def _is_large(self) -> bool:
        return self._work_per_effort > _WORK_PER_EFFORT[0]

    def _promise(self, structure: Structure) -> float:
        """Less is better. In a free run, a linear model makes up for friction by letting an integrator leak."""
        candidate = self.linear[structure]
        if not self.criterion.runs_free:
            return float(candidate.score * candidate.size**0.03)
        return float(candidate.score * candidate.size**0.3 * _INTEGRATOR_FAVOUR**structure.integrators)

    def _try_recipes(self, bases: list[Candidate], least: int) -> list[list[Candidate]]:
        """Add a tanh layer to each linear model, then try the best of those again in other ways."""
        first, *others = _SHORT_LOG_RECIPES if len(self.data) <= SHORT_LOG else _LONG_LOG_RECIPES
        paths: list[list[Candidate]] = []
        scores: dict[Candidate, float] = {}
        halfway = (self.spent + self.effort) / 2
        for base in bases[: _MAX_BASES + 2]:
            if (self.spent < halfway or (len(paths) < least and not self._is_large)) and (
                path := self._fit_network(base, first)
            ):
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
        folds = self.folds[1::3] if len(self.data) <= SHORT_LOG else self.folds[1:2]
        return self._validate(
            label, lambda fold: train_cell(model, fold, _CELL_DECAYS, self.effort), folds, _worse_after(2)
        )

    def _promising(self, paths: list[list[Candidate]]) -> bool:
        committee = choose_committee(paths, self.max_weights).best
        return score(held_out_errors(committee)) < min(candidate.score for candidate in self.linear.values())

    def _at_the_noise(self, paths: list[list[Candidate]]) -> bool:
        best = min((*self.linear.values(), *map(best_stage, paths)), key=lambda candidate: candidate.score)
        return best.score < _AT_THE_NOISE * best.noise

    def _order_still_pays(self, order: int) -> bool:
        """High orders are dear, and are tried only while the last two orders have gained something."""

        def best_below(limit: int) -> float:
            return min((t.score for s, t in self.linear.items() if s.order < limit), default=np.inf)

        # A NARX model's order is for each output, and a state-space model's for all of them.
        return order <= max(4, len(self.data.outputs)) or margin(self.folds[0]) * best_below(order) < best_below(
            order // 2
        )

    def _may_integrate(self, candidate: Candidate, count: int) -> bool:
        near = 1 / self.criterion.horizon if self.criterion.runs_free else _NEAR_ONE
        return count <= min(len(self.data.outputs), int(np.sum(np.abs(1 - poles(candidate.model, self.data)) < near)))

    def _choose_dead_times(self) -> tuple[int, ...]:
        def error(dead_times: Indices) -> float:
            candidate = self._fit_linear(Structure("narx", 2, tuple(dead_times)))
            return candidate.score if candidate else np.inf

        earliest, suspected = self.criterion.earliest, self.criterion.suspected
        if (suspected == earliest).all():
            return tuple(earliest)
        if self.criterion.runs_free:
            return tuple(suspected if error(suspected) < 0.97 * error(earliest) else earliest)
        # A faint first response is easily missed, and a model that starts too late cannot make up for it.
        options = {tuple(np.maximum(suspected - sooner, earliest)) for sooner in (0, 1, 2, suspected)}
        errors = {option: error(np.array(option)) for option in sorted(options)}
        return next(option for option in errors if errors[option] <= margin(self.folds[0]) * min(errors.values()))

    def _start(self, structure: Structure, fold: Fold) -> Model:
        arguments = self.data, fold.pieces, structure.order, np.array(structure.dead_times)
        narx = structure.kind == "narx"
        model = starts.arx(*arguments) if narx else starts.subspace(*arguments, self.criterion.runs_free)
        for _ in range(structure.integrators):
            model = starts.with_integrator(model)
        return model

    def _fit_linear(self, structure: Structure) -> Candidate | None:
        if structure not in self._tried:
            self._tried[structure] = self._validate_linear(structure)
        return self._tried[structure]

    def _validate_linear(self, structure: Structure) -> Candidate | None:
        if not all(starts.supports(structure.kind, self.data, fold.pieces, structure.order) for fold in self.folds):
            return None
        if len(self._start(structure, self.folds[0]).parameters) > self.max_weights:
            return None

        def unbounded(fold: Fold) -> Iterator[Stage]:
            fitted = anchored(self._start(structure, fold), fold.training)
            iterations = affordable_iterations(fitted, fold.training, _LINEAR_ITERATIONS, self.effort)
            if not self.criterion.runs_free:
                yield Stage(
                    train(fitted, fold.training, _PREDICTOR_DECAY, iterations, tolerance=2e-4), _PREDICTOR_DECAY
                )
                return
            if iterations < _LINEAR_ITERATIONS:
                yield Stage(fitted, _CAUTIOUS_DECAYS[0])
                yield from relax(fitted, fold.training, _LINEAR_DECAYS[:1], iterations)
                return
            # Where disturbances dominate, least squares is hard to beat, so the path starts close to it.
            cautious = list(relax(fitted, fold.training, _CAUTIOUS_DECAYS, 4))
            yield from cautious
            model = replace(fitted, work=cautious[-1].model.work)
            for segments in fold.lead_in:
                model = train(anchored(model, segments), segments, 1e-2, 8)
            yield from relax(anchored(model, fold.training), fold.training, _LINEAR_DECAYS)

        def path(fold: Fold) -> Iterator[Stage]:
            return (Stage(starts.bounded(model, fold.training), decay) for model, decay in unbounded(fold))

        return best_stage(self._validate(f"linear {structure}", path, self.folds, _worse_after(4)))

    def _grow(self, base: Candidate, affine: bool = False) -> list[Candidate]:
        seed = self.random.integers(2**32)
        if (most := self._room_for_units(base)) < 1:
            return []

        def path(fold: Fold) -> Iterator[Stage]:
            return grow(base.stage(fold).model, fold, most, affine, self.effort, np.random.default_rng(seed))

        def enough(candidates: list[Candidate]) -> bool:
            scores = [base.score, *(candidate.score for candidate in candidates)]
            stalled = len(scores) > 2 and min(scores[:-2]) < margin(self.folds[0]) * min(scores[-2:])
            return stalled or self.spent > self.effort

        structure = base.label.removeprefix("linear ") + (", linear in the inputs" if affine else "")
        return [
            replace(candidate, label=f"{structure}, {_units(network_of(candidate.model).units)}")
            for candidate in self._validate(f"{structure}, growing", path, self.folds, enough)
        ]

    def _room_for_units(self, base: Candidate) -> int:
        return (self.max_weights - len(base.model.parameters)) // weights_per_unit(base.model)

    def _fit_network(self, base: Candidate, recipe: Recipe) -> list[Candidate]:
        seed = self.random.integers(2**32)
        units = min(recipe.units, self._room_for_units(base))

        def path(fold: Fold) -> Iterator[Stage]:
            segments = fold.lead_in[-1] if recipe.short_horizon else fold.training
            linear = anchored(base.stage(fold).model, segments)
            model = add_units(linear, units, recipe.prior, segments, np.random.default_rng(seed))
            iterations = affordable_iterations(model, segments, STAGE_ITERATIONS, self.effort)
            return relax(model, segments, _NETWORK_DECAYS, iterations)

        label = f"{base.label.removeprefix('linear ')}, {_units(units)}"
        return self._validate(label, path, self.folds, _worse_after(4)) if units > 0 else []

    def _validate(self, label: str, path: Path, folds: Sequence[Fold], enough: Enough) -> list[Candidate]:
        before = self.spent
        candidates: list[Candidate] = []
        for candidate in cross_validate(label, path, folds):
            candidates.append(candidate)
            self.spent = before + sum(stage.model.work for stage in candidate.stages.values()) / self._work_per_effort
            self.report(label, min(1.0, self.spent / self.effort))
            if enough(candidates):
                break
        return candidates


def _worse_after(least: int) -> Enough:
    return lambda candidates: (
        len(candidates) >= least and candidates[-1].score > _GIVE_UP * best_stage(candidates).score
    )


def _units(count: int) -> str:
    return f"{count} unit{'s' if count > 1 else ''}"
