"""Carries learned weights between two builds of one model.

A learned layer is held in units that come from calibration: its inputs are centred and scaled, and so are its rows.
Two builds may differ in those, and no folder states them. So they are measured, by running both builds on the same
inputs, and the result is accepted only if the new build then gives the outputs that the old one had learned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..ir.graph import Array, Interval
from ..lir.statements import Lowered
from .probe import Probe, Run

CALLS, LANES = 6, 256
FEWEST_SOUND_ROWS = 100
LARGEST_LOSS = 0.1  # of the change that learning made to the outputs
ROUNDING = 1e-4  # of a value's range: about what 16 bits leave
POOR_FIT = 0.01  # of a feature's range
SILENT_ROW = 1e-5  # a smaller sum at the factory weights says nothing of its row's unit
BIAS_STEP, UNIT_ITERATIONS = 0.5, 3


@dataclass(frozen=True)
class UnitChange:
    """A change D of the old layer's weights is the change diag(rows) D columns' of the new layer's."""

    rows: Array
    columns: Array


@dataclass(frozen=True)
class Carried:
    old: Probe
    new: Probe
    origins: dict[int, int]  # for a layer of the new build, the layer of the old one
    changes: dict[int, UnitChange]  # for those layers of the new build whose units differ
    weights: list[Array]
    error: float  # the RMS difference between the two builds, as a fraction of range, at the worst output


def carried_weights(old: Lowered, members: Sequence[Array], new: Lowered, bounded: bool = True) -> Carried:
    """`members` are those of a blob of `old`. If `bounded`, the weights stay within the bounds of `new`."""
    inputs = shared_inputs(old, new)
    before, after = Probe(old, inputs), Probe(new, inputs)
    carrier = _Carrier(before, after, before.weights_in(members), bounded)
    best = carrier.copied()
    if best.error > 0:
        rescaled = carrier.rescaled()
        best = rescaled if rescaled.error < best.error / 2 else best
    learned = carrier.difference(carrier.learned_run, before.factory_run)
    rounding = ROUNDING + 2 * carrier.difference(before.factory_run, after.factory_run)
    if not best.error <= LARGEST_LOSS * learned + rounding:
        lost = [name for layer, name in enumerate(before.names) if layer not in best.origins.values()]
        cause = f"its layer '{lost[0]}' does not learn" if lost else "its weights have other bounds or meanings"
        raise InputError(
            f"the new build cannot hold what was learned: {cause}. Learning moved the outputs by {learned:.2%} of "
            f"their range, and the new build would miss by {best.error:.2%}. Compile it with the old build's "
            "ranges and --learn-layers."
        )
    return best


def shared_inputs(old: Lowered, new: Lowered) -> Array:
    """Random inputs that both builds accept, shaped [calls, lanes, inputs]."""
    first, second = old.calls["step"].inputs, new.calls["step"].inputs
    low, high = np.maximum(first.low, second.low), np.minimum(first.high, second.high)
    if np.any(low > high):
        name = second.names[int(np.argmax(low > high))]
        raise InputError(f"the two builds' ranges of '{name}' do not overlap. Compile with the old build's ranges.")
    return np.random.default_rng(0).uniform(low, high, (CALLS, LANES, len(low)))


def _origins(old: Probe, new: Probe) -> dict[int, int]:
    """Layers are paired from the last one back, since a learner that is short of RAM leaves out the first."""

    def paired(alike: Callable[[int, int], bool]) -> dict[int, int]:
        pairs: dict[int, int] = {}
        for source in reversed(range(len(old.factory))):
            earlier = reversed(range(min(pairs, default=len(new.factory))))
            if (layer := next((layer for layer in earlier if alike(source, layer)), None)) is not None:
                pairs[layer] = source
        return dict(sorted(pairs.items()))

    by_name = paired(lambda source, layer: old.names[source] == new.names[layer])
    return by_name or paired(lambda source, layer: old.factory[source].size == new.factory[layer].size)


