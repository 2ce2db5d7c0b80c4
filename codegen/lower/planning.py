"""Chooses each dense layer's kernel, blocking and unrolling: the fewest cycles within a budget of code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..lowered.statements import Plan
from ..targets import Target

CODE_BUDGET = 4600  # bytes, and one more for each neuron
BLOCK_CYCLES, BLOCK_BYTES = 10, 28


class Shape(NamedTuple):
    outputs: int
    inputs: int
    dtype: str
    repeats: int
    finish_bytes: int  # code that follows the products, for each row of a block


def plan_layers(shapes: Sequence[Shape], target: Target, favour_size: bool) -> list[Plan]:
    """Puts one price in cycles on a byte of code, and raises it until the layers together fit the budget."""
    options = [_options(shape, target) for shape in shapes]
    fastest = sum(costs[:, 0].min() for _, costs in options)
    weight_bytes = sum(2 * shape.outputs * shape.inputs for shape in shapes)
    price = fastest * (2 / (weight_bytes + 1000) if favour_size else 2e-6)
    budget = CODE_BUDGET + sum(shape.outputs for shape in shapes)
    for _ in range(80):
        chosen = [int(np.argmin(costs @ [1, price])) for _, costs in options]
        if sum(costs[k, 1] for (_, costs), k in zip(options, chosen, strict=True)) <= budget:
            break
        price *= 1.15
    return [plans[k] for (plans, _), k in zip(options, chosen, strict=True)]


@cache
def _options(shape: Shape, target: Target) -> tuple[list[Plan], np.ndarray]:
    plans = list(_candidates(shape, target))
    return plans, np.array([_cost(plan, shape) for plan in plans])


def _candidates(shape: Shape, target: Target) -> Iterator[Plan]:
    for kernel in target.kernels_for(shape.dtype):
        steps = max(1, shape.inputs // kernel.group)
        for rows in range(1, min(kernel.most_rows, shape.outputs) + 1):
            for unroll in range(1, min(steps, 32) + 1):
                yield Plan(kernel.name, rows, unroll)


def _cost(plan: Plan, shape: Shape) -> tuple[float, float]:
    kernel = plan.kernel
    steps = -(-shape.inputs // kernel.group)
    turns = shape.inputs // kernel.group // plan.unroll
    looped = turns if turns > 1 else 0
    written = steps - max(looped - 1, 0) * plan.unroll
    cycles, size = 5.0 * shape.inputs * kernel.paired, 0.0
    for count, rows in plan.blocks(shape.outputs):
        stored = plan.stored_rows(rows)
        step_cycles = kernel.step_cycles[0] + kernel.step_cycles[1] * stored
        cycles += count * (steps * step_cycles + looped * kernel.loop_cycles + BLOCK_CYCLES + 3 * rows * kernel.paired)
        size += (
            written * (kernel.step_bytes[0] + kernel.step_bytes[1] * stored) + rows * shape.finish_bytes + BLOCK_BYTES
        )
    padding = sum(count * plan.stored_rows(rows) for count, rows in plan.blocks(shape.outputs)) - shape.outputs
    return cycles * shape.repeats, size + 2 * padding * shape.inputs
