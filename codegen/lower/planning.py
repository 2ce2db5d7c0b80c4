"""Chooses each dense layer's kernel, blocking and unrolling: the fewest cycles within a budget of code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..lowered.statements import Plan
from ..targets import Target

CODE_BUDGET = 8000  # bytes, with the tables, and one more for each neuron
SOFT_FLOAT_BYTES = 1500  # left for encoding, where there is no FPU
MOST_SLOWING = 1.5  # a program of very many layers passes the budget sooner than crawl
BLOCK_CYCLES, BLOCK_BYTES, LAYER_BYTES, FINISHING_LOOP_BYTES = 10, 28, 50, 150


class Shape(NamedTuple):
    outputs: int
    inputs: int
    dtype: str
    repeats: int
    tabled: bool  # a curve follows it


def plan_layers(shapes: Sequence[Shape], target: Target, table_bytes: int, favour_size: bool) -> list[Plan]:
    """Puts one price in cycles on a byte of code, and raises it until the layers together fit the budget."""
    options = [_options(shape, target) for shape in shapes]
    fastest = sum(costs[:, 0].min() for _, costs in options)
    weight_bytes = sum(2 * shape.outputs * shape.inputs for shape in shapes)
    price = fastest * (2 / (weight_bytes + 1000) if favour_size else 2e-6)
    budget = CODE_BUDGET + sum(shape.outputs for shape in shapes) - SOFT_FLOAT_BYTES * (not target.has_fpu)
    wider = sum(4 * shape.outputs * shape.inputs for shape in shapes if shape.dtype != "int16")
    budget = max(budget - table_bytes, CODE_BUDGET // 2 * bool(wider)) + wider // 50
    for _ in range(80):
        chosen = [int(np.argmin(costs @ [1, price])) for _, costs in options]
        # Layers of one shape share a kernel that is a function of its own.
        sizes = {
            shape if plans[k].kernel.whole_layer else number: costs[k, 1]
            for number, (shape, (plans, costs), k) in enumerate(zip(shapes, options, chosen, strict=True))
        }
        calls = sum(
            LAYER_BYTES + FINISHING_LOOP_BYTES * plans[k].kernel.whole_layer
            for (plans, _), k in zip(options, chosen, strict=True)
        )
        cycles = sum(costs[k, 0] for (_, costs), k in zip(options, chosen, strict=True))
        if sum(sizes.values()) + calls <= budget or cycles > MOST_SLOWING * fastest:
            break
        price *= 1.15
    return [plans[k] for (plans, _), k in zip(options, chosen, strict=True)]


@cache
def _options(shape: Shape, target: Target) -> tuple[list[Plan], np.ndarray]:
    plans = list(_candidates(shape, target))
    return plans, np.array([_cost(plan, shape) for plan in plans])


def _candidates(shape: Shape, target: Target) -> Iterator[Plan]:
    for kernel in target.kernels_for(shape.dtype):
        steps = max(1, shape.inputs // kernel.group) if kernel.group else 1
        for rows in range(1, min(kernel.most_rows, shape.outputs) + 1):
            # A step's offsets, and a branch over a turn of the loop and what is left after it, have a limited reach.
            reach = min(32, kernel.most_written // (rows + rows % 2))
            for unroll in range(1, min(steps, reach) + 1):
                yield Plan(kernel.name, rows, unroll)


def _cost(plan: Plan, shape: Shape) -> tuple[float, float]:
    kernel = plan.kernel
    group = kernel.group or 1
    steps, turns = -(-shape.inputs // group), shape.inputs // group // plan.unroll
    looped = turns if turns > 1 else 0
    written = steps - max(looped - 1, 0) * plan.unroll
    finish_bytes = 10 if kernel.whole_layer else 24 if not shape.tabled else 44 if shape.dtype == "int16" else 110
    cycles, size = (5.5 * shape.inputs + 40) * kernel.paired, 150.0 * kernel.whole_layer
    for count, rows in plan.blocks(shape.outputs):
        stored = plan.stored_rows(rows)
        step_cycles = kernel.step_cycles[0] + kernel.step_cycles[1] * stored
        cycles += count * (
            steps * step_cycles + looped * kernel.loop_cycles + BLOCK_CYCLES + (10 + 6 * rows) * kernel.whole_layer
        )
        size += written * (kernel.step_bytes[0] + kernel.step_bytes[1] * stored) + rows * finish_bytes + BLOCK_BYTES
    padding = sum(count * plan.stored_rows(rows) for count, rows in plan.blocks(shape.outputs)) - shape.outputs
    return cycles * shape.repeats, size + 2 * padding * shape.inputs
