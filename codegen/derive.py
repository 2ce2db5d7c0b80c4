"""Reverse-mode derivatives, as a pass that builds more of the same graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .errors import InputError
from .graph import Node, named, schedule
from .operations import add, constant, rebuild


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


def substituted(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """The same function of other values."""
    new = dict(replacements)
    for node in schedule([root]):
        if node not in new and any(operand in new for operand in node.operands):
            with named(node.label):
                new[node] = rebuild(node, [new.get(operand, operand) for operand in node.operands])
    return new.get(root, root)
