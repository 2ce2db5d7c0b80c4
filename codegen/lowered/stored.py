"""A lowered program as JSON and arrays, which hold only data: nothing in them is ever executed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from ..graph import Array
from ..kalman import Measurement, Transition
from ..kalman.fixed import Scaling
from .statements import Buffer, Call, Expr, Function, Lowered, Plan, Port, Product, Ref, Statement

_RECORDS = (Buffer, Call, Expr, Function, Lowered, Plan, Port, Product, Ref, *get_args(Statement))
_KINDS = {record.__name__: record for record in (*_RECORDS, Measurement, Scaling, Transition)}


def to_stored(lowered: Lowered) -> tuple[list[Any], dict[str, Array]]:
    """A list of records, each referring only to earlier ones; and one flat array for each element type."""
    records: list[Any] = []
    numbers: dict[int, int] = {}
    pools: dict[str, list[Array]] = {}
    lengths: dict[str, int] = {}

    def store(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            dtype, start = value.dtype.name, lengths.get(value.dtype.name, 0)
            pools.setdefault(dtype, []).append(value)
            lengths[dtype] = start + len(value)
            return {"array": [dtype, start, len(value)]}
        if dataclasses.is_dataclass(value):
            if id(value) not in numbers:
                kept = [f.name for f in dataclasses.fields(value) if f.metadata.get("stored", True)]
                records.append([type(value).__name__, {name: store(getattr(value, name)) for name in kept}])
                numbers[id(value)] = len(records) - 1
            return {"record": numbers[id(value)]}
        if isinstance(value, dict):
            return {"mapping": {key: store(item) for key, item in value.items()}}
        return [store(item) for item in value] if isinstance(value, tuple) else value

    store(lowered)
    return records, {dtype: np.concatenate(arrays) for dtype, arrays in pools.items()}


def from_stored(records: list[Any], arrays: Mapping[str, Array]) -> Lowered:
    built: list[Any] = []

    def restore(value: Any) -> Any:
        match value:
            case {"array": [dtype, start, length]}:
                return arrays[dtype][start : start + length]
            case {"record": number}:
                return built[number]
            case {"mapping": items}:
                return {key: restore(item) for key, item in items.items()}
            case list():
                return tuple(map(restore, value))
        return value

    for kind, fields in records:
        built.append(_KINDS[kind](**{name: restore(value) for name, value in fields.items()}))
    if not isinstance(built[-1], Lowered):
        raise TypeError("the last record is not a program")
    return built[-1]
