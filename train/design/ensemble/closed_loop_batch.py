"""A tracker on the local models of many modes at once: its cost, and the cost's derivatives by the networks' weights.

The loop's state is the plant's, then the command in force, the last measurement and the last command.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .... import codegen as tt
from ....blocks.control.tracker import Observation
from ....codegen.ir.graph import Array
from ...optimisation.sensitivity import propagate
from .networks import Networks
from .task import LEVELS, Episodes, Task

DIVERGED = 1e30
_STRIDE = 3  # sensitivities are smooth in time, so a fraction of the steps gives the curvature
_CHUNK = 4096  # points that are differentiated at once, which then stay in the cache
_SINGLE = np.float32  # derivatives only steer the search


class Run(NamedTuple):
    """All but the costs, which are one for each mode, are shaped [step, mode, episode, element]."""

    costs: Array
    residuals: Array
    model: NDArray[np.int_]  # which of all the modes' local models
    hidden: Array
    arguments: Array  # of the tracker's law: the loop's state, the gains, and the script


@dataclass(frozen=True, eq=False)
class ClosedLoopBatch:
    task: Task
    episodes: Episodes
    conditions: Array  # [mode, element]
    rests: Array  # [mode, level, state and command]
    plant_jacobians: Array  # [mode, level, state, state and command]

    def shortened(self, fraction: float) -> ClosedLoopBatch:
        steps = math.ceil(fraction * len(self.episodes.noise))
        noise, reference = self.episodes.noise[:steps], self.episodes.reference[: steps + 1]
        return replace(self, episodes=self.episodes._replace(noise=noise, reference=reference, weight=np.ones(steps)))

    @cached_property
    def _parts(self) -> tuple[slice, slice, slice, slice, slice]:
        """Where the loop's state has the plant's, the measured part of that, the command, and the last of those two."""
        size, width = self.plant_jacobians.shape[2:]
        sensors = self.task.tracker.measured.size
        ends = slice(width, width + sensors), slice(width + sensors, 2 * width + sensors - size)
        return slice(size), slice(sensors), slice(size, width), *ends

    @cached_property
    def _maps(self) -> tuple[Array, Array]:
        """From the loop's state: to the residuals, and to the next state but for its command."""
        eye = np.eye(self._parts[-1].stop)
        plant, measured, applied, _, last_applied = (eye[part] for part in self._parts)
        residuals = self.task.residuals(plant[: len(applied)].T, (applied - last_applied).T)
        transitions = np.tile(np.vstack([plant, 0 * applied, measured, applied]), (self.rests[..., 0].size, 1, 1))
        transitions[:, : len(plant), : self.rests.shape[2]] = self.plant_jacobians.reshape(
            -1, *self.plant_jacobians.shape[2:]
        )
        return residuals, transitions

    @cached_property
    def _script(self) -> Array:
        """The noise, the last noise, the goal, the reference and its rate, [step, episode, element]."""
        noise, (reference, rate) = self.episodes.noise, self.episodes.reference[:-1].swapaxes(0, 1)
        goal = np.broadcast_to(self.episodes.goal, rate.shape)
        return np.concatenate([noise, np.concatenate([noise[:1], noise[:-1]]), goal, reference, rate], axis=-1)

    @cached_property
    def _law(self) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """The tracker's next command, and its Jacobian by the loop's state and the gains."""
        tracker = self.task.tracker
        sensors, commands = tracker.measured.size, tracker.applied.size
        sizes = [sensors, self.plant_jacobians.shape[2] - sensors, commands, sensors, commands, tracker.gains]
        sizes += [sensors, sensors, commands, commands, commands]
        arguments = [tt.state(f"argument {k}", size) for k, size in enumerate(sizes)]
        measured, _, applied, last_measured, last_applied, gains, noise, last_noise, *references = arguments
        command = tracker.law(
            gains, Observation(measured + noise, last_measured + last_noise, applied, last_applied, *references)
        )
        jacobian = tt.jacobian(command, tt.join(arguments[:6]))
        return tt.evaluator(arguments, command), tt.evaluator(arguments, jacobian)

    def _layers(self, networks: Networks) -> tuple[Array, Array, Array]:
        """The first layer's weights on the measurements, its bias with the condition folded in, and the second."""
        first, second = networks.layers
        gain, offset = networks.standardiser
        sensors = self._parts[1].stop
        known = np.pad(self.conditions, [(0, 0), (sensors, 0)])[:, None, : networks.width] * gain + offset
        return (
            first[:, :sensors] * gain[:sensors, None],
            first[:, -1:] + known @ first[:, :-1],
            second * networks.scale,
        )

    def run(self, networks: Networks) -> Run:
        """With one network for each mode. Its inputs are the measurements, and may go on with the condition."""
        plant, measured, applied, last_measured, last_applied = self._parts
        to_residuals = self._maps[0]
        first, bias, second = self._layers(networks)
        law, _ = self._law
        episodes, (modes, _, size, width) = self.episodes, self.plant_jacobians.shape
        lanes = (len(episodes.noise), modes, len(episodes.level))
        edges = np.cumsum([len(to_residuals), self.task.tracker.gains, self._script.shape[2]])
        # NumPy is far quicker along long rows, so each element lies in one piece.
        arguments = np.moveaxis(np.empty((edges[-1], lanes[0] + 1, *lanes[1:])), 0, -1)
        states, gains, script = np.split(arguments, edges[:-1], axis=-1)
        script[:-1] = self._script[:, None]
        states[0, ..., :width] = self.rests[:, episodes.level]
        states[0, ..., last_measured], states[0, ..., last_applied] = states[0, ..., measured], states[0, ..., applied]
        hidden = np.empty((*lanes, networks.units))
        model = np.empty(lanes, int)
        plant_jacobians = self.plant_jacobians.reshape(-1, size, width)
        offsets = (self.rests[..., plant] - np.einsum("mlij,mlj->mli", self.plant_jacobians, self.rests)).reshape(
            -1, size
        )
        disturbance = np.pad(episodes.disturbance, [(0, 0), (size, 0)])
        levels = self.task.levels[:, 0]
        firsts = LEVELS * np.arange(modes)[:, None]
        midpoints = (levels[1:] + levels[:-1]) / 2
        with np.errstate(all="ignore"):
            for k, (now, then) in enumerate(pairwise(states)):
                hidden[k] = np.tanh(now[..., measured] @ first + bias)
                gains[k] = hidden[k] @ second[:, :-1] + second[:, -1:]
                model[k] = firsts + midpoints.searchsorted(now[..., 0])
                driven = np.einsum("meij,mej->mei", plant_jacobians.take(model[k], 0), now[..., :width] + disturbance)
                then[..., plant] = driven + offsets.take(model[k], 0)
                then[..., applied] = law(arguments[k])
                then[..., last_measured], then[..., last_applied] = now[..., measured], now[..., applied]
            residuals = states[1:] @ to_residuals
            residuals[..., : width - size] -= episodes.reference[1:, None, 0]
            residuals *= episodes.weight[:, None, None, None]
            costs = np.fmin(np.einsum("tmei,tmei->m", residuals, residuals) / (lanes[0] * lanes[2]), DIVERGED)
        return Run(costs, residuals, model, hidden, arguments[:-1])

    def _command_jacobians(self, networks: Networks, run: Run) -> tuple[Array, Array, Array]:
        """Of each next command: by the loop's state, by the first layer's sums, and by the networks' outputs."""
        first, _, second = (layer.astype(_SINGLE) for layer in self._layers(networks))
        chunks = np.array_split(run.arguments, min(len(run.model), 1 + run.model.size // _CHUNK))
        jacobians = np.concatenate([self._law[1](chunk) for chunk in chunks], dtype=_SINGLE)
        by_state, by_gains = np.split(jacobians, [self._parts[-1].stop], axis=-1)
        shape = jacobians.shape[:-1]
        hidden = run.hidden.astype(_SINGLE)
        flat = *shape[:2], shape[2] * shape[3], -1
        by_sums = (by_gains.reshape(flat) @ second[:, :-1].mT).reshape(*shape, -1) * (1 - hidden**2)[..., None, :]
        by_state[..., self._parts[1]] += (by_sums.reshape(flat) @ first.mT).reshape(*shape, -1)
        return by_state, by_sums, by_gains * networks.scale.astype(_SINGLE)

    def derivatives(self, networks: Networks, run: Run) -> tuple[Array, Array]:
        """Each mode's gradient and Gauss-Newton curvature. Sensitivities run forward in time."""
        steps, modes, count = run.model.shape
        weights = networks.weights.shape[1]
        applied = self._parts[2]
        to_residuals, transitions = self._maps[0].T.astype(_SINGLE), self._maps[1].astype(_SINGLE)
        sensitivity = np.zeros((modes, count, transitions.shape[1], weights), _SINGLE)
        gradient = np.zeros((modes, 1, weights))
        kept = []
        with np.errstate(all="ignore"):
            conditions = np.broadcast_to(self.conditions[:, None], (*run.model.shape, self.conditions.shape[1]))
            inputs = np.concatenate([run.arguments[..., self._parts[1]], conditions], -1)[..., : networks.width]
            gain, offset = networks.standardiser
            fed = [np.insert(x.astype(_SINGLE), x.shape[3], 1, 3) for x in (inputs * gain + offset, run.hidden)]
            by_state, *by_layers = self._command_jacobians(networks, run)
            for k in range(steps):
                transition = transitions.take(run.model[k], 0)
                transition[:, :, applied] += by_state[k]
                direct = [np.einsum("mei,mecj->mecij", x[k], by[k]) for x, by in zip(fed, by_layers, strict=True)]
                total = np.zeros_like(sensitivity)
                total[:, :, applied] = np.concatenate([d.reshape(*d.shape[:3], -1) for d in direct], -1)
                sensitivity = propagate(transition[None], total[None], sensitivity)
                weighted = float(self.episodes.weight[k]) * to_residuals
                by_next_state = (run.residuals[k].astype(_SINGLE) @ weighted).reshape(modes, 1, -1)
                gradient += by_next_state @ sensitivity.reshape(modes, -1, weights)
                if k % _STRIDE == 0:
                    kept.append((weighted @ sensitivity).reshape(modes, -1, weights))
            rows = np.hstack(kept)
            curvature = rows.mT @ rows / len(kept)
        return tuple(2 / count * np.nan_to_num(x).astype(float) for x in (gradient[:, 0] / steps, curvature))

    def radii(self, networks: Networks) -> Array:
        """For each mode, the loop's largest pole at any rest point. Below one, it is stable at all of them."""
        levels = self.task.levels
        noise = np.zeros((1, LEVELS, self._parts[1].stop))
        rest = Episodes(np.arange(LEVELS), levels, 0 * levels, noise, np.array([[levels, 0 * levels]] * 2), np.ones(1))
        run = replace(self, episodes=rest).run(networks)
        transitions = self._maps[1][run.model[0]]
        transitions[:, :, self._parts[2]] += self._command_jacobians(networks, run)[0][0]
        return np.asarray(np.abs(np.linalg.eigvals(transitions)).max(axis=(1, 2)))
