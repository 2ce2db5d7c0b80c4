"""Batches of stretches of a data set, each primed with measured outputs and then run free, or primed throughout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .dataset import Array, Dataset, Indices

Mask = NDArray[np.bool_]
Span = tuple[int, int, int]  # first primed row, first free row, stop

WARMUP = 50
USUAL_HORIZON = 200
SHORT_LOG = 2500
NOTHING = slice(0, 0)
_SHORTEST_WARMUP = 5
_MAX_OVERLAP = 8
_RARE = 2.5  # standard deviations


@dataclass(frozen=True, eq=False)
class Segments:
    """The arrays are indexed by time and then by segment. Short segments are padded, and padding is not scored."""

    data: Dataset
    rows: Indices
    primed: Mask
    scored: Mask
    tracked: Mask  # the scored rows, and any before them whose errors start the whitening filter

    @cached_property
    def measured(self) -> Array:
        return self.data.outputs.values[self.rows]

    @cached_property
    def runs_free(self) -> bool:
        return not (self.primed & self.scored).any()

    @cached_property
    def scored_slots(self) -> Indices:
        return _slots(self.scored)

    @cached_property
    def tracked_slots(self) -> Indices:
        return _slots(self.tracked)

    def inputs(self, taps: Indices) -> Array:
        if taps.tobytes() not in self._inputs:
            self._inputs.clear()
            self._inputs[taps.tobytes()] = np.ascontiguousarray(self.data.delayed_inputs(self.rows, taps))
        return self._inputs[taps.tobytes()]

    @cached_property
    def _inputs(self) -> dict[bytes, Array]:
        """For the latest taps, which a training asks for hundreds of times."""
        return {}

    def scoring(self, rows: Mask) -> "Segments":
        return replace(self, scored=self.scored & rows, tracked=self.tracked & rows)


def for_training(
    data: Dataset, held_out: slice, horizon: int, samples: int, random: np.random.Generator, blind: int = 0
) -> Segments:
    """About `samples` rows in segments that run free for about `horizon`, overlapping where the data is short.

    A segment may run through the rows `held_out`, but their outputs neither prime nor score it.
    Warm-ups differ in length, so that the observer has to converge and cannot be tuned to one length.
    The first `blind` rows of a record are left out, since they answer inputs from before it.
    """
    warmup = min(usual_warmup(data), horizon)
    length = horizon + warmup
    stride = int(np.clip(length * len(data) / samples, length / _MAX_OVERLAP, horizon))
    spans = []
    for piece in without([after(record, blind) for record in data.records], held_out):
        record = after(data.record_of(piece.start), blind)
        last = max(piece.start, min(piece.stop - warmup - stride // 2, record.stop - length // 2))
        for start in np.linspace(piece.start, last, -(-(last - piece.start) // stride) + 1).astype(int):
            # Only a short log needs its first rows so much as to start them from a poorly known state.
            hasty = start == record.start and data.outputs.values.size <= SHORT_LOG
            primed = _SHORTEST_WARMUP if hasty else random.integers(warmup // 3, warmup + 1)
            free = min(start + primed, (start + piece.stop) // 2)
            spans.append((start, free, min(start + length, record.stop)))
    segments = _batch(data, _informative(data, spans, held_out, -(-samples // length)), samples)
    return segments.scoring(~_within(segments.rows, held_out))


def for_scoring(data: Dataset, block: slice, horizon: int, samples: int, leads: Sequence[int] = (0,)) -> Segments:
    """Free runs that tile `block`, once for each of `leads`: how many rows before it they have been running free."""
    spans = []
    for record in data.records:
        warmup = min(usual_warmup(data), (record.stop - record.start) // 2)
        stop = min(block.stop, record.stop)
        for lead in leads if max(block.start, record.start + warmup) < stop else ():
            first = max(block.start - lead, record.start + warmup)
            edges = np.linspace(first, stop, -(-(stop - first) // horizon) + 1).astype(int)
            spans += [(start - warmup, start, end) for start, end in pairwise(edges) if end > block.start]
    segments = _batch(data, spans, samples)
    return segments.scoring(_within(segments.rows, block))


def for_prediction(data: Dataset, pieces: Sequence[slice], length: int, samples: int) -> Segments:
    """About `samples` rows of `pieces`, each predicted one step ahead by the observer, in runs of up to `length`."""
    spans = []
    for piece in pieces:
        warmup = min(usual_warmup(data), (piece.stop - piece.start) // 2)
        first = piece.start + warmup
        edges = np.linspace(first, piece.stop, -(-(piece.stop - first) // length) + 1).astype(int)
        spans += [(start - warmup, start, stop) for start, stop in pairwise(edges)]
    free = _batch(data, spans, samples * (length + WARMUP) // length)
    settled = np.arange(len(free.rows))[:, None] >= free.primed.sum(axis=0) // 2
    observed = free.primed | free.scored
    return replace(free, primed=observed, tracked=observed & settled)


def usual_warmup(data: Dataset) -> int:
    return min(WARMUP, len(data) // 8)


def after(record: slice, rows: int) -> slice:
    """Less its first `rows`, but no more than a quarter of it."""
    return slice(record.start + min(rows, (record.stop - record.start) // 4), record.stop)


def within(records: Sequence[slice], block: slice) -> list[slice]:
    pieces = [slice(max(record.start, block.start), min(record.stop, block.stop)) for record in records]
    return [piece for piece in pieces if piece.stop - piece.start > 2]


def without(records: Sequence[slice], block: slice) -> list[slice]:
    """What is left of `records` when `block` is held out."""
    before = [slice(record.start, min(record.stop, block.start)) for record in records]
    after = [slice(max(record.start, block.stop), record.stop) for record in records]
    return [piece for piece in before + after if piece.stop - piece.start > 2 * _SHORTEST_WARMUP]


def _informative(data: Dataset, spans: list[Span], held_out: slice, count: int) -> list[Span]:
    """From a long log, up to half of the segments are those that go farthest out, where samples are rare."""
    if len(spans) < 2 * count:
        return spans
    distance = np.abs(data.outputs.values).max(axis=1)
    distance[held_out] = 0
    farthest = {span: distance[span[1] : span[2]].max() for span in spans}
    rare = [span for span in sorted(spans, key=lambda span: -farthest[span])[: count // 2] if farthest[span] > _RARE]
    others = sorted(set(spans) - set(rare))
    return rare + [others[index] for index in _spread(len(others), count - len(rare))]


def _spread(available: int, count: int) -> Indices:
    return np.linspace(0, available - 1, min(count, available)).round().astype(np.int64)


def _slots(mask: Mask) -> Indices:
    """Where indexing by the mask puts each element, or -1."""
    return np.where(mask, np.cumsum(mask).reshape(mask.shape) - 1, -1)


def _within(rows: Indices, block: slice) -> Mask:
    return np.asarray((rows >= block.start) & (rows < block.stop))


def _batch(data: Dataset, spans: Sequence[Span], samples: int) -> Segments:
    """Keeps an even spread of the spans, with about `samples` rows in all."""
    table = np.array(spans)
    length = int((table[:, 2] - table[:, 0]).max())
    start, free, stop = table[_spread(len(table), -(-samples // length))].T
    rows = start + np.arange(length)[:, None]
    scored = (rows >= free) & (rows < stop)
    return Segments(data, np.minimum(rows, stop - 1), rows < free, scored, scored)