class _Carrier:
    def __init__(self, old: Probe, new: Probe, learned: list[Array], bounded: bool) -> None:
        self.old, self.new, self.learned, self.bounded = old, new, learned, bounded
        self.origins = _origins(old, new)
        self.learned_run = old.run(learned)
        # Where the old build saturates, it shows its limits and not its weights.
        sound = ~self.learned_run.saturated
        self._sound = sound if sound.sum() >= FEWEST_SOUND_ROWS else np.ones_like(sound)
        first, second = (probe.lowered.calls["step"].outputs for probe in (old, new))
        assert first and second
        self._common_range = Interval(np.maximum(first.low, second.low), np.minimum(first.high, second.high))
        self._span = np.where(first.high > first.low, first.high - first.low, np.inf)

    def difference(self, first: Run, second: Run) -> float:
        gaps = np.clip(first.outputs, *self._common_range) - np.clip(second.outputs, *self._common_range)
        return float(np.max(np.sqrt(np.mean(gaps[self._sound] ** 2, axis=0)) / self._span))

    def copied(self) -> Carried:
        """Exact, if the builds hold their layers in the same units."""
        weights = list(self.new.factory)
        for layer, source in self.origins.items():
            if weights[layer].size == self.learned[source].size:
                moved = self.learned[source] + (weights[layer] - self.old.factory[source])
                weights[layer] = np.clip(moved, *self._bounds(layer))
        return self._result(weights, {})

    def rescaled(self) -> Carried:
        weights = self.copied().weights
        changes: dict[int, UnitChange] = {}
        # The second pass also sees the learned network, in which neurons that the factory left dead may have woken.
        for with_learned in False, True:
            for layer, source in self.origins.items():
                old, new = self.old.features(source), self.new.features(layer)
                if not old or not new or old.product.bias.size != new.product.bias.size:
                    continue
                old_features, new_features = old.of(self.old.factory_run), new.of(self.new.factory_run)
                if with_learned:
                    run = self.new.run(weights)
                    both = self._sound & ~run.saturated
                    old_features = np.vstack([old_features, old.of(self.learned_run)[both]])
                    new_features = np.vstack([new_features, new.of(run)[both]])
                rows = changes[layer].rows if layer in changes else self._row_units(layer, old_features, new_features)
                changes[layer] = change = UnitChange(rows, _column_map(old_features, new_features))
                step = (self.learned[source] - self.old.factory[source]).reshape(len(rows), -1)
                wanted = self.new.factory[layer] + (rows[:, None] * step @ change.columns.T).ravel()
                weights[layer] = _nearest_within(wanted, self._bounds(layer), new_features)
        return self._result(weights, changes)

    def _result(self, weights: list[Array], changes: dict[int, UnitChange]) -> Carried:
        error = self.difference(self.learned_run, self.new.run(weights))
        return Carried(self.old, self.new, self.origins, changes, weights, error)

    def _bounds(self, layer: int) -> Interval:
        meaning = self.new.transfer.meanings[layer]
        size = self.new.factory[layer].size
        ends = (meaning.low * meaning.scale, meaning.high * meaning.scale) if self.bounded else (-np.inf, np.inf)
        return Interval(*(np.broadcast_to(end, size) for end in ends))

    def _row_units(self, layer: int, old_features: Array, new_features: Array) -> Array:
        """The ratio of the two layers' sums at the factory weights, where they stand for the same values."""
        old_sums = old_features @ self.old.factory[self.origins[layer]].reshape(-1, old_features.shape[1]).T
        new_sums = new_features @ self.new.factory[layer].reshape(-1, new_features.shape[1]).T
        power = np.mean(old_sums**2, axis=0)
        units = np.mean(old_sums * new_sums, axis=0) / np.maximum(power, SILENT_ROW**2)
        for row in np.flatnonzero(power < SILENT_ROW**2):
            biases = ((row + 1) * features.shape[1] - 1 for features in (old_features, new_features))
            units[row] = self._unit_from_outputs(layer, *biases)
        return np.asarray(units)

    def _unit_from_outputs(self, layer: int, old_bias: int, new_bias: int) -> float:
        """The ratio of the changes of bias that move the two builds' outputs alike."""

        def effect(probe: Probe, layer: int, bias: int, change: float) -> Array:
            outputs = probe.run(probe.moved(layer, bias, change)).outputs
            return np.ravel((outputs - probe.factory_run.outputs) / self._span)

        wanted = effect(self.old, self.origins[layer], old_bias, BIAS_STEP)
        unit = 1.0
        for _ in range(UNIT_ITERATIONS):
            found = effect(self.new, layer, new_bias, unit * BIAS_STEP)
            if found @ wanted > 0:
                unit *= (found @ wanted) / (found @ found)
        return unit


def _column_map(old: Array, new: Array) -> Array:
    """The matrix M with old = new M, by regression. It is a gain and an offset for each feature, if that fits."""
    if old.shape == new.shape:
        old_mean, new_mean = old.mean(axis=0), new.mean(axis=0)
        # The ridge leaves a gain of one on a feature that never moves.
        gains = (np.mean((old - old_mean) * (new - new_mean), axis=0) + ROUNDING**2) / (new.var(axis=0) + ROUNDING**2)
        matrix = np.diag(gains)
        matrix[-1] += old_mean - gains * new_mean
        if np.std(old - new @ matrix, axis=0).max() < POOR_FIT:
            return matrix
    return np.asarray(np.linalg.lstsq(new, old, rcond=ROUNDING)[0])


def _nearest_within(weights: Array, bounds: Interval, features: Array) -> Array:
    """Where a bound stops one weight, the others of its row make up for it as far as they can."""
    from scipy.optimize import lsq_linear  # slow to import

    width = features.shape[1]
    rows, low, high = (values.reshape(-1, width) for values in (weights.copy(), *bounds))
    metric = np.linalg.cholesky(features.T @ features / len(features) + POOR_FIT**2 * np.eye(width)).T
    for row in np.flatnonzero(((rows < low) | (rows > high)).any(axis=1)):
        rows[row] = lsq_linear(metric, metric @ rows[row], (low[row], high[row]), method="bvls").x
    return np.asarray(np.clip(rows, low, high).ravel())
