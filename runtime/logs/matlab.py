"""MAT-files, with Simulink's structures."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cells import Column, numbers


def matlab_columns(path: Path) -> list[Column]:
    from scipy.io import loadmat

    with warnings.catch_warnings(action="ignore"):  # of objects, such as a timeseries, which only MATLAB can open
        variables = loadmat(path, simplify_cells=True)
    columns: list[Column] = []
    _collect(columns, "", variables)
    return columns


def _collect(columns: list[Column], name: str, value: object) -> None:
    if not isinstance(value, dict):
        columns += _vectors(name, value)
    elif signals := _simulink_signals(value):
        _collect_simulink(columns, name, value.get("time"), signals)
    else:
        for key, member in value.items():
            if not key.startswith("__"):
                _collect(columns, f"{name}.{key}" if name else key, member)


def _simulink_signals(structure: dict[str, Any]) -> list[dict[str, Any]]:
    signals = structure.get("signals")
    listed: list[Any] = signals if isinstance(signals, list) else [signals]
    return listed if all(isinstance(signal, dict) and "values" in signal for signal in listed) else []


def _collect_simulink(columns: list[Column], name: str, time: object, signals: list[dict[str, Any]]) -> None:
    """A signal goes by its label, unless it has none or that is taken."""
    prefix = f"{name}." if name else ""
    clock = list(_vectors(f"{prefix}time [s]", time))[:1]
    position = len(columns) if clock else None
    columns += clock
    for number, signal in enumerate(signals, start=1):
        label = signal.get("label")
        if not isinstance(label, str) or not (label := label.strip("<> ")):  # an inherited label is in <>
            label = f"{prefix}signals{number if len(signals) > 1 else ''}.values"
        elif any(column.heading == label for column in columns):
            label = prefix + label
        for column in _vectors(label, signal["values"], len(clock[0].values) if clock else None):
            column.clock = position
            columns.append(column)


def _vectors(name: str, value: object, length: int | None = None) -> Iterator[Column]:
    """Time runs along a matrix's axis of this `length`, or else along its longer one."""
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 1):
        return
    if value.ndim == 1:
        yield Column(name, numbers(value))
    elif value.ndim == 2:
        signals: NDArray[Any] = value.T if len(value) == (length or max(value.shape)) else value
        for number, signal in enumerate(signals, start=1):
            yield Column(f"{name}_{number}", numbers(signal))
