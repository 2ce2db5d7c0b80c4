"""A first law for any plant, from gains of zero.

Responses are discounted so steeply that even an unstable loop has a finite cost. Lowering that cost draws the poles in,
which allows less discount, until none is left.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....blocks.control.incremental import IncrementalLaw
from ....codegen import Array
from .descent import Quadratic, converged, descend
from .margins import Loops, Plants
from .time_scales import TimeScales

ROUNDS = 25
LOAD, STEP = 0.3, 0.3
MOVE_PRICE = 0.3


class SquaredError:
    """Of the outputs and the moves, after a step of a load and of a set point, on the model's own linearisations."""

    def __init__(self, loops: Loops, price: float = MOVE_PRICE) -> None:
        self.loops, self.price = loops, price

    def _responses(self, law: IncrementalLaw) -> tuple[Array, list[tuple[Array, Array]]]:
        """The terms' response; and that of the errors and of the moves, each with its derivative by the law's move."""
        loops, own = self.loops, self.loops.plants.own
        closed = loops.closed(law)
        plant, inverse = loops.plant[:2, :own], closed.inverse[:2, :own]
        tracked, outputs = loops.terms.goals.tracked, np.arange(plant.shape[-2])
        # An unstable mode may hardly show in the tracked outputs. The others need not settle at zero, though.
        scored = outputs if loops.radius > 1 else tracked
        change = loops.difference[:, :1, :1]
        weight = np.sqrt(loops.widths)[:, None, None] / change
        wanted = np.broadcast_to(STEP * loops.by_set_point, (*plant.shape[:2], *loops.by_set_point.shape))
        given = np.concatenate([LOAD * loops.by_output @ plant, wanted], axis=-1)
        commands = inverse @ (law.gains @ given)
        terms = closed.responding(plant, slice(None), commands, given)
        plant = plant[..., scored, :]
        errors = plant @ commands
        errors[..., : plant.shape[-1]] += LOAD * plant
        errors[..., plant.shape[-1] :] -= STEP * (scored[:, None] == tracked)
        priced = self.price * weight * change
        return terms, [(weight * errors, weight * plant @ inverse), (priced * commands, priced * inverse)]

    def __call__(self, law: IncrementalLaw) -> float:
        return float(sum(np.sum(np.abs(response) ** 2) for response, _ in self._responses(law)[1]))

    def around(self, law: IncrementalLaw) -> Quadratic:
        commands, count = law.gains.shape
        terms, responses = self._responses(law)
        pull = sum(before.conj().mT @ response for response, before in responses)
        left = sum(before.conj().mT @ before for _, before in responses)
        descent = -(pull @ terms.conj().mT).real.sum(axis=(0, 1, 2))
        right = terms.conj() @ terms.mT
        curvature = (np.reshape(left, (-1, commands**2)).T @ right.reshape(-1, count**2)).real
        curvature = curvature.reshape(commands, commands, count, count).swapaxes(1, 2).reshape(descent.size, -1)
        return Quadratic(np.r_[descent.ravel(), 0], np.pad(curvature, (0, 1)))  # the last weight is the carry


class Start(NamedTuple):
    """radius: a circle that holds every pole. The law is stable if that is one."""

    radius: float
    cost: float
    law: IncrementalLaw


def stabilised(law: IncrementalLaw, plants: Plants, scales: TimeScales) -> Start:
    """As near as a law with no network comes to making all these loops stable."""
    loops = Loops(law.terms, plants)
    fastest = loops.spectral_radius(law)
    radius = 1.0 if fastest < 1 - 1e-6 else fastest * (1 + 0.1 / scales.move + 0.2 * (fastest - 1))
    for _ in range(ROUNDS):
        circle = loops if radius == 1 else Loops(law.terms, plants, radius)
        cost = SquaredError(circle)
        law = converged(descend(law, cost, circle), law, 20 if radius == 1 else 5, 0.02)
        fastest = loops.spectral_radius(law)
        if radius == 1 or radius - fastest < 1e-2 * (radius - 1):
            break
        radius = 1.0 if fastest < 1 else fastest + 0.25 * (radius - fastest)
    return Start(circle.radius, cost(law), law)


def gentler(law: IncrementalLaw, loops: Loops) -> Iterator[IncrementalLaw]:
    """Ever calmer laws: the best one for small signals may swing between its limits after a large step."""
    for price in MOVE_PRICE * 4.0 ** np.arange(1, 6):
        law = converged(descend(law, SquaredError(loops, price), loops), law, 8, 0.02)
        yield law
