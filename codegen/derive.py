"""Reverse-mode derivatives, as a pass that builds more of the same graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from . import operations as op
from .builder import Operand, Value, broadcast_to
from .calling import substituted
from .errors import InputError
from .graph import Node, NodeName, dependents, named, schedule
from .operations import add, constant
from .unroll import unrolled_between


def jacobian(y: Value, x: Value) -> Value:
    """dy/dx, shaped y.shape + x.shape. x is any value that y was computed from, or slices of several, joined."""
    sources = _sources(x.node)
    if any(map(op.is_constant, sources)):
        raise InputError("there is no derivative with respect to a constant. Make it with input() or state().")
    output = unrolled_between(sources, y.node)
    numbered = {
        source: constant(np.arange(span.start, span.stop))
        for source, span in zip(sources, op.spans(sources), strict=True)
    }
    columns = substituted([x.node], numbered)[0].data
    rows = [op.take(op.concat(pull_back(output, constant(seed), sources)), columns) for seed in np.eye(y.size)]
    return Value(op.concat(rows), y.shape + x.shape)


def gradients(y: Value, cotangent: Operand, variables: Sequence[Value]) -> list[Value]:
    """Of sum(cotangent * y), with respect to each input or state, in one backward pass."""
    nodes = pull_back(y.node, broadcast_to(cotangent, y.shape).node, [variable.node for variable in variables])
    return [Value(node, variable.shape) for node, variable in zip(nodes, variables, strict=True)]


def _sources(node: Node) -> list[Node]:
    """What a value only rearranges. Slices of slices are folded, so a graph need not pass through the value itself."""
    if node.operation not in (op.TAKE, op.CONCAT):
        return [node]
    return list(dict.fromkeys(source for operand in node.operands for source in _sources(operand)))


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
