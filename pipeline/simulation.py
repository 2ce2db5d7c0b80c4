"""Running a fitted model over a log: primed with the first measured outputs, then free."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..codegen import InputError, load_model
from ..codegen.ir.graph import Array
from ..codegen.onnx_io.model_file import cut_to, graph_inputs, metadata_of
from ..runtime.logs.alignment import align
from ..runtime.logs.log import ColumnKey, Log, list_rows, read_log, write_log
from ..runtime.logs.timeline import Indices
from .builds.build import Build
from .builds.control_loop import ControlLoop
from .checks.onnxruntime_check import open_session


class Runner(NamedTuple):
    reset: Callable[[], object]
    call: Callable[[str, Array], Array]  # an entry's name and rows of its arguments, to rows of its outputs


@dataclass(frozen=True)
class Simulation:
    """`predicted` has a row for each row of the log, as resampled if it was. The warm-up repeats the measurements."""

    names: tuple[str, ...]
    units: tuple[str, ...]
    predicted: Array
    rmse: Array | None  # after the warm-up, if the log has outputs there to compare with
    notes: tuple[str, ...]
    horizon: int | None = None  # the rows after which it was primed anew, if it was
    rows: Indices | None = None  # the nearest row of the file to each prediction, if the log was resampled

    def save(self, path: str | Path) -> None:
        if self.rows is None:
            write_log(path, self.names, self.predicted)
        else:
            write_log(path, [*self.names, "log row"], np.column_stack([self.predicted, self.rows]))


def simulate(
    model: str | Path | Build,
    log: str | Path | Log,
    warmup: int = 50,
    *,
    inputs: Sequence[ColumnKey] = (),
    outputs: Sequence[ColumnKey] = (),
    time: ColumnKey | None = None,
    horizon: int | None = None,
) -> Simulation:
    """Run an ONNX file from `fit` in onnxruntime, or the C of a build. Columns default to the names fitted with.

    Where the log has outputs throughout, the model is primed anew every `horizon` rows. By default that is done only
    for one whose free run drifts off, at the horizon that it was judged on.
    """
    metadata, runner = _open(model)
    log = log if isinstance(log, Log) else read_log(log)
    given, measured = metadata["signals"]["u"], metadata["signals"]["measured"]
    # Earlier files keep the trained range on a state of its own.
    trained = (
        given.get(f"trained_{end}", metadata["signals"].get("last_input", given)[end]) for end in ("low", "high")
    )
    inputs, outputs = _columns(inputs, given, "inputs"), _columns(outputs, measured, "outputs")
    log.check_units(inputs, given["units"])
    has_outputs = warmup > 0 or _has_columns(log, outputs)
    if has_outputs:
        log.check_units(outputs, measured["units"])
    table = align(log, inputs, outputs if has_outputs else (), time, metadata["sample_time"])
    u, y = np.hsplit(table.values, [len(inputs)])
    if not 0 <= warmup < len(u):
        raise InputError(f"A warm-up of {warmup} rows does not fit the {len(u)} rows of '{log.source}'. Shorten it.")
    if warmup and np.isnan(y[:warmup]).all(axis=0).any():
        raise InputError(
            f"An output of '{log.source}' is empty throughout the warm-up. Lengthen it, or pass --warmup 0."
        )
    if not has_outputs:
        y = np.full((len(u), len(outputs)), np.nan)
    complete = np.isfinite(u.sum(axis=1))
    notes = list(table.notes)
    if table.breaks.any():
        notes.append(f"Time jumps at {list_rows(table.rows[table.breaks])}, and the model runs on as if it did not.")

    can_prime_anew = warmup > 0 and np.isfinite(y[warmup:]).any()
    if horizon is not None and not (horizon >= 1 and can_prime_anew):
        raise InputError(
            f"A horizon of {horizon} needs to be 1 or more, and needs a warm-up and a log with outputs after it. "
            "Leave --horizon out for one free run."
        )
    if horizon is None and (own := metadata.get("prediction_horizon")):
        if can_prime_anew:
            horizon = own
        else:
            notes.append(f"The model does not settle by itself, so its free run says little after {own} rows.")

    predicted = y.copy()
    for first in range(warmup, len(u), horizon or len(u)):
        rows = slice(first - warmup, first + (horizon or len(u)))
        run = _prime_and_run(runner, u[rows], y[rows], warmup)
        predicted[first : rows.stop] = run[warmup:]
        if first == warmup:
            predicted[:warmup] = run[:warmup]

    if not complete.all():
        notes.append(
            f"An input is empty at {list_rows(table.rows[~complete])}. The model is held, and predicts nothing there."
        )
    for name, signal, low, high in zip(given["labels"], u.T, *trained, strict=True):
        if (outside := (signal < low) | (signal > high)).any():
            notes.append(
                f"'{name}' is outside the trained range, {low:.4g} to {high:.4g}, at {list_rows(table.rows[outside])}."
            )
    errors = np.ma.masked_invalid((y - predicted)[warmup:])
    rmse = np.sqrt((errors**2).mean(axis=0)).filled(np.nan) if errors.count() else None
    names, units = tuple(measured["labels"]), tuple(measured["units"])
    return Simulation(names, units, predicted, rmse, tuple(notes), horizon, table.rows if table.is_resampled else None)


def _prime_and_run(runner: Runner, u: Array, measured: Array, warmup: int) -> Array:
    """The measurements of the warm-up with their gaps filled in, and then the free run."""
    runner.reset()
    predicted = measured.copy()
    predicted[warmup:] = np.nan
    complete = np.isfinite(u.sum(axis=1))
    for row in np.flatnonzero(complete[:warmup]):
        if np.isfinite(measured[row]).all():
            runner.call("prime", np.concatenate([u[row], measured[row]])[None])
        else:
            predicted[row] = runner.call("step", u[row][None])[0]
    free = warmup + np.flatnonzero(complete[warmup:])
    if len(free):
        predicted[free] = runner.call("step", u[free])
    return predicted


def _open(model: str | Path | Build) -> tuple[dict[str, Any], Runner]:
    source = Build.load(model) if not isinstance(model, Build) and Path(model).is_dir() else model
    graph = onnx.load_model_from_string(source.model) if isinstance(source, Build) else load_model(source)
    metadata = metadata_of(graph)
    if metadata.get("entries", {}).get("prime", {}).get("inputs") != ["u", "measured"]:
        name = model.name if isinstance(model, Build) else model
        if ControlLoop.of(graph):
            raise InputError(f"'{name}' is a controller. Give trimtab simulate its folder, or in Python use `fly`.")
        raise InputError(f"'{name}' has no way to be primed. Give a model from trimtab fit, or a build of one.")
    if isinstance(source, Build):
        host = source.host()
        return metadata, Runner(host.reset, lambda entry, rows: host.call(entry, rows).outputs)
    return metadata, _onnx_runner(graph, metadata)


def _onnx_runner(model: onnx.ModelProto, metadata: dict[str, Any]) -> Runner:
    entries = metadata["entries"]
    signals = metadata["signals"]
    sessions = {
        name: open_session(cut_to(model, [*entry["outputs"], *entry["updates"].values()]))[1]
        for name, entry in entries.items()
    }
    feeds = {}
    for item in graph_inputs(model):
        shape = [dimension.dim_value for dimension in item.type.tensor_type.shape.dim]
        feeds[item.name] = np.reshape(signals[item.name].get("initial", signals[item.name]["low"]), shape)

    def call(name: str, rows: Array) -> Array:
        entry = entries[name]
        outputs = []
        for row in rows[:, None]:
            feeds.update(zip(entry["inputs"], np.hsplit(row, [feeds["u"].size]), strict=False))
            results = sessions[name](feeds)
            feeds.update({state: results[update] for state, update in entry["updates"].items()})
            outputs += [results[output][0] for output in entry["outputs"]]
        return np.array(outputs)

    return Runner(partial(feeds.update, dict(feeds)), call)


def _columns(chosen: Sequence[ColumnKey], signal: dict[str, Any], what: str) -> Sequence[ColumnKey]:
    names: list[str] = signal["labels"]
    if chosen and len(chosen) != len(names):
        raise InputError(f"The model's {what} are {', '.join(names)}. Give --{what} one column for each.")
    return chosen or names


def _has_columns(log: Log, keys: Sequence[ColumnKey]) -> bool:
    try:
        log.select(keys)
    except InputError:
        return False
    return True
