"""Lowers a law's cost by Levenberg-Marquardt steps that keep every linear loop stable and within its margins."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ....blocks.control.incremental import IncrementalLaw
from ....codegen import Array
from ...optimisation.levenberg_marquardt import damped_step, nielsen
from .margins import MAX_NOISE, Loops
from .parameters import is_free, packed, unpacked

PENALTY = 0.1  # on the square of each excess, against a cost of one
NOISE_AIM = 0.9 * MAX_NOISE
ATTEMPTS = 7


class Quadratic(NamedTuple):
    """A step s changes the cost by about s' curvature s - 2 descent' s."""

    descent: Array
    curvature: Array


class Cost(Protocol):
    def __call__(self, law: IncrementalLaw) -> float: ...

    def around(self, law: IncrementalLaw) -> Quadratic: ...


def descend(law: IncrementalLaw, cost: Cost, loops: Loops) -> Iterator[tuple[IncrementalLaw, float]]:
    """Each better law, with the logarithm of its cost plus the penalties. It ends when no step helps."""

    def total(law: IncrementalLaw) -> float:
        if not loops.is_stable(law):
            return np.inf
        penalty = PENALTY * np.sum(loops.closed(law).excess(noise).excess ** 2)
        return float(np.log(cost(law)) + penalty) if penalty < allowance else np.inf

    allowance, noise = np.inf, NOISE_AIM if loops.radius == 1 else np.inf  # stability comes first
    value, damping = np.array([total(law)]), np.array([1e-2])
    while np.isfinite(value[0]):
        size, quadratic = cost(law), cost.around(law)
        excess, jacobian = loops.closed(law).excess(noise, derivatives=True)
        allowance = value[0] - np.log(size) + 0.5  # a step that needs more is not worth flying
        descent = quadratic.descent / size - PENALTY * excess @ jacobian
        curvature = quadratic.curvature / size + PENALTY * jacobian.T @ jacobian
        scale = np.diag(quadratic.curvature) / size
        weights, free = packed(law), is_free(law)
        steps, lowered, damping = damped_step(
            value,
            (descent * free)[None],
            (curvature * np.outer(free, free))[None],
            scale[None] + 1e-9 * np.median(scale) + 1e-12,
            damping,
            lambda steps, _, law=law, weights=weights: np.array([total(unpacked(law, weights + steps[0]))]),  # type: ignore[misc]
            ATTEMPTS,
            nielsen,
        )
        if lowered[0] >= value[0]:
            return
        law, value = unpacked(law, weights + steps[0]), lowered
        yield law, float(value[0])


def converged(
    steps: Iterator[tuple[IncrementalLaw, float]],
    start: IncrementalLaw,
    most: int,
    gain: float,
    held_out: Callable[[IncrementalLaw], float] | None = None,
) -> IncrementalLaw:
    """After `most` steps, or once four together have gained less than `gain`.

    With a held-out cost, it is the law that did best on that, and six steps that do no better end it too.
    """
    values: list[float] = []
    law, tried = start, [(held_out(start), start)] if held_out else []
    for law, value in steps:
        values.append(value)
        if len(values) >= most or (len(values) > 4 and values[-5] - value < gain):
            break
        if held_out and len(values) % 3 == 0:
            tried.append((held_out(law), law))
            if np.argmin([cost for cost, _ in tried]) < len(tried) - 2:
                break
    return min([*tried, (held_out(law), law)], key=lambda pair: pair[0])[1] if held_out else law
