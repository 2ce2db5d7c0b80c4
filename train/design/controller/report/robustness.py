"""Gain, phase, delay and disk margins of any controller's Program, on the model.

The loop is broken at the plant's input. All is read from the sensitivity S = (I + L)^-1, which stays bounded where the
loop gain L does not: L is real where S is, and |L| = 1 where the real part of S is a half.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import schur

from .....blocks.control.goals import Goals, physical, scaled
from .....codegen import Array, Program
from .....codegen.ir.interpreter import Reference
from ..episodes import flown, fly
from ..linear_plants import System, delay
from ..region import Region
from .trials import at_rest

SETTLING = 30  # samples from a start at rest, for an observer or a warm start
NUDGE = 1e-6  # of a range's radius
MARGINAL = 1 + 1e-6  # what a controller only remembers, as a learned weight, is a pole at one


class Margins(NamedTuple):
    """Of one command's loop, with the others closed. One that does not exist is zero or infinite.

    gain_down, gain_up: the factors between which the loop is stable. phase: degrees. delay: samples.
    """

    gain_down: float
    gain_up: float
    phase: float
    delay: float


class Robustness(NamedTuple):
    """disk: the balanced disk margin, of all the commands at once. peaks: the largest singular value of S."""

    stable: bool
    commands: list[Margins]
    disk: float
    frequencies: Array
    peaks: Array


def open_loops(program: Program, region: Region, indices: Array) -> list[System]:
    """At each of these points, from what the plant is given to the commands that come back for it."""
    goals, controller = region.dynamics.goals, Reference(program)
    n, m = region.dynamics.states, region.dynamics.commands
    rows = goals.step_inputs(region.outputs[indices], region.set_points[indices], region.disturbances[indices])
    if "manual" in program.entries:
        controller.call("manual", np.hstack([rows, physical(region.commands[indices], goals.commands)]))

    def law(*signals: Array) -> Array:
        rows[:] = goals.step_inputs(*signals)
        return scaled(controller.call("step", rows), goals.commands)

    points = flown(fly(region, at_rest(region, indices), law), SETTLING).point[-1]
    loops = []
    for lane, slopes in enumerate(region.dynamics.jacobian(points)[..., : n + m]):
        ahead = System(slopes[:n, :n], slopes[:n, n:], slopes[n:, :n], slopes[n:, n:])
        loops.append(_linearised(controller, goals, rows, lane).after(ahead.after(delay(goals.delay + 1, m))))
    return loops


def _linearised(controller: Reference, goals: Goals, rows: Array, lane: int) -> System:
    """From the scaled outputs to the scaled commands. Central differences serve a solver's iterations too."""
    states, outputs = list(controller.program.step.updates), goals.plant.outputs.size
    present = {node: values[min(lane, len(values) - 1)][None] for node, values in controller.state.items()}
    radii = [node.data.range.radius if node.data.range else np.abs(present[node][0]) + 1 for node in states]
    unit = np.maximum(np.concatenate(radii), 1e-12)
    size = len(unit)
    nudges = NUDGE * np.vstack([np.eye(size + outputs), -np.eye(size + outputs)])

    probe = Reference(controller.program)
    changes = np.split(nudges[:, :size] * unit, np.cumsum([node.size for node in states])[:-1], axis=1)
    probe.state = present | {node: present[node] + change for node, change in zip(states, changes, strict=True)}
    given = np.tile(rows[lane], (len(nudges), 1))
    given[:, :outputs] += nudges[:, size:] * goals.output_scale.radius
    commands = scaled(probe.call("step", given), goals.commands)
    after = np.hstack([np.broadcast_to(probe.state[node], (len(nudges), node.size)) for node in states]) / unit
    up, down = np.split(np.hstack([after, commands]), 2)
    slopes = (up - down).T / (2 * NUDGE)
    return System(slopes[:size, :size], slopes[:size, size:], slopes[size:, :size], slopes[size:, size:])


def robustness(loop: System, slowest: float) -> Robustness:
    """`loop` is -L, with no feedthrough. Frequencies are in radians a sample, from `slowest` up."""
    triangle, basis = schur(loop.a + loop.b @ loop.c, "complex")
    poles, identity = np.diag(triangle), np.eye(len(loop.c))
    frequencies = _frequencies(poles, slowest)
    z = np.exp(1j * frequencies)[:, None]
    given = basis.conj().T @ loop.b
    states = np.zeros((len(poles), len(z), len(identity)), complex)
    for k in reversed(range(len(poles))):  # back substitution, at every frequency at once
        states[k] = (given[k] + np.tensordot(triangle[k, k + 1 :], states[k + 1 :], 1)) / (z - poles[k])
    sensitivity = identity + np.tensordot(loop.c @ basis, states, 1).swapaxes(0, 1)
    peaks = np.linalg.norm(sensitivity, 2, axis=(1, 2))
    if np.abs(poles).max() > MARGINAL:
        return Robustness(False, [Margins(1, 1, 0, 0)] * len(identity), 0, frequencies, peaks)
    margins = [_margins(frequencies, own) for own in np.diagonal(sensitivity, axis1=1, axis2=2).T]
    return Robustness(True, margins, 1 / _structured_bound(sensitivity - identity / 2).max(), frequencies, peaks)


def _frequencies(poles: Array, slowest: float) -> Array:
    """Even in the logarithm, even again for dead time, and close around each pole that rings."""
    widths = np.abs(1 - np.abs(poles))
    ringing = (np.angle(poles) > 10 * widths) & (widths < 0.03)
    around = np.angle(poles[ringing])[:, None] + widths[ringing, None] * np.sinh(np.linspace(-3, 3, 101))
    grid = np.r_[np.geomspace(slowest, np.pi, 600), np.linspace(slowest, np.pi, 400), around.ravel()]
    return np.unique(np.clip(grid, slowest, np.pi))


def _margins(frequencies: Array, sensitivity: Array) -> Margins:
    def crossings(level: Array) -> tuple[Array, Array]:
        at = np.flatnonzero(level[:-1] * level[1:] < 0)
        found = frequencies[at] + np.diff(frequencies)[at] * level[at] / (level[at] - level[at + 1])
        return found, np.interp(found, frequencies, sensitivity)

    real = np.append(crossings(sensitivity.imag)[1], sensitivity[-1]).real
    real = real[real != 1]
    gains = real / (real - 1)  # at which 1 + gain L is zero
    crossovers, there = crossings(sensitivity.real - 0.5)
    lags = np.angle(1 - 1 / there)  # that bring L to -1
    return Margins(
        gains[gains < 1].max(initial=0),
        gains[gains > 1].min(initial=np.inf),
        np.degrees(np.abs(lags)).min(initial=np.inf),
        (lags % (2 * np.pi) / crossovers).min(initial=np.inf),
    )


def _structured_bound(matrices: Array) -> Array:
    """Above the structured singular value of each, by Osborne's balancing. It is exact for up to two commands."""
    balanced, coupling = matrices.copy(), 1 - np.eye(matrices.shape[1])
    for _ in range(2 * len(coupling)):
        for k, others in enumerate(coupling):
            row, column = (np.linalg.norm(line * others, axis=1) + 1e-12 for line in (balanced[:, k], balanced[..., k]))
            scale = np.sqrt(column / row)[:, None]
            balanced[:, k] *= scale
            balanced[..., k] /= scale
    return np.asarray(np.linalg.norm(balanced, 2, axis=(1, 2)))
