"""Smooth functions of one variable. Lowering tabulates each from the float64 definition here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from .graph import Array, Interval, Node, Operation
from .operations import MINIMUM, add, affine, constant, make, multiply


@dataclass(frozen=True, eq=False)
class Curve:
    name: str
    function: Callable[[Array], Array]
    derivative: Callable[[Node, Node], Node]  # of the argument and the result
    turning_points: tuple[float, ...] = ()
    period: float | None = None
    domain: tuple[float, float] = (-np.inf, np.inf)
    exponent: float | None = None  # x ** exponent, or 0 for the logarithm; these scale with their argument
    derivative_bounds: tuple[float, float, float] = (np.inf,) * 3  # of the first, second and fourth, if it is monotonic
    rectifies: bool = False  # far from zero it is max(x, 0), give or take a constant

    @cached_property
    def bend(self) -> Curve:
        """What a rectifying curve adds to max(x, 0)."""
        return Curve(f"{self.name} bend", lambda x: self.function(x) - np.maximum(x, 0), self.derivative)

    def __call__(self, x: Node) -> Node:
        return make(CURVE, [x], data=self)

    @property
    def has_pole(self) -> bool:
        return self.exponent is not None and self.exponent <= 0

    def image(self, x: Interval) -> Interval:
        low, high = np.clip(x, *self.domain)
        extrema = np.array(self.turning_points)[:, None]
        if self.period:
            extrema = extrema + self.period * np.ceil((low - extrema) / self.period)
        values = self.function(np.vstack([low, high, np.clip(extrema, low, high)]))
        pole = self.has_pole & (low < 0) & (high >= 0)
        return Interval(np.where(pole, -np.inf, values.min(axis=0)), np.where(pole, np.inf, values.max(axis=0)))


CURVE = Operation(
    "curve",
    lambda node, x: node.data.function(x),
    lambda node, x: node.data.image(x),
    lambda node, g: [multiply(g, node.data.derivative(node.operands[0], node))],
    elementwise=True,
)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _erf(x: Array) -> Array:
    from scipy.special import erf  # slow to import, and rarely needed

    return np.asarray(erf(x))


def _bell(x: Node, height: float, rate: float) -> Node:
    return affine(EXP(affine(multiply(x, x), -rate)), height)


@cache
def power(exponent: float) -> Curve:
    """x ** exponent for x >= 0; the reciprocal also takes negative x."""
    return Curve(
        {-1: "reciprocal", 0.5: "sqrt"}.get(exponent, f"power {exponent:g}"),
        lambda x: x**exponent,
        lambda x, y: affine(multiply(y, y), -1) if exponent == -1 else affine(power(exponent - 1)(x), exponent),
        domain=(-np.inf if exponent == -1 else 0, np.inf),
        exponent=exponent,
    )


LOG = Curve("log", np.log, lambda x, y: power(-1.0)(x), domain=(0, np.inf), exponent=0)
EXP = Curve("exp", np.exp, lambda x, y: y)
TANH = Curve("tanh", np.tanh, lambda x, y: affine(multiply(y, y), -1, 1), derivative_bounds=(1, 0.77, 4.09))
SIGMOID = Curve(
    "sigmoid", _sigmoid, lambda x, y: multiply(y, affine(y, -1, 1)), derivative_bounds=(0.25, 0.0963, 0.128)
)
SOFTPLUS = Curve("softplus", lambda x: np.logaddexp(x, 0), lambda x, y: SIGMOID(x), rectifies=True)
ERF = Curve("erf", _erf, lambda x, y: _bell(x, 2 / np.sqrt(np.pi), 1))
ELU = Curve(
    "elu",
    lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    lambda x, y: make(MINIMUM, [affine(y, 1, 1), constant(1, y.size)]),
    rectifies=True,
)
SILU = Curve(
    "silu",
    lambda x: x * _sigmoid(x),
    lambda x, y: add(y, multiply(SIGMOID(x), affine(y, -1, 1))),
    turning_points=(-1.278464542761074,),
    rectifies=True,
)
GELU = Curve(
    "gelu",
    lambda x: x * (1 + _erf(x / np.sqrt(2))) / 2,
    lambda x, y: add(affine(ERF(affine(x, 0.5**0.5)), 0.5, 0.5), multiply(x, _bell(x, (2 * np.pi) ** -0.5, 0.5))),
    turning_points=(-0.751791524693564,),
    rectifies=True,
)
SIN: Curve = Curve(
    "sin", np.sin, lambda x, y: SIN(affine(x, 1, np.pi / 2)), turning_points=(-np.pi / 2, np.pi / 2), period=2 * np.pi
)
# Only near zero: functions.arctan2 reduces its argument to this.
ARCTAN = Curve("arctan", np.arctan, lambda x, y: power(-1.0)(affine(multiply(x, x), 1, 1)))
