"""Recorded inputs: reading them, checking them against the declared ranges, and the ranges that they suggest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from numpy.typing import ArrayLike

from ...codegen import InputError
from ...codegen.ir.entries import Signal
from ...codegen.ir.graph import Array, Interval
from ...codegen.lir.statements import Port
from ...codegen.onnx_io.model_file import graph_inputs

Method = Literal["as listed", "by name", "in order"]  # how the columns were chosen

DATA_MARGIN = 2.0
RANGE_SLACK = 1.1  # a sensor that rests at one end of its range reads a little past it
# The fraction of rows that may lie outside an input's range. A surer choice of column takes more to doubt.
MAX_OUTSIDE: dict[Method, float] = {"in order": 0.05, "by name": 0.2, "as listed": 1.0}


@dataclass(frozen=True)
class Input:
    """One element of a model's inputs. `low` and `high` are NaN where no range is declared."""

    name: str
    unit: str
    low: float
    high: float
    tensor: str = ""
    shape: tuple[int, ...] = ()  # the tensor's, unless its elements have labels of their own


def inputs_of_signals(signals: Sequence[Signal]) -> list[Input]:
    inputs = []
    for signal in signals:
        low, high = signal.range or np.full((2, signal.size), np.nan)
        elements = zip(signal.element_names(), signal.units or [""] * signal.size, low, high, strict=True)
        inputs += [Input(*element, signal.name, () if signal.labels else signal.shape) for element in elements]
    return inputs


def inputs_of_port(port: Port, model: bytes) -> list[Input]:
    """A port is flat, so the shapes come from the ONNX `model`. An open dimension is taken as 1."""
    inputs = [Input(*element) for element in zip(port.names, port.units, port.low, port.high, strict=True)]
    for tensor in graph_inputs(onnx.load_model_from_string(model)):
        shape = tuple(dimension.dim_value or 1 for dimension in tensor.type.tensor_type.shape.dim)
        places = [k for k, element in enumerate(inputs) if element.name.rpartition("[")[0] == tensor.name]
        if len(places) == math.prod(shape):
            for place in places:
                inputs[place] = replace(inputs[place], tensor=tensor.name, shape=shape)
    return inputs


def read_inputs(
    data: str | Path | ArrayLike, listed: Sequence[str], inputs: Sequence[Input], progress: Callable[[str], object]
) -> Array:
    """One row for each complete sample, with a column for each input. Tells `progress` which column fed which."""
    if not isinstance(data, str | Path):
        rows = np.asarray(data, dtype=np.float64)
        return _complete(rows.reshape(len(rows), -1) if rows.ndim else rows[None, None], len(inputs))

    from ...runtime.logs.log import read_log  # its libraries are slow to import
    from .columns import chosen_columns
    from .series import find_window, time_series

    log = read_log(data)
    window = find_window(log, listed, inputs)
    channels = window.channels if window else inputs
    columns, method = chosen_columns(log, listed, channels)
    samples, records, notes = time_series(log, columns, in_order=window is not None)
    rows = _complete(samples, len(channels))
    lines = [f"Taking the columns of '{data}' {method}:"]
    for column, wanted, values in zip(columns, channels, rows.T, strict=True):
        heading = f"column {column + 1} '{_with_unit(log.names[column], log.units[column])}'"
        outside = _fraction_outside(values, wanted)
        if outside > MAX_OUTSIDE[method]:
            raise InputError(
                f"{heading} of '{data}' runs from {values.min():g} to {values.max():g}, and {outside:.0%} of it is "
                f"outside the range of the input '{wanted.name}', {wanted.low:g} to {wanted.high:g}. Check its unit "
                "and that range, or list the columns in the inputs' order with --columns."
            )
        note = f" ({100 * outside:.3g}% of its rows are outside the range)" if outside else ""
        lines.append(f"  {heading} -> {_with_unit(wanted.name, wanted.unit)}{note}")
    if window:
        rows = window.slide(samples, records, log.source)
        notes.append(f"A window of {window.length} samples, oldest first, slides over them: {len(rows):,} rows.")
    progress("\n".join([*lines, *notes]))
    return rows


def _with_unit(name: str, unit: str) -> str:
    return f"{name} [{unit}]" if unit else name


def _complete(rows: Array, width: int) -> Array:
    if rows.shape[1] != width:
        raise InputError(f"the data has {rows.shape[1]} columns, and the model {width} inputs. Give one for each.")
    rows = rows[np.isfinite(rows).all(axis=1)]
    if len(rows) < 2:
        raise InputError("the data has fewer than two complete rows. Give a longer log.")
    return rows


def _fraction_outside(values: Array, wanted: Input) -> float:
    low, high = Interval(np.array(wanted.low), np.array(wanted.high)).widened(RANGE_SLACK)
    # An input whose range is one point ignores its column.
    return float(np.mean((values < low) | (values > high))) if low < high else 0.0


def check_calibrates(rows: Array, inputs: Sequence[Input]) -> None:
    """Data that sets ranges, and on which the error is judged, must say something of every input."""
    for wanted, values in zip(inputs, rows.T, strict=True):
        if np.isnan(wanted.low) and np.ptp(values) == 0:
            raise InputError(
                f"the input '{wanted.name}' is {values[0]:g} in every row of the data, so the data gives it no range. "
                f"Give '{wanted.tensor}' its range with --ranges, or use a log in which it moves."
            )
        if _fraction_outside(values, wanted) == 1:
            raise InputError(
                f"the data for the input '{wanted.name}' runs from {values.min():g} to {values.max():g}, wholly "
                f"outside its range, {wanted.low:g} to {wanted.high:g}. Check its column, its unit and that range."
            )


def ranges_from(rows: Array, signals: Sequence[Signal]) -> dict[str, dict[str, list[float]]]:
    """For the signals that have none. Real inputs go beyond any one log, so its ranges are widened."""
    low, high = Interval(rows.min(axis=0), rows.max(axis=0)).widened(DATA_MARGIN)
    ends = np.cumsum([signal.size for signal in signals])
    return {
        signal.name: {"low": low[end - signal.size : end].tolist(), "high": high[end - signal.size : end].tolist()}
        for signal, end in zip(signals, ends, strict=True)
        if signal.range is None
    }
