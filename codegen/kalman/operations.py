"""The Kalman update and prediction as operations of a Program."""

from __future__ import annotations

import numpy as np

from ..ir.graph import Array, Interval, Node, Operation
from ..ir.operations import make, parts
from . import fixed, floating
from .settings import Measurement, Transition


def _value(node: Node, *operands: Array) -> Array:
    lanes = max(map(len, operands))
    factors, *given = (np.resize(operand, (lanes, operand.shape[1])) for operand in operands)
    if isinstance(node.data, Transition):
        for lane in zip(factors, *given, strict=True):
            floating.predict(node.data, *lane)
        return factors
    corrections = [
        floating.update(node.data, held, jacobian, innovations, ~np.isnan(innovations))[0]
        for held, jacobian, innovations in zip(factors, *given, strict=True)
    ]
    return np.hstack([corrections, factors])


def _bounds(node: Node) -> Interval:
    largest = np.full(node.size, fixed.ONE / 2**fixed.CORRECTION_BITS)
    return Interval(-largest, largest)


KALMAN = Operation("kalman", _value, _bounds, opaque=True)


def kalman_update(settings: Measurement, factors: Node, jacobian: Node, innovations: Node) -> list[Node]:
    """The correction to the unknowns, and the next factors, which must be the update of the state `factors`."""
    sizes = [settings.size, factors.size]
    return parts(make(KALMAN, [factors, jacobian, innovations], sum(sizes), settings), sizes)


def kalman_predict(settings: Transition, factors: Node, jacobian: Node) -> Node:
    """The next factors, which must be the update of the state `factors`."""
    return parts(make(KALMAN, [factors, jacobian], factors.size, settings), [0, factors.size])[1]
