"""The search over orders, widths and weight decays for each kind of model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from . import starts
from .autodiff import train_cell
from .dataset import Dataset, Indices
from .gru import gru
from .levenberg import anchored, train
from .model import Model, linearise
from .networks import add_units, weights_per_unit
from .segments import NOTHING, for_training
from .validation import USUAL_HORIZON, Fold, Path, Stage, Trial, cross_validate, relax

Start = Callable[[Dataset, Sequence[slice], int, Indices], Model]

_CAUTIOUS_DECAYS = (1000.0, 30.0, 3.0)
_LINEAR_DECAYS = (0.3, 1e-3)
_NETWORK_DECAYS = (1.0, 0.15, 2e-2, 3e-3, 3e-4, 1e-5)
_LONGEST_HORIZON = 2000
_STRUCTURES = [(kind, order) for order in (2, 3, 4, 6, 8) for kind in ("narx", "state-space")] + [("narx", 1)]
_STARTS: dict[str, Start] = {"narx": starts.arx, "state-space": starts.subspace}
_UNITS = 8
_GRU_UNITS = (2, 4, 8)
_CELL_DECAYS = (3e-2, 3e-3, 3e-4, 3e-5)
_SHORT_LOG = 2500


def choose_horizon(data: Dataset, random: np.random.Generator) -> int:
    """Long enough for the slowest mode of a simple linear model to play out."""
    pilot = starts.arx(data, data.records, 2, np.zeros(len(data.inputs), dtype=np.int64))
    for horizon in (USUAL_HORIZON // 8, USUAL_HORIZON):
        pilot = train(pilot, for_training(data, NOTHING, horizon, 3000, random), 0.0, 10)
    state, inputs = np.zeros(pilot.gain.shape[1]), np.zeros(len(pilot.taps))
    transition, _ = linearise(pilot.dynamics, pilot.weights, state, inputs, len(data.outputs))
    slowest = 1 / max(1 - np.abs(np.linalg.eigvals(transition)).max(), 1e-6)
    longest = max(record.stop - record.start for record in data.records)
    return int(max(USUAL_HORIZON, min(3 * slowest, _LONGEST_HORIZON, longest, len(data) / 3)))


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
    report: Callable[[Trial, float], None]
    spent: float = 0.0
    linear: dict[tuple[str, int], Trial] = field(default_factory=dict)

    def try_linear(self) -> list[Trial]:
        dead_times = np.zeros(len(self.data.inputs), dtype=np.int64)
        suspected = starts.find_dead_times(self.data)
        if suspected.any():
            without, delayed = (self._fit_linear("narx", 2, times) for times in (dead_times, suspected))
            if without and delayed and delayed.score < 0.97 * without.score:
                dead_times = suspected
        for kind, order in _STRUCTURES:
            affordable = self.spent < 0.25 * self.effort or order <= 2 or (kind == "state-space" and order <= 6)
            if affordable and (trial := self._fit_linear(kind, order, dead_times)):
                self.linear[kind, order] = trial
        return list(self.linear.values())

    def try_networks(self, kinds: Sequence[str]) -> list[Trial]:
        """Add a tanh layer to the linear models, then try the best of those again, wider and from other weights."""
        queues = [
            sorted((t for (k, _), t in self.linear.items() if k == kind), key=lambda t: t.score * t.size**0.15)
            for kind in kinds
        ]
        bases = [queue[rank] for rank in range(max(map(len, queues))) for queue in queues if rank < len(queue)]
        tried: list[tuple[Trial, Trial]] = []
        for base in bases:
            if (self.spent < 0.65 * self.effort or not tried) and (trial := self._fit_network(base, _UNITS)):
                tried.append((trial, base))
        leaders = [base for _, base in sorted(tried, key=lambda pair: pair[0].score)[:2]]
        for units in (2 * _UNITS, _UNITS // 2, _UNITS):
            for base in leaders:
                if self.spent < self.effort and (trial := self._fit_network(base, units)):
                    tried.append((trial, base))
        return [trial for trial, _ in tried]

    def try_grus(self) -> list[Trial]:
        trials: list[Trial] = []
        for units in _GRU_UNITS:
            model = gru(self.data, units, self.random)
            if len(model.parameters) <= self.max_weights:
                trials.append(self.try_cell(f"GRU, {units} units", model))
        return trials

    def try_cell(self, label: str, model: Model) -> Trial:
        """A PyTorch cell costs some ten times as much to train, so it is validated on fewer folds."""
        folds = self.folds[1::3] if len(self.data) <= _SHORT_LOG else self.folds[1:2]
        return self._validate(label, lambda fold: train_cell(model, fold, _CELL_DECAYS), folds)

    def _fit_linear(self, kind: str, order: int, dead_times: Indices) -> Trial | None:
        start = _STARTS[kind]
        if not all(starts.supports(start, self.data, fold.pieces, order) for fold in self.folds):
            return None
        if len(start(self.data, self.folds[0].pieces, order, dead_times).parameters) > self.max_weights:
            return None

        def path(fold: Fold) -> Iterator[Stage]:
            # Where disturbances dominate, least squares is hard to beat, so the path starts close to it.
            fitted = model = anchored(start(self.data, fold.pieces, order, dead_times), fold.training)
            for stage in relax(model, fold, _CAUTIOUS_DECAYS, 6):
                yield Stage(starts.bounded(stage.model, fold.training), stage.decay, may_stop=False)
            model = replace(fitted, work=stage.model.work)
            for segments in fold.lead_in:
                model = train(anchored(model, segments), segments, 1e-2, 10)
            for stage in relax(anchored(model, fold.training), fold, _LINEAR_DECAYS):
                yield Stage(starts.bounded(stage.model, fold.training), stage.decay)

        delay = f", dead time {'/'.join(map(str, dead_times))}" if dead_times.any() else ""
        return self._validate(f"linear {kind}, order {order}{delay}", path)

    def _fit_network(self, base: Trial, units: int) -> Trial | None:
        seed = self.random.integers(2**32)
        units = min(units, (self.max_weights - base.size) // weights_per_unit(base.stage(self.folds[0]).model))

        def path(fold: Fold) -> Iterator[Stage]:
            linear = anchored(base.stage(fold).model, fold.training)
            yield from relax(
                add_units(linear, units, fold.training, np.random.default_rng(seed)), fold, _NETWORK_DECAYS
            )

        return self._validate(f"{base.label.removeprefix('linear ')}, {units} units", path) if units > 0 else None

    def _validate(self, label: str, path: Path, folds: Sequence[Fold] = ()) -> Trial:
        trial = cross_validate(label, path, folds or self.folds)
        self.spent += trial.work
        self.report(trial, min(1.0, self.spent / self.effort))
        return trial
