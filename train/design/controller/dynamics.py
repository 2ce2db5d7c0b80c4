"""A plant model on scaled signals, for many runs at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from .... import codegen as tt
from ....blocks import PlantModel
from ....blocks.control.goals import Goals, physical, scaled
from ....codegen import Array, Value
from .staged import staged

CHUNK = 2048  # points that are differentiated at once, which then stay in the cache


class Dynamics:
    """A point is the state, the commands and the disturbances. `advance` gives the next state and the outputs then."""

    def __init__(self, goals: Goals, plant: PlantModel) -> None:
        self.goals, self.plant = goals, plant
        self.states, self.commands = plant.states.size, plant.commands.size
        self._point = tt.input("point", self.states + self.commands + plant.disturbances.size, low=-1e9, high=1e9)
        x, u, d = (self._point[span] for span in self._spans)
        held = physical(u, goals.commands), physical(d, goals.disturbance_scale) if d.size else ()
        next_state = plant.equations(x, *held)[0]
        outputs = scaled(plant.equations(next_state, *held)[1], goals.output_scale)
        self._result = self._simplified(tt.concatenate([next_state, outputs]))
        self.advance = staged(self._point, self._result)

    @property
    def _spans(self) -> list[slice]:
        return [
            slice(self.states),
            slice(self.states, self.states + self.commands),
            slice(self.states + self.commands, None),
        ]

    def _simplified(self, value: Value) -> Value:
        (result,) = tt.outputs_of(tt.simplify(tt.program([self._point], {"result": value})).step).values()
        return result

    @cached_property
    def _rows(self) -> tuple[Array, Array, Callable[[Array], Array] | None]:
        rows = [tt.jacobian(self._result[k], self._point) for k in range(self._result.size)]
        varying = np.flatnonzero([not row.is_constant for row in rows])
        known = tt.stack([row if row.is_constant else np.zeros(row.size) for row in rows])
        constant = tt.evaluator([self._point], known)(np.zeros(self._point.size))
        if not len(varying):
            return constant, varying, None
        return constant, varying, tt.evaluator([self._point], tt.stack([rows[k] for k in varying]))

    @property
    def constant_rows(self) -> Array:
        """The Jacobian of `advance`, with zeros in the rows that vary. Dead time makes many rows, all constant."""
        return self._rows[0]

    @property
    def varying(self) -> Array:
        return self._rows[1]

    def varying_rows(self, points: Array) -> Array:
        """[..., row, element of the point]"""
        flat = points.reshape(-1, points.shape[-1])
        rows = np.empty((len(flat), len(self.varying), flat.shape[1]), points.dtype)
        for first in range(0, len(flat), CHUNK):
            if self._rows[2]:
                rows[first : first + CHUNK] = self._rows[2](flat[first : first + CHUNK])
        return rows.reshape(*points.shape[:-1], *rows.shape[1:])

    def jacobian(self, points: Array) -> Array:
        rows = np.tile(self.constant_rows, (len(points), 1, 1))
        rows[:, self.varying] = self.varying_rows(points)
        return rows
