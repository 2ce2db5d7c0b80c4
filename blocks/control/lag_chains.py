"""Chains of first-order lags, kept as the gap that each lag has still to close.

A gap follows from the changes of its chain's signal alone, so it needs no value at start-up.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ... import codegen as tt
from ...codegen import Array, Value


class LagChains:
    """rates: for each signal, the fraction of its gap that each of its lags closes in a sample. The first is 1.

    limit: of the gaps, where calibration would not find it.
    places: the stage and the signal of each gap. They lie stage by stage, so the first are the signals' changes.
    """

    def __init__(self, name: str, rates: Sequence[Sequence[float]], limit: float | None = None) -> None:
        assert all(chain[0] == 1 for chain in rates)
        self.places = sorted((stage, signal) for signal, chain in enumerate(rates) for stage in range(len(chain)))
        self._rates = rates
        stages = range(max(map(len, rates)))
        self._signals = [[signal for at, signal in self.places if at == stage] for stage in stages]
        # A state for each stage, so that only slow ones pay for keeping their remainders.
        self._later = [
            tt.state(f"{name} {stage}", len(self._signals[stage]), low=limit and -limit, high=limit)
            for stage in stages[1:]
        ]

    def gaps(self, changes: Value) -> Value:
        return tt.concatenate([changes, *self._later])

    def updates(self, changes: Value) -> dict[Value, Value]:
        updates = {}
        for stage, (before, gaps) in enumerate(pairwise([changes, *self._later]), 1):
            signals = self._signals[stage]
            filling, closing = np.array([self._rates[signal][stage - 1 : stage + 1] for signal in signals]).T
            updates[gaps] = (1 - closing) * gaps + filling * before[np.searchsorted(self._signals[stage - 1], signals)]
        return updates


class LagFilter:
    """Sums of signals' changes, each taken through any number of the same lags, with one chain for each sum.

    weights: [number of lags passed, sum, signal]. A lag closes `rate` of its gap in a sample, and is a sample late.
    span: the most that each signal can change.
    """

    def __init__(self, name: str, rates: Array, weights: Array, span: Array) -> None:
        self._count, self._direct = weights.shape[1], weights[0]
        self._rates = np.repeat(rates, self._count)
        added = rates[:, None, None] * weights[1:]
        self._added = added.reshape(len(self._rates), -1)
        # A lag of the changes is its rate times a gap, and a gap is within the signal's span.
        limits = np.cumsum((np.abs(added) @ span)[::-1], axis=0)[::-1].ravel() + 1e-9
        self.lags = tt.state(name, len(limits), low=-limits, high=limits)

    def sums(self, changes: Value) -> Value:
        return self.lags[: self._count] + tt.matmul(self._direct, changes)

    def advanced(self, changes: Value) -> Value:
        """The lags' next values. The first are the chains' ends."""
        followed = np.arange(self.lags.size) + self._count
        passed = self.lags[np.minimum(followed, self.lags.size - 1)] * (self._rates * (followed < self.lags.size))
        advanced: Value = self.lags * (1 - self._rates) + passed + tt.matmul(self._added, changes)
        return advanced
