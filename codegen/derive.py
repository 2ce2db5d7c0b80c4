"""Reverse-mode derivatives, as a pass that builds more of the same graph."""

from __future__ import annotations

from collections.abc import Sequence

from .errors import InputError
from .graph import Node, named, schedule
from .operations import add, constant


def pull_back(output: Node, cotangent: Node, variables: Sequence[Node]) -> list[Node]:
    """The gradient of sum(cotangent * output) with respect to each variable."""
    nodes = schedule([output])
    varying = set(variables)
    for node in nodes:
        if not varying.isdisjoint(node.operands):
            varying.add(node)
    gradients = {output: cotangent}
    for node in reversed(nodes):
        if node not in gradients or node not in varying or node in variables:
            continue
        if node.operation.pullback is None:
            raise InputError(f"there is no derivative through '{node.label}'. Choose layers that come after it.")
        with named(f"{node.label} derivative"):
            for operand, share in zip(node.operands, node.operation.pullback(node, gradients[node]), strict=True):
                if share is not None and operand in varying:
                    gradients[operand] = add(gradients[operand], share) if operand in gradients else share
    return [gradients.get(variable) or constant(0, variable.size) for variable in variables]
