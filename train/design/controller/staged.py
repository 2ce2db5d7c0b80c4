"""A small graph in few NumPy calls, since in a closed loop their overhead is nearly all of its time.

Every value is affine in the argument and the nonlinear nodes before it. So one product gives the operands of all the
nonlinear nodes of one kind and depth, and the linear nodes cost nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ....codegen import Array, Value, evaluator
from ....codegen.ir import operations as op
from ....codegen.ir.graph import Node, schedule

MAX_WIDTH = 600  # of the argument and the nonlinear nodes together, beyond which the products cost more than they save


def staged(argument: Value, result: Value) -> Callable[[Array], Array]:
    """As `evaluator`, for one argument and a result that are vectors."""
    nodes = schedule([result.node])
    stages = _stages(nodes)
    edges = np.cumsum([0, 1 + argument.size, *(sum(node.size for node in stage) for stage in stages)])
    if edges[-1] > MAX_WIDTH or any(node.operation is op.LOOP for node in nodes):
        return evaluator([argument], result)

    # A node's form is its value with each slot in turn at one, less its value with all at zero, which is slot 0's.
    probes = np.eye(edges[-1])
    slots = [argument.node, *(node for stage in stages for node in stage)]
    values = {node: probes[:, 1:][:, span] for node, span in zip(slots, op.spans(slots), strict=True)}
    for node in nodes:
        if node not in values:
            assert node.operation.value
            values[node] = node.operation.value(node, *(values[operand] for operand in node.operands))

    def form(parts: list[Node], known: int) -> Array:
        probed = op.side_by_side([probes[:, :0], *(values[node] for node in parts)])
        return np.ascontiguousarray(np.vstack([probed[:1], probed[1:known] - probed[0]]).T)

    steps = []
    for stage, first, last in zip(stages, edges[1:], edges[2:], strict=False):
        operands = [list(column) for column in zip(*(node.operands for node in stage), strict=True)]
        ends = np.cumsum([0, *(sum(node.size for node in column) for column in operands)]).tolist()
        matrix = form([node for column in operands for node in column], first)
        steps.append((stage[0], matrix, int(first), int(last), list(map(slice, ends, ends[1:]))))
    final = form([result.node], edges[-1])

    def function(rows: Array) -> Array:
        known = np.empty((final.shape[1], rows.size // argument.size))
        known[0], known[1 : 1 + argument.size] = 1, rows.reshape(-1, argument.size).T
        for node, matrix, first, last, spans in steps:
            operands = (matrix @ known[:first]).T
            known[first:last] = node.operation.value(node, *[operands[:, span] for span in spans]).T  # type: ignore[misc]
        return (final @ known).T.reshape(*rows.shape[:-1], -1)

    return function


def _stages(nodes: list[Node]) -> list[list[Node]]:
    depths: dict[Node, int] = {}
    stages: dict[tuple[int, object], list[Node]] = defaultdict(list)
    for node in nodes:
        depths[node] = max((depths[operand] for operand in node.operands), default=0)
        if node.operands and not (op.is_linear(node) or node.operation is op.PART):
            depths[node] += 1
            stages[depths[node], (node.operation.name, id(node.data)) if node.operation.elementwise else node].append(
                node
            )
    return [stages[key] for key in sorted(stages, key=lambda key: key[0])]
