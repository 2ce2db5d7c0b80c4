"""A log as a time series: its columns on one grid, and the window that a model takes of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from ...codegen import InputError
from ...codegen.ir.graph import Array
from ...runtime.logs.alignment import align, has_whole_rows
from ...runtime.logs.clocks import clocks_of
from ...runtime.logs.log import Log
from .columns import named_columns, signal_columns
from .recorded import Input

MOST_CELLS = 10_000_000  # beyond this, windows are skipped


@dataclass(frozen=True, eq=False)
class Window:
    """Input k of the model is the channel `channel_of[k]` as it was `age_of[k]` samples ago."""

    channels: list[Input]
    channel_of: NDArray[np.int64]
    age_of: NDArray[np.int64]

    @property
    def length(self) -> int:
        return int(self.age_of.max()) + 1

    def slide(self, samples: Array, records: Sequence[slice], source: str) -> Array:
        """A row of the model's inputs for each place of the window within a record."""
        fits = np.zeros(len(samples), dtype=bool)
        for record in records:
            fits[record.start + self.length - 1 : record.stop] = True
        newest = np.flatnonzero(fits)
        if len(newest) < 2:
            raise InputError(
                f"the model takes a window of {self.length} samples, and '{source}' has no unbroken stretch longer "
                "than that. Give a longer log."
            )
        if (stride := 1 + len(newest) * len(self.age_of) // MOST_CELLS) > 1:
            # Each channel's extremes still pass through every place in the window, since they set the ranges.
            extremes = np.append(np.nanargmin(samples, axis=0), np.nanargmax(samples, axis=0))
            newest = np.union1d(newest[::stride], np.intersect1d(newest, extremes[:, None] + np.arange(self.length)))
        return np.asarray(samples[newest[:, None] - self.age_of, self.channel_of])


def time_series(log: Log, columns: Sequence[int], *, in_order: bool) -> tuple[Array, list[slice], list[str]]:
    """The samples, their unbroken stretches and notes. Whole rows need no clock, unless they must be `in_order`."""
    keys = [log.usable(column + 1) + 1 for column in columns]
    if not in_order:
        samples = log.select(keys)
        try:
            clocks = clocks_of(log, columns)
        except InputError:  # a time column that cannot be read does no harm to rows of one length
            if len({len(log.columns[column].values) for column in columns}) > 1:
                raise
            return samples, [], []
        if has_whole_rows(log, columns, clocks) or not clocks[0].name:
            return samples, [], []
    table = align(log, keys)
    return table.values, table.records, [*table.notes, *(f"{gap}." for gap in table.gaps)]


def find_window(log: Log, listed: Sequence[str], inputs: Sequence[Input]) -> Window | None:
    """The window whose channels are as many as the log's columns. None if the log has a column for each input."""

    def column_count(wanted: int) -> int:
        return len(listed) or len(signal_columns(log, wanted))

    if column_count(len(inputs)) == len(inputs) or (not listed and len(named_columns(log, inputs)) == len(inputs)):
        return None
    layouts = [_window(inputs, time_first, flat_too=bool(listed)) for time_first in (True, False)]
    windows = [w for w in layouts if w.length > 1 and len(w.channels) == column_count(len(w.channels))]
    if len(windows) == 2 and not np.array_equal(windows[0].age_of, windows[1].age_of):
        raise InputError(
            f"the model's input has as many channels as samples, {windows[0].length}, so its shape does not show which "
            f"axis is time. Give a log with a column for each of its {len(inputs)} elements."
        )
    return windows[0] if windows else None


def _window(inputs: Sequence[Input], time_first: bool, flat_too: bool) -> Window:
    """Time runs along the first or the last axis of each tensor that has an axis of channels too.

    Other tensors take the newest sample. A plain vector is a window only with `flat_too`, and if it is the only input.
    """
    channels: list[Input] = []
    channel_of: list[int] = []
    age_of: list[int] = []
    for tensor, group in groupby(inputs, key=lambda element: element.tensor):
        elements = list(group)
        shape = elements[0].shape
        axes = [size for size in shape if size > 1]
        is_window = axes and (len(shape) - (shape[0] == 1) > 1 or (flat_too and len(elements) == len(inputs)))
        length = axes[0 if time_first else -1] if is_window else 1
        places = np.arange(len(elements))
        width = len(elements) // length
        sample, channel = divmod(places, width) if time_first else divmod(places, length)[::-1]
        channel_of += (len(channels) + channel).tolist()
        age_of += (length - 1 - sample).tolist()
        for number in range(width):
            members = [elements[place] for place in places[channel == number]]
            name = members[0].name if length == 1 else f"{tensor}[{f':, {number}' if time_first else f'{number}, :'}]"
            low, high = min(member.low for member in members), max(member.high for member in members)
            channels.append(replace(members[0], name=tensor if length > 1 and width == 1 else name, low=low, high=high))
    return Window(channels, np.array(channel_of), np.array(age_of))
