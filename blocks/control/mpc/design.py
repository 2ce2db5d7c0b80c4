"""Everything about a controller that is worked out before it runs."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from ....codegen import Array
from ...plants.model import PlantModel
from .condensed import Condensed
from .equilibria import Equilibria
from .linear import Linear
from .member import typical_member
from .observer import Correction, Observer
from .plan import Plan
from .prediction import Predictor
from .problem import Cost, Problem
from .settings import Mpc
from .terminal import Terminal


class Design:
    """`models` are the linearisations at several operating points. Whatever is fixed comes from the first."""

    def __init__(self, plant: PlantModel, mpc: Mpc) -> None:
        self.mpc = mpc
        self.problem = Problem(typical_member(plant), mpc)
        self.predictor = Predictor(self.problem)
        self.equilibria = Equilibria(self.predictor)
        self.curved = self._is_curved()
        self.models = self.equilibria.models if self.curved else [self.predictor.linearised(self.equilibria.centre)]
        self.has_terminal = self.equilibria.found and not self.problem.learns if mpc.terminal is None else mpc.terminal

    def _is_curved(self) -> bool:
        """A fitted model saturates beyond its log, so it need only be straight within that."""
        predictor = self.predictor
        if self.problem.learns:
            return True
        centre, random = self.equilibria.centre, np.random.default_rng(0)
        if self.problem.fitted:
            ends = self.equilibria.points
            points = centre + 0.8 * (ends - centre) + random.uniform(-0.01, 0.01, ends.shape)
        elif all(np.array_equal(*each.bounds) for each in (predictor.state_jacobian, predictor.output_jacobian)):
            points = random.uniform(-1, 1, (64, len(centre)))  # for the disturbances, which that proof leaves out
        else:
            return True
        a, b, c, d = predictor.linearised(centre)
        straight = np.column_stack([points, np.ones(len(points))]) @ np.block([[a, b], [c, d]]).T
        return not np.allclose(predictor.evaluate(points), straight, rtol=0, atol=1e-7)

    @property
    def linear(self) -> bool:
        return not self.curved if self.mpc.linear is None else self.mpc.linear

    def changed(self, **settings: object) -> Design:
        """With other penalties, gains, or shape of the plan."""
        design = copy(self)
        design.mpc = replace(self.mpc, **settings)  # type: ignore[arg-type]
        for name in "plan", "cost", "root", "corrections":
            vars(design).pop(name, None)
        return design

    def around(self, index: int) -> Design:
        """With another of the models first."""
        design = self.changed()
        design.models = [*self.models[index:], *self.models[:index]]
        for name in "observer", "terminal":
            vars(design).pop(name, None)
        return design

    @cached_property
    def observer(self) -> Observer:
        return Observer(self.problem, self.models[0])

    @cached_property
    def terminal(self) -> Terminal:
        return Terminal(self.problem, self.models[0])

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.problem, self.mpc, self.models[:1] if self.linear else self.models, self.linear)

    @cached_property
    def cost(self) -> Cost:
        return self.problem.cost(self.mpc)

    @cached_property
    def root(self) -> Array:
        """Of the terminal cost."""
        return self.terminal.root(self.cost) if self.has_terminal else self.terminal.command[:0]

    @cached_property
    def corrections(self) -> tuple[Correction, Correction]:
        fractions = np.array([self.mpc.offset_gain, self.mpc.measurement_gain], float)
        return self.observer.corrections(*(1 - (1 - fractions) ** self.mpc.aggressiveness))

    def condensed(self, model: Linear) -> Condensed:
        return Condensed(self.plan, model, self.observer, self.mpc.delay, self.mpc.preview)
