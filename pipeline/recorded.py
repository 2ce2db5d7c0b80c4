"""Recorded inputs: which columns of a log they are, and the ranges that they suggest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..codegen import InputError
from ..codegen.graph import Array, Interval

DATA_MARGIN = 2.0
_TIME_NAMES = ("t", "time", "timestamp")


def read_inputs(data: str | Path | ArrayLike, columns: Sequence[str], names: Sequence[str]) -> Array:
    """One row for each complete sample, with a column for each of the named input elements."""
    if isinstance(data, str | Path):
        rows = _from_log(Path(data), columns, names)
    else:
        rows = np.asarray(data, dtype=np.float64)
        rows = rows.reshape(len(rows), -1) if rows.ndim else rows[None, None]
    if rows.shape[1] != len(names):
        raise InputError(f"the data has {rows.shape[1]} columns, and the model {len(names)} inputs. Give one for each.")
    rows = rows[np.isfinite(rows).all(axis=1)]
    if len(rows) < 2:
        raise InputError("the data has fewer than two complete rows. Give a longer log.")
    return rows


def _from_log(path: Path, columns: Sequence[str], names: Sequence[str]) -> Array:
    from ..runtime.logs import read_log  # its libraries are slow to import

    log = read_log(path)
    if columns:
        return log.select(columns)
    found = {name.casefold() for name in log.names} & {name.casefold() for name in names}
    if len(found) == len(names):
        return log.select(names)
    others = [
        k + 1 for k, name in enumerate(log.names) if name.casefold() not in _TIME_NAMES and k not in log.date_columns
    ]
    if found or len(others) != len(names):
        raise InputError(
            f"it is not clear which columns of '{path}' ({', '.join(log.names[:12])}) are the model's {len(names)} "
            f"inputs ({', '.join(names[:12])}). List them in order with --columns."
        )
    return log.select(others)


def ranges_from(rows: Array, sizes: Mapping[str, int]) -> dict[str, dict[str, list[float]]]:
    """Real inputs go beyond any one log, so its ranges are widened."""
    low, high = Interval(rows.min(axis=0), rows.max(axis=0)).widened(DATA_MARGIN)
    ends = np.cumsum(list(sizes.values()))
    return {
        name: {"low": low[end - size : end].tolist(), "high": high[end - size : end].tolist()}
        for (name, size), end in zip(sizes.items(), ends, strict=True)
    }
