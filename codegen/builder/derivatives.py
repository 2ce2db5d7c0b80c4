"""Derivatives of symbolic values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..ir import operations as op
from ..ir.graph import Node
from ..ir.operations import constant
from ..passes.autodiff import pull_back
from ..passes.substitution import substituted
from ..passes.unroll import unrolled_between
from .value import Operand, Value, broadcast_to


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
