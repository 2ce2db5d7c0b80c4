"""Reverse-mode derivatives, as a pass that builds more of the same graph."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import InputError
from ..ir import operations as op
from ..ir.graph import Node, NodeName, dependents, named, schedule
from ..ir.operations import add, constant
from .unroll import unrolled_between


def pull_back(output: Node, cotangent: Node, variables: Sequence[Node]) -> list[Node]:
    """The gradient of sum(cotangent * output) with respect to each variable.

    Loops on the way are written out, so that each iteration's derivative has a scale and proved zeros of its own.
    """
    output = unrolled_between(variables, output)
    nodes = schedule([output])
    varying = dependents(nodes, variables)
    gradients = {output: cotangent}
    for node in reversed(nodes):
        if node not in gradients or node not in varying or node in variables:
            continue
        if node.operation.pullback is None:
            operation = (node.operands[0] if node.operation is op.PART else node).operation
            raise InputError(
                f"there is no derivative through the operation '{operation.name}' in {node.title}. Use only what "
                "comes after it."
            )
        with named(NodeName(f"{node.label} derivative")):
            for operand, contribution in zip(
                node.operands, node.operation.pullback(node, gradients[node]), strict=True
            ):
                if contribution is not None and operand in varying:
                    gradients[operand] = add(gradients[operand], contribution) if operand in gradients else contribution
    return [gradients.get(variable) or constant(0, variable.size) for variable in variables]
