"""Compares the weights and tables in the C with the stored ones.

No set of inputs is sure to show a change in every weight, since its neuron may seldom fire.
"""

from __future__ import annotations

import re

import numpy as np

from ..codegen.graph import Array
from ..codegen.lowered.statements import Buffer, Dense, Lowered, flattened
from .checks import Check

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_TABLE = re.compile(r"(\w+)\s*\[\s*\d+\s*\][\w\s]*=\s*\{([^{}]*)\}")


def check_tables(lowered: Lowered, source: str) -> Check:
    found = {name: _numbers(text) for name, text in _TABLE.findall(_COMMENT.sub(" ", source))}
    stored = _emitted(lowered)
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
    items = text.replace("INT32_MIN", str(-(2**31))).replace("f", "").replace(",", " ").split()
    try:
        return np.array(items, np.float64)
    except ValueError:  # not a table of weights
        return np.zeros(0)


def _emitted(lowered: Lowered) -> list[Buffer]:
    """A bias that lies among its layer's weights needs no table of its own."""
    layers = (s for function in lowered.all_functions() for s in flattened(function.body) if isinstance(s, Dense))
    inside = {layer.product.bias for layer in layers if layer.product.plan.bias_first}
    return [buffer for buffer in lowered.buffers("constant") if buffer not in inside]
