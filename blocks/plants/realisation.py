"""A small linear model of a plant, whose every state is a measured output or a filter of measured signals.

MRAC and envelope protection feed back the whole state, and a fitted model's is hidden and far from minimal. Here the
hidden part w is a reduced-order observer's, so its equation is both the model's and a stable filter that the C can run.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ... import codegen as tt
from ...codegen import Array, InputError, Interval, Value
from ..memory import kept_within
from .model import OperatingPoint, PlantModel
from .signals import trained_range
from .sources import peak_response

MAX_HIDDEN = 6
NEGLIGIBLE = 1e-3  # of the largest Hankel singular value
MIN_SAMPLES, MAX_SAMPLES = 20, 250  # of the impulse response, on each side of the Hankel matrix
TIME_CONSTANTS = 3.0  # of the slowest or the unstable mode, in those samples
INDEPENDENT = 0.05  # of an output's size: the least that the earlier outputs must leave unexplained
LOAD, MIN_NOISE = 0.05, 0.005  # of the command's and the outputs' radius: what the observer is tuned for


class Filtered(NamedTuple):
    hidden: Value
    kept: Value  # `hidden`, as the last call left it
    innovation: Value  # the outputs, less what the model predicted a sample ago
    updates: dict[Value, Value]


def reduced(plant: PlantModel, point: OperatingPoint, max_order: int, negligible: float = NEGLIGIBLE) -> Any:
    """A balanced `control.StateSpace` from the one command to the outputs, as measured before the command changes."""
    import control  # here, since every compile imports the blocks

    if plant.commands.size != 1:
        raise InputError(
            f"this block moves one command, and the plant has {list(plant.commands.labels)}. Choose one, as "
            f"PlantModel(plant, commands=['{plant.commands.labels[0]}'])."
        )
    full = plant.linearise(point)[:, 0]
    unit = trained_range(plant.outputs).radius
    growth = np.log(max(np.abs(full.poles()).max(), 0.5))
    samples = int(np.clip(TIME_CONSTANTS / max(abs(growth), 1e-9), MIN_SAMPLES + full.nstates, MAX_SAMPLES))
    discount = np.exp(max(growth, 0))  # or an unstable mode would make all the others look negligible
    response = np.zeros((plant.outputs.size, 1, 2 * samples + 1))
    state = full.B
    for k in range(1, response.shape[2]):
        response[..., k] = (full.C @ state + full.D * (k == 1)) / unit[:, None]
        state = full.A @ state / discount
    if not response.any():
        raise InputError(f"'{plant.commands.labels[0]}' moves no output at {point.outputs}. Choose another point.")
    values = control.eigensys_realization(response, 1, samples, samples)[1]
    order = min(int(np.sum(values > negligible * values[0])), max_order)
    system = control.eigensys_realization(response, order, samples, samples)[0]
    return control.ss(system.A * discount, system.B, system.C * unit[:, None], 0, plant.sample_time)


class Realisation:
    """z' - rest = a (z - rest) + b (u - command), where z is the outputs and then w, which stays within +-1.

    `order` lists the plant's outputs as z has them.
    """

    def __init__(self, plant: PlantModel, point: OperatingPoint, order: Array) -> None:
        import control
        from scipy.linalg import null_space

        system = reduced(plant, point, len(order) + MAX_HIDDEN)
        self.outputs = len(order)
        a, b, c = system.A, system.B, system.C[order]
        own = _independent_rows(c)
        others = null_space(c[own]).T
        if len(others):
            to_state = np.linalg.inv(np.vstack([c[own], others]))[:, len(own) :]
            load = LOAD * trained_range(plant.commands).radius * b
            noise = np.maximum(plant.noise, MIN_NOISE * trained_range(plant.outputs).radius)[order][own]
            variance = 2 * np.diag(noise**2) + np.outer(c[own] @ load, c[own] @ load)
            gain = control.dlqe(others @ a @ to_state, others @ load, c[own] @ a @ to_state, 1, variance)[0]
            others = others - gain @ c[own]
        to_z, from_z = np.vstack([c, others]), np.zeros((len(a), len(c) + len(others)))
        from_z[:, [*own, *range(len(c), len(to_z))]] = np.linalg.inv(np.vstack([c[own], others]))
        a, b = to_z @ a @ from_z, (to_z @ b)[:, 0]

        assert plant.outputs.range and plant.commands.range
        self.command = float(point.commands[0])
        self.rest = np.append(point.outputs[order], np.zeros(len(others)))
        sensed = plant.outputs.range.at(order)
        count = self.outputs
        max_deviation = np.abs(
            np.hstack([sensed, plant.commands.range]) - np.append(self.rest[:count], self.command)
        ).max(0)
        peaks = peak_response(a[count:, count:], np.column_stack([a[count:, :count], b[count:]]) * max_deviation)
        unit = np.append(np.ones(count), peaks)
        self.a, self.b = a * unit / unit[:, None], b / unit
        self.range = Interval(
            np.append(sensed.low, -np.ones(len(others))), np.append(sensed.high, np.ones(len(others)))
        )

    @property
    def hidden(self) -> int:
        return len(self.rest) - self.outputs

    @property
    def _settled(self) -> Array:
        """Where w settles, for each unit that the outputs and the command are held from rest."""
        count = self.outputs
        drives = np.column_stack([self.a[count:, :count], self.b[count:]])
        return np.asarray(np.linalg.solve(np.eye(self.hidden) - self.a[count:, count:], drives))

    @property
    def load_response(self) -> Array:
        """The steady innovation, for each unit of command that the plant feels and the filter is not told of."""
        return np.asarray(self.b[: self.outputs] + self.a[: self.outputs, self.outputs :] @ self._settled[:, -1])

    def change(self, z: Value, u: Value) -> Value:
        matrix = np.column_stack([self.a - np.eye(len(self.a)), self.b])
        return tt.matmul(matrix, tt.concatenate([z - self.rest, u.reshape(1) - self.command]))

    def filtered(self, name: str, outputs: Value, applied: Value) -> Filtered:
        """One sample of the filter. `applied` has acted since the last call; the first finds the plant at rest."""
        count = self.outputs
        started = tt.state(f"{name} started", low=0, high=1)
        kept = kept_within(name, self.range)
        with tt.named(name):
            held = tt.concatenate([outputs - self.rest[:count], applied.reshape(1) - self.command])
            last = tt.where(
                started, kept, tt.concatenate([outputs, self._settled @ held] if self.hidden else [outputs])
            )
            predicted = last + self.change(last, applied)
            hidden = tt.clip(predicted[count:], -1, 1)
            updates = {started: tt.broadcast_to(1.0, ()), kept: tt.concatenate([outputs, hidden])}
            return Filtered(hidden, kept[count:], outputs - predicted[:count], updates)


def _independent_rows(matrix: Array) -> list[int]:
    rows: list[int] = []
    directions = matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-300)
    for k in range(len(matrix)):
        if np.linalg.matrix_rank(directions[[*rows, k]], INDEPENDENT) > len(rows):
            rows.append(k)
    return rows
