"""The derivatives that tune a law, against finite differences."""

from dataclasses import replace

import numpy as np
import pytest

from trimtab import codegen as tt
from trimtab.blocks import PlantModel
from trimtab.blocks.control.goals import Goals
from trimtab.blocks.control.incremental import IncrementalLaw, Lags, Terms
from trimtab.train.design.controller.dynamics import Dynamics
from trimtab.train.design.controller.episodes import draw
from trimtab.train.design.controller.margins import Loops, Plants, false_rests
from trimtab.train.design.controller.parameters import packed, unpacked
from trimtab.train.design.controller.region import find_region
from trimtab.train.design.controller.stabilisation import SquaredError
from trimtab.train.design.controller.staged import staged
from trimtab.train.design.controller.time_scales import time_scales
from trimtab.train.design.controller.training import AbsoluteError, Scoring


@pytest.fixture(scope="module")
def region():
    """Two loops, of which one is curved and the other rings."""
    u, x = tt.input("u", 2, low=-1, high=1), tt.state("x", 3, low=-4, high=4)
    pushed = tt.concatenate([tt.tanh(u[:1] + 0.3 * u[1:]), u[1:], 0 * u[1:]])
    later = np.array([[0.8, 0, 0], [0, 0.86, -0.49], [0, 0.49, 0.86]]) @ x + 0.25 * pushed
    y = tt.Signal("y", (2,), "output", tt.Interval(np.array([-1, -0.5]), np.array([1, 0.5])))
    plant = PlantModel(tt.program([u], {y: x[[0, 2]]}, {x: later}), sample_time=1)
    return find_region(Dynamics(Goals(plant), plant), np.random.default_rng(0))


@pytest.fixture(scope="module")
def law(region):
    terms, random = (
        Terms(region.dynamics.goals, Lags((1, 0.3), (1, 0.3), (1,), (1,)), region.spare),
        np.random.default_rng(0),
    )
    gains = np.pad(np.diag([0.1, 0.002]), ((0, 0), (0, terms.size - 2))) + random.normal(0, 0.001, (2, terms.size))
    unit_gains = random.normal(0, 0.001, (2, 2, len(terms.scheduled)))
    return IncrementalLaw(terms, gains, 0.4, unit_gains, random.normal(0, 1, (2, len(terms.conditions) + 1)))


def slope_of(function, law):
    """A direction, and the derivative along it."""
    direction = np.random.default_rng(1).normal(size=len(packed(law)))
    ahead, behind = (function(unpacked(law, packed(law) + step * direction)) for step in (1e-7, -1e-7))
    return direction, (ahead - behind) / 2e-7


def test_the_derivative_of_the_flights_error(region, law):
    cost = AbsoluteError(Scoring(region, draw(region, 12, 1 / 3, np.random.default_rng(0)), 40), time_scale=1)
    direction, slope = slope_of(cost, law)
    assert -2 * cost.around(law).descent @ direction == pytest.approx(slope, rel=0.01)


def test_the_derivatives_of_the_margins(region, law):
    plants = Plants.of([region], 3, time_scales(region))
    loops = Loops(law.terms, replace(plants, corners=[corner._replace(peak=1.1) for corner in plants.corners]), 1.002)
    assert loops.is_stable(law)
    assert len(loops.ringing(law, False).excess)
    assert len(false_rests(law).excess)
    direction, slopes = slope_of(lambda law: loops.closed(law).excess(1e-5).excess, law)
    assert loops.closed(law).excess(1e-5, True).jacobian @ direction == pytest.approx(slopes, rel=1e-3, abs=1e-3)

    linear = replace(law, unit_gains=law.unit_gains[:0], layer=law.layer[:0])
    direction, slope = slope_of(SquaredError(loops), linear)
    assert -2 * SquaredError(loops).around(linear).descent @ direction == pytest.approx(slope, rel=1e-3)


def test_a_staged_graph_gives_what_the_interpreter_does():
    x = tt.input("x", 4, low=-3, high=3)
    hidden = tt.tanh(np.arange(8).reshape(2, 4) / 9 @ x + 0.2) * tt.exp(x[:2])
    result = tt.concatenate([tt.clip(hidden, -0.5, 0.7) + x[2:], tt.where(x > 0, x, 2.0), tt.softmax(x)])
    rows = np.random.default_rng(0).uniform(-3, 3, (5, 3, 4))
    assert staged(x, result)(rows) == pytest.approx(tt.evaluator([x], result)(rows), abs=1e-12)
