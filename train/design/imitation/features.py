"""What a network is told in place of the solver. The controller's observer, delay and interface stay as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .... import codegen as tt
from ....blocks.control.mpc.controller import Controller
from ....blocks.control.mpc.design import Design
from ....blocks.control.mpc.estimator import Situation
from ....blocks.control.mpc.linear import times
from ....blocks.control.mpc.linear_planner import LinearPlanner
from ....codegen import Array, Program, Value

Planned = tuple[Value, dict[Value, Value]]


class Told(NamedTuple):
    """The limits of the scaled command at this sample, and what it is to be found from."""

    low: Value
    high: Value
    features: Value


class Features:
    """On a linear model they are the solver's data. On another, the first `vanishing` are zero at rest on the
    reference, and the last command and the operating point follow.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        problem = design.problem
        self._linear = LinearPlanner(design) if design.linear else None
        waiting = design.mpc.delay * problem.command.size
        self.vanishing = 0 if design.linear else len(problem.tracked) + len(design.predictor.radius) + waiting

    def base(self, width: int) -> Array:
        """What a network adds to, on [features, 1]: the solver's law with no limits, or the last command."""
        count = self.design.problem.command.size
        return np.eye(count, width + 1, self.vanishing) if self._linear is None else self._linear.unlimited[:count]

    @property
    def directions(self) -> Array | None:
        """The combinations of the features that the solver's answer depends on, if that is known."""
        return None if self._linear is None else self._linear.unlimited[:, :-1]

    def __call__(self, now: Situation, references: Value) -> Told:
        problem, predictor, observer = self.design.problem, self.design.predictor, self.design.observer
        count = problem.command.size
        low, high = (tt.lift(np.full(count, side)) for side in (-1.0, 1.0))
        if self.design.mpc.rate is not None:
            low, high = tt.maximum(low, now.last - problem.rate), tt.minimum(high, now.last + problem.rate)
        if self._linear:
            return Told(low, high, self._linear.known(now, references))
        point = predictor.at(now.state, problem.physical(now.last), now.held)
        outputs = predictor.outputs(point) + times(observer.on_outputs, now.offsets)
        change = (predictor.next_state(point) - now.state) / predictor.radius + times(observer.on_state, now.offsets)
        vanishing = [references.reshape(-1) - outputs[problem.tracked], change, now.waiting - now.last]
        context = [now.last, outputs, predictor.scaled_held(now.held), now.offsets]
        return Told(low, high, tt.join([*vanishing, *context]))

    def controller(self, law: Callable[[Told], Value]) -> Controller:
        """With this law for the scaled command."""
        return Controller(self.design, _Planner(lambda now, references: (law(self(now, references))[None], {})))

    def telling(self, solves: bool) -> Program:
        """`step` takes the applied command last. It gives the solver's scaled command, or zeros, and what is told."""
        design = self.design.changed(applied=True, on_off=False, manual=False)
        solver, told = Controller(design).planner, list[Value]()

        def planned(now: Situation, references: Value) -> Planned:
            plan, kept = solver.planned(now, references) if solves else (tt.lift(np.zeros((1, now.last.size))), {})
            told.extend([plan[0], *self(now, references)])
            return plan, kept

        controller = Controller(design, _Planner(planned))
        updates = controller.step()[1]
        outputs = {"told": tt.join(told)}
        return tt.simplify(tt.program([*controller.inputs, controller.applied], outputs, updates))


class _Planner:
    def __init__(self, planned: Callable[[Situation, Value], Planned]) -> None:
        self._planned = planned

    def planned(self, now: Situation, references: Value) -> Planned:
        return self._planned(now, references)

    def at_rest(self, command: Value) -> dict[Value, Value]:
        return {}
