"""Scores a finished fit on another log, and over runs of any length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ...codegen import InputError
from ...runtime.logs.alignment import align
from ...runtime.logs.log import ColumnKey, Log, read_log
from ..threads import one_thread
from .committee import trained_inputs
from .dataset import FEWEST_ROWS, SHORTEST_RECORD, Array, Dataset, usable_records
from .fit import Fit, FittedModel
from .segments import for_scoring

_LONGEST_RUN = 50_000
_MAX_SCORED_ROWS = 2_000_000


@dataclass(frozen=True, eq=False)
class Validation:
    """The errors are per output, in physical units, over runs of up to `horizon` steps that follow a warm-up."""

    source: str
    data: Dataset
    horizon: int
    rmse: Array
    baseline_rmse: Array


def validate(
    result: Fit,
    log: str | Path | Log,
    *,
    inputs: Sequence[ColumnKey] = (),
    outputs: Sequence[ColumnKey] = (),
    time: ColumnKey | None = None,
) -> Validation:
    """Score the model and its baseline on a log that had no part in the fit. Columns default to the fitted names."""
    model = result.model
    log = log if isinstance(log, Log) else read_log(log)
    data = gather_like(model.data, log, inputs, outputs, time)
    horizon = min(longest_record(data), _LONGEST_RUN) if model.runs_free else model.horizon
    with one_thread():
        errors = [rmse_within(fitted, data, horizon, _MAX_SCORED_ROWS) for fitted in (model, result.baseline)]
    return Validation(log.source, data, horizon, *errors)


def gather_like(
    training: Dataset,
    log: Log,
    inputs: Sequence[ColumnKey] = (),
    outputs: Sequence[ColumnKey] = (),
    time: ColumnKey | None = None,
) -> Dataset:
    """The log at the rate and in the scale of the training data. Unlike those, it may hold a signal constant."""
    inputs, outputs = inputs or training.inputs.names, outputs or training.outputs.names
    if (len(inputs), len(outputs)) != (len(training.inputs), len(training.outputs)):
        raise InputError(
            f"Got {len(inputs)} inputs and {len(outputs)} outputs to validate on. Name {len(training.inputs)} and "
            f"{len(training.outputs)}, in the order of the fit."
        )
    log.check_units([*inputs, *outputs], [*training.inputs.units, *training.outputs.units])
    blocks, notes = usable_records(align(log, inputs, outputs, time, training.sample_time), log.source)
    if not blocks:
        raise InputError(f"'{log.source}' has no unbroken stretch of {SHORTEST_RECORD} rows. Validate on a longer log.")
    u, y = np.hsplit(np.concatenate(blocks), [len(inputs)])

    for name, signal, low, high in zip(training.inputs.names, u.T, *trained_inputs(training), strict=True):
        if outside := np.mean((signal < low) | (signal > high)):
            notes.append(
                f"'{name}' is outside the trained range, {low:.4g} to {high:.4g}, in {100 * outside:.2g}% of "
                f"'{log.source}'."
            )
    measured = training.outputs.standardise(y)
    if _starts_within(measured, training.outputs.values) or _starts_within(training.outputs.values, measured):
        notes.append(f"'{log.source}' has rows that the model was fitted to, so it is no independent test.")
    return replace(
        training,
        inputs=replace(training.inputs, values=training.inputs.standardise(np.clip(u, *training.inputs.limits))),
        outputs=replace(training.outputs, values=measured),
        records=tuple(slice(*ends) for ends in pairwise(accumulate(map(len, blocks), initial=0))),
        notes=tuple(notes),
    )


def _starts_within(rows: Array, others: Array) -> bool:
    """Whether the first rows that move are among `others`. Separate logs may well rest at one level, or step alike."""
    first = int(np.argmax(np.diff(rows, axis=0).any(axis=1)))
    opening = rows[first : first + FEWEST_ROWS]
    return bool(np.ptp(opening, axis=0).any()) and opening.tobytes() in others.tobytes()


def rmse_within(model: FittedModel, data: Dataset, horizon: int, samples: int) -> Array:
    """Of each output, over about `samples` rows of runs that are primed and then go free for up to `horizon` steps."""
    segments = for_scoring(data, slice(0, len(data)), horizon, samples)
    errors = model.predict(segments) - data.outputs.physical(segments.measured)
    return np.asarray(np.sqrt(np.mean(errors[segments.scored] ** 2, axis=0)))


def longest_record(data: Dataset) -> int:
    return int(max(record.stop - record.start for record in data.records))
