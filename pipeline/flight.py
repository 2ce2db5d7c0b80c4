"""A controller's C in closed loop, on its own model or on another plant."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..blocks import OperatingPoint, PlantModel
from ..codegen import Array, InputError, Status
from ..runtime.logs.log import ColumnKey, Log, read_log, write_log
from ..runtime.simulation.loop import Plant, SimulatedPlant, closed_loop
from .builds.build import Build
from .data.schedule import read_schedule


@dataclass(frozen=True)
class Flight:
    """A row for each sample, in physical units. `names` are of the time and of the next four's columns.

    commands: what the plant was given from that instant on, which the controller gave `delay` samples before.
    truth: whatever the plant records free of noise.
    """

    names: tuple[str, ...]
    time: Array
    outputs: Array
    set_points: Array
    disturbances: Array
    commands: Array
    truth: Array
    status: Array
    errors: Array  # the set points less their measured outputs
    notes: tuple[str, ...]

    def save(self, path: str | Path) -> None:
        columns = self.time, self.outputs, self.set_points, self.disturbances, self.commands
        write_log(path, self.names, np.column_stack(columns))


def fly(
    controller: str | Path | Build,
    set_points: str | Path | Log | ArrayLike,
    plant: Plant | PlantModel | None = None,
    *,
    first_command: ArrayLike | None = None,
    noise: bool = False,
    seed: int = 0,
    outputs: Sequence[ColumnKey] = (),
    inputs: Sequence[ColumnKey] = (),
    time: ColumnKey | None = None,
) -> Flight:
    """Run the C of a build from `design_controller` in closed loop, with the delay that it was designed for.

    set_points: a file, or a row for each sample. For a model, the measured disturbances follow in the same row.
    plant: a `Plant` that measures the outputs and then the disturbances, or a model; by default, the design's. A model
        starts at rest on the first row, and its sensors have their `noise` only if that is asked for.
    first_command: what drives a `Plant` until the controller takes over. By default the controller starts by itself.
    outputs, inputs, time: the file's columns of set points, of disturbances and of time, if they are named otherwise.
    """
    build = controller if isinstance(controller, Build) else Build.load(controller)
    loop = build.loop
    if loop is None:
        raise InputError(f"the build '{build.name}' is not a controller. Give one from trimtab control.")
    model, tracked = loop.plant, len(loop.set_points)
    plant = model if plant is None else plant
    if not np.isclose(plant.sample_time, model.sample_time, rtol=1e-4, atol=0):
        raise InputError(
            f"the plant steps every {plant.sample_time:g} s, and the controller every {model.sample_time:g} s. Give "
            "the plant the controller's sample time."
        )
    scheduled = loop.set_points | (loop.disturbances if isinstance(plant, PlantModel) else {})
    if isinstance(set_points, str | Path | Log):
        log = set_points if isinstance(set_points, Log) else read_log(set_points)
        rows, notes = read_schedule(log, model, list(scheduled), outputs, inputs, time)
    else:
        rows, notes = _checked_rows(set_points, list(scheduled)), []
    for (name, (low, high)), column in zip(scheduled.items(), rows.T, strict=True):
        if (outside := (column < low) | (column > high)).any():
            when = model.sample_time * outside.argmax()
            notes.append(f"At {when:g} s, '{name}' is outside {low:.4g} to {high:.4g}, where the loop was checked.")

    simulated = None
    if isinstance(plant, PlantModel):
        start = _rest(plant, build, dict(zip(scheduled, rows[0], strict=True)), notes)
        plant = simulated = SimulatedPlant(plant, start, seed=seed)
        simulated.noise = simulated.noise * noise
        first_command = start.commands if first_command is None else first_command
    count, host, statuses = model.outputs.size, build.host(), []

    def arguments(step: int, measured: Array) -> Array:
        if measured.shape != (count + model.disturbances.size,):
            wanted = ", ".join((*model.outputs.labels, *model.disturbances.labels))
            raise InputError(f"the plant measures an array shaped {measured.shape}. It must give a row of {wanted}.")
        if simulated:
            measured[count:] = simulated.disturbances = rows[step, tracked:]
        return np.concatenate([measured[:count], rows[step, :tracked], measured[count:]])

    def law(step: int, measured: Array) -> Array:
        commands, status = host.call("step", arguments(step, measured))
        statuses.append(status)
        return commands

    first = arguments(0, np.array(plant.measure(), np.float64, ndmin=1))
    if first_command is None:
        first_command = build.host().step(first)
    elif "manual" in build.lowered.calls:
        host.call("manual", np.append(first, first_command))
    if np.size(first_command) != model.commands.size or not np.isfinite(first_command).all():
        raise InputError(f"the flight has no first {', '.join(model.commands.labels)}. Give each in `first_command`.")
    trace = closed_loop(plant, law, len(rows), first_command=first_command, delay=loop.delay)

    status = np.array(statuses)
    for bit, what in (Status.SATURATED, "a value left its range"), (Status.INVALID_INPUT, "a sample was not valid"):
        if (found := status & bit != 0).any():
            notes.append(f"In {found.sum():,} steps, from {trace.time[found.argmax()]:g} s, {what} ({bit.name}).")
    measured, disturbances = np.hsplit(trace.measured, [count])
    errors = rows[:, :tracked] - measured[:, [model.outputs.labels.index(name) for name in loop.set_points]]
    names = "time", *build.lowered.calls["step"].inputs.names, *model.commands.labels
    signals = measured, rows[:, :tracked], disturbances, trace.commands
    return Flight(names, trace.time, *signals, trace.truth, status, errors, tuple(notes))


def _checked_rows(given: ArrayLike, names: Sequence[str]) -> Array:
    with suppress(TypeError, ValueError):
        rows = np.array(given, np.float64)
        rows = rows[:, None] if rows.ndim == 1 else rows
        if rows.shape[1:] == (len(names),) and len(rows) and np.isfinite(rows).all():
            return rows
    raise InputError(f"the set points must be finite, with a row for each sample and a column for each of {names}.")


def _rest(model: PlantModel, build: Build, wanted: dict[str, float], notes: list[str]) -> OperatingPoint:
    loop = build.loop
    assert loop
    low, high = np.transpose([loop.limits[name] for name in loop.commands])
    spare = len(loop.commands) - len(loop.set_points)

    def held(condition: dict[str, float]) -> OperatingPoint:
        point = model.trim(condition)
        if spare:  # many commands hold it, so take those that the controller would
            own = build.host().step([*point.outputs, *condition.values()])
            for pinned in combinations(zip(loop.commands, own.tolist(), strict=True), spare):
                with suppress(InputError):
                    return model.trim(condition | dict(pinned))
        return point

    with suppress(InputError):
        point = held(wanted)
        if np.all(np.abs(point.commands - np.clip(point.commands, low, high)) < 1e-6 * (high - low)):
            return point
    centre = ", ".join(f"{name} = {value:.4g}" for name, value in loop.centre.items())
    notes.append(f"The commands cannot hold the first row, so the plant starts at {centre}.")
    return held(loop.centre)
