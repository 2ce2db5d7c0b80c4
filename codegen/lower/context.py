"""What the lowering of all of a program's entries shares."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .. import operations as op
from ..accumulators import with_accumulators
from ..calibrate import Calibration, repeats
from ..curves import CURVE
from ..graph import Array, Node, users_of
from ..layers import Layers
from ..limits import FINE_NOISE
from ..lowered.statements import Buffer, Plan, Product, Ref, Rounding
from ..programs import Program
from ..targets import Target
from ..whole import whole_numbers
from .formats import HEADROOM, SMALLEST_SCALE, WIDE_BITS, Format
from .planning import Shape, plan_layers
from .rounding import WeightRounder
from .tables import LINEAR, tabulate


class Analysis:
    """What is known of a program before any precision is chosen. `program` is the source, as it is to be lowered."""

    def __init__(self, source: Program, calibration: Calibration) -> None:
        self.source, self._given = source, calibration
        self.accumulation = with_accumulators(source, calibration.range_of, whole_numbers(source.entries.values()))
        self.program, self.calibration = self.accumulation.program, calibration.renamed(self.accumulation.renamed)
        self.layers = Layers(self.program)
        self.whole = whole_numbers(self.program.entries.values())
        self._rounders: dict[Node, WeightRounder] = {}

    @cached_property
    def fine(self) -> Analysis:
        """With no room for 16-bit rounding. After a pole or a cancellation, that room can dwarf the values."""
        return Analysis(self.source, replace(self._given, noise=FINE_NOISE).settled(self.source))

    @property
    def is_sound(self) -> bool:
        return self.calibration.is_sound(self.program)

    @property
    def lasting(self) -> list[Node]:
        """The states that outlast the horizon: an integrator at any operating point, and any other at most."""
        shares = self.calibration.dynamics.lasting
        return [state for state, share in shares.items() if share > (0 if state in self.accumulation.reach else 0.5)]

    def rounder(self, layer: Node) -> WeightRounder:
        x = layer.operands[0]
        if x not in self._rounders:
            self._rounders[x] = WeightRounder(self.calibration.samples.get(x), self.calibration.range_of(x))
        return self._rounders[x]


class Packing(NamedTuple):
    """Part of a learned layer's working copy: `value` is computed from the master weights, and stored in `ref`."""

    ref: Ref
    value: Node
    flips: Array | int = 0


class Context:
    def __init__(self, analysis: Analysis, target: Target, wide: Set[str] | None, favour_size: bool) -> None:
        self.analysis, self.target, self.wide = analysis, target, wide
        self.states: dict[Node, tuple[Ref, Format]] = {}
        self.packings: dict[Node, list[Packing]] = {}
        self.roundings: dict[str, Rounding] = {}
        self._remainders = 0
        self._constants: dict[tuple[str, bytes], Buffer] = {}
        self._plans = self._plan(favour_size)

    def dtype(self, layer: str) -> str:
        return "float32" if self.wide is None else "int32" if layer in self.wide else "int16"

    @property
    def adaptive_dtype(self) -> str:
        """The arithmetic of learners and filters."""
        return "float32" if self.wide is None or self.target.has_fpu else "int32"

    def _plan(self, favour_size: bool) -> dict[tuple[Node, str], Plan]:
        shapes, tables, calibration = {}, set(), self.analysis.calibration
        for entry in self.analysis.program.entries.values():
            users = users_of(entry.nodes)
            for node in entry.nodes:
                if (
                    node in calibration.domains
                    and node.data.exponent is None
                    and node.operands[0].operation is op.DENSE
                ):
                    tables.add(tabulate(node.data, calibration.domains[node], calibration.limits[node], LINEAR))
                if node.operation in (op.DENSE, op.LEARNED_DENSE):
                    dtype = self.adaptive_dtype if entry.adapts else self.dtype(self.analysis.layers.of(node))
                    tabled = any(user.operation is CURVE for user in users[node])
                    shapes[node, dtype] = Shape(node.size, node.operands[0].size, dtype, repeats(node), tabled)
        table_bytes = sum(4 * table.segments for table in tables)
        return dict(zip(shapes, plan_layers(list(shapes.values()), self.target, table_bytes, favour_size), strict=True))

    def constant(self, name: str, dtype: str, values: Array) -> Buffer:
        """Equal tables are stored once."""
        data = np.ravel(values).astype(dtype)
        return self._constants.setdefault((dtype, data.tobytes()), Buffer(name, dtype, data.size, "constant", data))

    def remainder(self, dtype: str, size: int) -> Ref:
        """State for what a sum leaves over."""
        self._remainders += 1
        return Buffer(f"remainder_{self._remainders}", dtype, size, "state").whole

    def loop_grid(self, node: Node) -> tuple[Array, int]:
        """The scale of a value in an accumulator's loop, and its largest code: a sum of such values has to fit."""
        accumulation = self.analysis.accumulation
        top = 2**WIDE_BITS // (accumulation.gain + 1)
        return np.maximum(accumulation.reach[node] * HEADROOM / top, SMALLEST_SCALE), top + top // 4

    def product(self, node: Node, source: Ref, weights: Array, bias: Array) -> Product:
        """A dense layer whose weights lie in flash."""
        dtype, name = source.buffer.dtype, self.analysis.layers.of(node)
        plan = self._plans[node, dtype]
        plan = replace(plan, bias_first=plan.kernel.streams_bias)
        positions, length = plan.layout(*weights.shape)
        packed = np.zeros(length, weights.dtype)
        packed[positions] = weights ^ plan.flips(*weights.shape) if plan.kernel.paired else weights
        if plan.bias_first:
            # A paired kernel takes the high row's sum, bias and all, off the low row's.
            low_rows = plan.flips(len(bias), 1)[:, 0] != 0
            words = bias + low_rows * (np.append(bias[1:], 0) << 16) * (
                np.arange(len(bias)) % plan.rows < plan.rows - 1
            )
            halves = plan.bias_positions(*weights.shape)
            packed[halves], packed[halves + 1] = words, words >> 16
        stored_bias = self.constant(f"{name} bias", _accumulator(dtype), bias)
        return Product(source, self.constant(f"{name} weights", dtype, packed), stored_bias, plan)

    def learned_product(self, node: Node, source: Ref, weights: Node, bias: Node) -> Product:
        """A dense layer whose weights lie in RAM, refreshed from the given values whenever learning moves them."""
        dtype, number = source.buffer.dtype, [*self.packings, node].index(node)
        plan, shape = self._plans[node, dtype], (node.size, source.size)
        positions, length = plan.layout(*shape)
        stored = Buffer(f"weights{number}", dtype, length, "banked")
        stored_bias = Buffer(f"bias{number}", _accumulator(dtype), node.size, "banked")
        self.packings[node] = [
            Packing(Ref(stored, positions.ravel()), weights, plan.flips(*shape).ravel()),
            Packing(stored_bias.whole, bias),
        ]
        return Product(source, stored, stored_bias, plan)


def _accumulator(dtype: str) -> str:
    return "float32" if dtype == "float32" else "int32"


def split_weights(node: Node) -> tuple[Node, Node]:
    """A learned layer's weights, row by row, and its biases."""
    positions = np.arange(node.operands[1].size).reshape(node.size, -1)
    return op.take(node.operands[1], positions[:, :-1]), op.take(node.operands[1], positions[:, -1])
