"""Which member of a fitted committee a controller predicts with.

One sensor cannot tell the members' states apart, so no observer can hold a committee that integrates or is unstable.
"""

from __future__ import annotations

import numpy as np

from .... import codegen as tt
from ....codegen import Array
from ...plants.model import PlantModel
from ...plants.signals import as_input, joined, trained_range
from .problem import nonzero

RUNS, HOLDS = 32, (4, 8, 16, 32, 64, 128)  # samples for each step of the inputs


def typical_member(plant: PlantModel) -> PlantModel:
    """The one whose response to random steps is nearest the committee's."""
    if len(plant.members) == 1:
        return plant
    logged = trained_range(joined("inputs", [plant.commands, plant.disturbances]))
    steps = np.random.default_rng(0).uniform(*logged, (len(HOLDS), RUNS, len(logged.low)))
    whole, *parts = (_response(each, np.repeat(steps, HOLDS, axis=0)) for each in (plant, *plant.members))
    return plant.members[int(np.argmin([np.abs(part - whole).mean() for part in parts]))]


def _response(plant: PlantModel, inputs: Array) -> Array:
    assert plant.states.initial is not None
    point = as_input(joined("point", [plant.states, plant.commands, plant.disturbances]))
    count, edge = plant.states.size, plant.states.size + plant.commands.size
    advance = tt.evaluator([point], tt.concatenate(plant.equations(point[:count], point[count:edge], point[edge:])))
    results = [np.tile(plant.states.initial, (RUNS, 1))]
    for row in inputs:
        results.append(advance(np.hstack([results[-1][:, :count], row])))
    return np.asarray(np.array(results[1:])[..., count:] / nonzero(trained_range(plant.outputs).radius))
