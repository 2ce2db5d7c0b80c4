"""Kernels for Armv6-M, which has few low registers and no long multiply."""

from __future__ import annotations

import numpy as np

from ..ir.graph import Array
from .base import Cost, Kernel, Plan, Shape
from .formats import INT16, INT32


class Thumb(Kernel):
    step_template = "dense/thumb.c.j2"


class ThumbFunction(Kernel):
    """A whole layer in assembly, with its sums in the high registers. A loop in C then finishes them."""

    layer_template = "dense/armv6m.c.j2"
    is_function = True
    paired = False
    loop_cycles = 4
    block = Cost(cycles=20, bytes=28)
    call_bytes = 200  # with the finishing loop
    prologue_bytes = 150

    def setup_cost(self, plan: Plan, shape: Shape) -> Cost:
        return Cost(cycles=0, bytes=self.prologue_bytes)

    def finish_cost(self, shape: Shape) -> Cost:
        return Cost(cycles=6, bytes=10)


class PairedThumbFunction(ThumbFunction):
    """Two rows share a word, the low one offset by 32768, so that one multiplication serves the low row."""

    paired = True
    streams_bias = True
    widen_cycles_per_input = 5.5
    widen_setup_cycles = 40

    def workspace(self, outputs: int, inputs: int) -> int:
        return outputs + inputs

    def stored_rows(self, rows: int) -> int:
        return rows + rows % 2

    def flips(self, plan: Plan, outputs: int, inputs: int) -> Array:
        is_low = np.arange(outputs) % plan.rows % 2 == 0
        return np.repeat(np.where(is_low, np.iinfo(np.int16).min, 0), inputs).reshape(outputs, inputs)

    def stored_bias(self, plan: Plan, bias: Array) -> Array:
        """The kernel takes the high row's sum, bias and all, off the low row's."""
        in_block = np.arange(len(bias)) % plan.rows
        has_partner = (in_block % 2 == 0) & (in_block + 1 < plan.rows)
        return np.where(has_partner, bias + (np.append(bias[1:], 0) << 16), bias)

    def setup_cost(self, plan: Plan, shape: Shape) -> Cost:
        """The inputs are widened and summed before the first block, and an odd block stores a row of zeros."""
        padding = shape.inputs * sum(count for count, rows in plan.blocks(shape.outputs) if rows % 2)
        cycles = self.widen_cycles_per_input * shape.inputs + self.widen_setup_cycles
        return Cost(cycles, self.prologue_bytes + padding * np.dtype(self.formats.weights).itemsize)


THUMB16 = Thumb("thumb16", INT16, max_rows=2, step=Cost(4, 6), row=Cost(6, 10))
PACKED = PairedThumbFunction("packed", INT16, max_rows=6, step=Cost(3, 4), row=Cost(3, 5), max_written=144)
HALVES = ThumbFunction("halves", INT32, max_rows=5, step=Cost(4, 6), row=Cost(19, 36), max_written=24)
