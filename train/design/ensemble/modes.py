"""One plant of a family: its local linear models, which training uses, and a controller's cost on the plant itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ....blocks.plants.model import PlantModel
from ....blocks.plants.signals import as_input, trained_range
from ....codegen import InputError, Program, Value
from ....codegen.ir.graph import Array
from ....codegen.ir.interpreter import Reference
from ....pipeline import Build
from .task import LEVELS, Episodes, Task

_FD_STEP = 1e-6
_NEWTON_STEPS = 30


@dataclass(frozen=True, eq=False)
class Mode:
    """The plant at one operating condition.

    step(state, command) gives the state one sample later, free of noise. The state starts with the measured signals.
    `state` and `command` are a guess at any rest point, from which the others are found.
    """

    step: Callable[[Array, Array], ArrayLike]
    state: ArrayLike
    command: ArrayLike

    def local_models(self, task: Task) -> tuple[Array, Array]:
        """At each of the task's levels: the rest point (state, command), and the next state's Jacobian there."""
        point = np.concatenate([np.ravel(self.state), np.ravel(self.command)]).astype(np.float64)
        size, commands = np.size(self.state), task.tracker.applied.size
        shape = np.shape(self.step(point[:size], point[size:]))
        if shape != (size,) or size < task.tracker.measured.size or len(point) != size + commands:
            raise InputError(
                f"a mode needs {commands} commands and a state that starts with the {task.tracker.measured.size} "
                f"measured signals. It has {len(point) - size} and {size}, and its step gives the shape {shape}."
            )
        rests, jacobians = np.zeros((LEVELS, len(point))), np.zeros((LEVELS, size, len(point)))
        nearest = int(np.argmin(np.abs(task.levels[:, 0] - point[0])))
        for levels in range(nearest, LEVELS), range(nearest, -1, -1):
            for level in levels:
                rests[level], jacobians[level] = self._rest(point, task.levels[level], task)
                point = rests[level]
            point = rests[nearest]
        return rests, jacobians

    def _rest(self, point: Array, tracked: Array, task: Task) -> tuple[Array, Array]:
        size, limits = np.size(self.state), task.tracker.limits
        for _ in range(_NEWTON_STEPS):
            fd_steps = _FD_STEP * np.maximum(np.abs(point), np.min(task.step))
            next_states = np.array(
                [self.step(p[:size], p[size:]) for p in point + np.vstack([0 * point, np.diag(fd_steps)])]
            )
            jacobian = (next_states[1:] - next_states[0]).T / fd_steps
            equations = np.vstack([jacobian - np.eye(size, len(point)), np.eye(len(tracked), len(point))])
            residual = np.concatenate([next_states[0] - point[:size], point[: len(tracked)] - tracked])
            try:
                correction = np.linalg.solve(equations, residual)
            except np.linalg.LinAlgError:
                break
            point = point - correction
            if np.all(np.abs(correction) < 100 * fd_steps):
                if np.all((limits.low <= point[size:]) & (point[size:] <= limits.high)):
                    return point, jacobian
                break
        raise InputError(
            f"the plant has no single rest point at {tracked.round(6).tolist()} within the command's limits. Narrow "
            "the task's goals, leave out that condition, or drop states that never settle."
        )

    def cost(self, controller: Program | Build, condition: Array, task: Task, episodes: Episodes) -> float:
        """Of a tracker's program, with a sample of delay. The episodes run side by side."""
        program = controller.program if isinstance(controller, Build) else controller
        takes_condition = len(program.step.inputs) > 3
        conditions = np.tile(condition if takes_condition else [], (len(episodes.level), 1))
        law = (
            _in_c(controller, len(conditions))
            if isinstance(controller, Build)
            else partial(Reference(program).call, "step")
        )
        size, sensors = np.size(self.state), task.tracker.measured.size
        states, applied = np.split(self.local_models(task)[0][episodes.level], [size], axis=1)
        total = 0.0
        for noise, (reference, _), weight in zip(episodes.noise, episodes.reference[1:], episodes.weight, strict=True):
            commands = law(np.hstack([states[:, :sensors] + noise, applied, episodes.goal, conditions]))[
                :, : applied.shape[1]
            ]
            states = np.array([self.step(*pair) for pair in zip(states, applied + episodes.disturbance, strict=True)])
            total += weight**2 * np.sum(
                task.residuals(states[:, : commands.shape[1]] - reference, commands - applied) ** 2
            )
            applied = commands
        return float(np.nan_to_num(total / episodes.noise[..., 0].size, nan=np.inf))


def modes_of(plant: PlantModel, task: Task) -> Callable[[Array], Mode]:
    """The plant at each value of its disturbances. A mode's state is the outputs, and then the plant's own."""
    tracker, count = task.tracker, plant.outputs.size
    sizes = tracker.measured.size, tracker.applied.size
    if sizes != (count, plant.commands.size) or not np.isclose(tracker.reference.sample_time, plant.sample_time):
        raise InputError(
            "the tracker does not suit the plant. Give it plant.measured, plant.applied and a reference model with "
            f"the sample time {plant.sample_time:g}."
        )

    def mode(condition: Array) -> Mode:
        def step(state: Array, command: Array) -> Array:
            next_state, outputs = plant.advance(state[count:], command, condition)
            return np.append(outputs, next_state)

        tracked = dict(zip(plant.outputs.labels, task.levels[LEVELS // 2], strict=False))
        rest = plant.trim(tracked | dict(zip(plant.disturbances.labels, condition, strict=True)))
        return Mode(step, np.append(rest.outputs, rest.state), rest.commands)

    return mode


def condition_of(plant: PlantModel, given: Value | None) -> Value | None:
    """An input for the plant's disturbances, if it has any; by default, over their trained range."""
    signal = plant.disturbances
    if given is None:
        return as_input(replace(signal, name="condition", range=trained_range(signal))) if signal.size else None
    if given.size != signal.size:
        raise InputError(f"the condition must be the plant's disturbances, {list(signal.labels)}. Leave it out.")
    return given


def _in_c(build: Build, lanes: int) -> Callable[[Array], Array]:
    runners = build.host().copies(lanes)
    return lambda rows: np.array([runner.step(row) for runner, row in zip(runners, rows, strict=True)])
