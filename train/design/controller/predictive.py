"""An MPC with the interface that every law has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .... import codegen as tt
from ....blocks import Mpc, tuned_mpc, with_mpc
from ....blocks.control.goals import Goals, scaled
from ....codegen import Array, Program
from ....codegen.ir.interpreter import Reference
from .checks import NewLaw
from .episodes import Law
from .time_scales import TimeScales

RETUNINGS = 1.0, 0.7, 0.45, 1.4  # of the aggressiveness; an unstable plant may need more, not less


def predictive_laws(goals: Goals, scales: TimeScales) -> Iterator[Program]:
    """As `with_mpc` tunes it, and then others to try if that fails."""
    plant = goals.plant
    limited = zip(plant.outputs.labels, goals.outputs.low, goals.outputs.high, strict=True)
    settings = Mpc(
        track=[plant.outputs.labels[k] for k in goals.tracked],
        low=goals.commands.low,
        high=goals.commands.high,
        rate=np.minimum(goals.max_move, 4) * goals.commands.radius if np.isfinite(goals.max_move).any() else None,
        limits={
            name: (low if np.isfinite(low) else None, high if np.isfinite(high) else None)
            for name, low, high in limited
            if np.isfinite([low, high]).any()
        },
        delay=goals.delay,
        linear=True,
        outputs_first=True,
        manual=True,
    )
    settings = tuned_mpc(plant, settings)
    slower = min(1, scales.move / goals.response) if goals.response else 1
    for factor in RETUNINGS:
        yield _with_inputs(with_mpc(plant, replace(settings, aggressiveness=factor * slower)), goals)


def _with_inputs(program: Program, goals: Goals) -> Program:
    entries = {}
    for name, inputs in ("step", goals.inputs), ("manual", [*goals.inputs, goals.applied]):
        own, given = tt.inputs_of(program.entries[name]), tt.join(inputs)
        parts = np.split(np.arange(given.size), np.cumsum([value.size for value in own])[:-1])
        mapping = {value: given[part].reshape(value.shape) for value, part in zip(own, parts, strict=True)}
        entries[name] = tt.rewire(program.entries[name], inputs, mapping)
    return replace(program, entries=entries)


def in_float(goals: Goals, program: Program) -> NewLaw:
    def new_law(*_: object) -> Law:
        reference = Reference(program)

        def law(outputs: Array, set_points: Array, disturbances: Array) -> Array:
            return scaled(reference.call("step", goals.step_inputs(outputs, set_points, disturbances)), goals.commands)

        return law

    return new_law
