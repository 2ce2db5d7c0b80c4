"""Compares the tables in the C with the lowered program's.

No set of inputs is sure to show a change in every weight, since its neuron may seldom fire.
"""

from __future__ import annotations

import re

import numpy as np

from ...codegen.ir.graph import Array
from ...codegen.lir.constants import Constants
from ...codegen.lir.statements import Buffer, Lowered
from .c_text import TABLE, code_of, value_of
from .comparison import Check


def check_tables(lowered: Lowered, source: str) -> Check:
    found = {name: _numbers(text) for name, text in TABLE.findall(code_of(source))}
    stored = Constants(lowered).tables
    for buffer in stored:
        assert buffer.data is not None
        alike = {name: values for name, values in found.items() if len(values) == buffer.size}
        wrong = {name: np.flatnonzero(_as_stored(values, buffer) != buffer.data) for name, values in alike.items()}
        if not wrong:
            return Check("tables", False, f"the C has no table of the {buffer.size:,} numbers of '{buffer.name}'.")
        nearest = min(wrong, key=lambda name: len(wrong[name]))
        for k in wrong[nearest][:1]:
            where = f"{nearest}[{k}] is {alike[nearest][k]:.10g}"
            return Check("tables", False, f"in the C, {where}, not {buffer.data[k]} as stored for '{buffer.name}'.")
    return Check("tables", True, f"The C holds all {sum(buffer.size for buffer in stored):,} stored constants.")


def _as_stored(values: Array, buffer: Buffer) -> Array:
    return values.astype(np.float32) if buffer.dtype == "float32" else values


def _numbers(text: str) -> Array:
    items = re.sub(r"-\s+", "-", text).replace("INT32_MIN", str(-(2**31))).replace(",", " ").split()
    try:
        return np.array([value_of(item) for item in items], np.float64)
    except ValueError:  # not a table of numbers
        return np.zeros(0)
