"""A tracker on the local models of many modes at once: its cost, and the cost's derivatives by the networks' weights.

The loop's state is the plant's, then the command in force, the last measurement and the last command.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...blocks.tracker import Seen
from ...codegen.graph import Array
from .networks import Networks
from .task import LEVELS, Episodes, Task

DIVERGED = 1e30
_STRIDE = 3  # sensitivities are smooth in time, so a share of the steps gives the curvature
_SINGLE = np.float32  # derivatives only steer the search


class Run(NamedTuple):
    """All but the costs, which are one for each mode, are shaped [step, mode, episode, element]."""

    costs: Array
    residuals: Array
    states: Array
    model: NDArray[np.int_]  # which of all the modes' local models
    terms: Array
    hidden: Array
    free: Array  # whether no limit held the command


@dataclass(frozen=True, eq=False)
class Rehearsal:
    task: Task
    episodes: Episodes
    conditions: Array  # [mode, element]
    rests: Array  # [mode, level, state and command]
    slopes: Array  # [mode, level, state, state and command]

    def shortened(self, share: float) -> Rehearsal:
        steps = math.ceil(share * len(self.episodes.noise))
        noise, reference = self.episodes.noise[:steps], self.episodes.reference[: steps + 1]
        return replace(self, episodes=self.episodes._replace(noise=noise, reference=reference, weight=np.ones(steps)))

    @cached_property
    def _parts(self) -> tuple[slice, slice, slice, slice, slice]:
        """Where the loop's state has the plant's, the measured part of that, the command, and the last of those two."""
        size, width = self.slopes.shape[2:]
        sensors = self.task.tracker.measured.size
        ends = slice(width, width + sensors), slice(width + sensors, 2 * width + sensors - size)
        return slice(size), slice(sensors), slice(size, width), *ends

    @cached_property
    def _maps(self) -> tuple[Array, Array, Array]:
        """From the loop's state: to the terms, to the residuals, and to the next state if no command moves."""
        eye = np.eye(self._parts[-1].stop)
        plant, measured, applied, last_measured, last_applied = (eye[part] for part in self._parts)
        terms = np.vstack(Seen(measured, last_measured, applied, last_applied, *[0 * applied] * 3).terms())
        residuals = self.task.residuals(plant[: len(applied)].T, (applied - last_applied).T)
        transitions = np.tile(np.vstack([plant, applied, measured, applied]), (self.rests[..., 0].size, 1, 1))
        transitions[:, : len(plant), : self.rests.shape[2]] = self.slopes.reshape(-1, *self.slopes.shape[2:])
        return terms.T.copy(), residuals, transitions

    @cached_property
    def _outside_terms(self) -> Array:
        """What the goal and the noise add to the terms, [step, episode, term]."""
        noise, (reference, rate) = self.episodes.noise.T, self.episodes.reference[:-1].transpose(1, 3, 2, 0)
        earlier = np.concatenate([noise[..., :1], noise[..., :-1]], axis=-1)
        seen = Seen(noise, earlier, 0 * rate, 0 * rate, self.episodes.goal.T[..., None], reference, rate)
        return np.concatenate(seen.terms()).T.copy()

    def _layers(self, networks: Networks) -> tuple[Array, Array, Array]:
        """The first layer's weights on the measurements, its bias with the condition folded in, and the second."""
        (first, second), (slope, offset), sensors = networks.layers, networks.standardiser, self._parts[1].stop
        known = np.pad(self.conditions, [(0, 0), (sensors, 0)])[:, None, : networks.width] * slope + offset
        return (
            first[:, :sensors] * slope[:sensors, None],
            first[:, -1:] + known @ first[:, :-1],
            second * networks.scale,
        )

    def run(self, networks: Networks) -> Run:
        """With one network for each mode. Its inputs are the measurements, and may go on with the condition."""
        plant, measured, applied, last_measured, last_applied = self._parts
        (to_terms, to_residuals, _), (first, bias, second) = self._maps, self._layers(networks)
        tracker, episodes, (modes, _, size, width) = self.task.tracker, self.episodes, self.slopes.shape
        lanes = (len(episodes.noise), modes, len(episodes.level))
        states = np.empty((lanes[0] + 1, *lanes[1:], len(to_terms)))
        states[0, ..., :width] = self.rests[:, episodes.level]
        states[0, ..., last_measured], states[0, ..., last_applied] = states[0, ..., measured], states[0, ..., applied]
        terms, hidden, moves = (np.empty((*lanes, n)) for n in (to_terms.shape[1], networks.units, width - size))
        model, slopes = np.empty(lanes, int), self.slopes.reshape(-1, size, width)
        offsets = (self.rests[..., plant] - np.einsum("mlij,mlj->mli", self.slopes, self.rests)).reshape(-1, size)
        disturbance = np.pad(episodes.disturbance, [(0, 0), (size, 0)])
        levels, firsts = self.task.levels[:, 0], LEVELS * np.arange(modes)[:, None]
        edges, largest, limits = (levels[1:] + levels[:-1]) / 2, tracker.largest_move, tracker.limits
        with np.errstate(all="ignore"):
            for k, (now, then) in enumerate(pairwise(states)):
                terms[k] = now @ to_terms + self._outside_terms[k]
                hidden[k] = np.tanh(now[..., measured] @ first + bias)
                gains = (hidden[k] @ second[:, :-1] + second[:, -1:]).reshape(*moves[k].shape, -1)
                moves[k] = np.einsum("meij,mej->mei", gains, terms[k])
                model[k] = firsts + edges.searchsorted(now[..., 0])
                driven = np.einsum("meij,mej->mei", slopes.take(model[k], 0), now[..., :width] + disturbance)
                then[..., plant] = driven + offsets.take(model[k], 0)
                then[..., applied] = (now[..., applied] + moves[k].clip(-largest, largest)).clip(*limits)
                then[..., last_measured], then[..., last_applied] = now[..., measured], now[..., applied]
            residuals = states[1:] @ to_residuals
            residuals[..., : width - size] -= episodes.reference[1:, None, 0]
            residuals *= episodes.weight[:, None, None, None]
            costs = np.fmin(np.einsum("tmei,tmei->m", residuals, residuals) / (lanes[0] * lanes[2]), DIVERGED)
            free = states[1:, ..., applied] == states[:-1, ..., applied] + moves
        return Run(costs, residuals, states[:-1], model, terms, hidden, free)

    def _command_slopes(self, networks: Networks, run: Run) -> tuple[Array, Array, Array]:
        """Of each command's move: by the loop's state, by the first layer's sums, and by the networks' outputs."""
        first, _, second = (layer.astype(_SINGLE) for layer in self._layers(networks))
        (steps, modes, _, commands), hidden = run.free.shape, run.hidden.astype(_SINGLE)
        gains = (hidden @ second[:, :-1] + second[:, -1:]).reshape(*run.free.shape, -1) * run.free[..., None]
        own = run.free[..., None] * np.eye(commands, dtype=_SINGLE)
        by_gains = (own[..., None] * run.terms[..., None, None, :].astype(_SINGLE)).reshape(
            steps, modes, -1, second.shape[2]
        )
        by_sums = (by_gains @ second[:, :-1].mT).reshape(*run.free.shape, -1) * (1 - hidden**2)[..., None, :]
        by_state = np.tensordot(gains, self._maps[0].T.astype(_SINGLE), 1)
        by_measured = by_sums.reshape(*by_gains.shape[:3], -1) @ first.mT
        by_state[..., self._parts[1]] += by_measured.reshape(*run.free.shape, -1)
        return by_state, by_sums, (by_gains * networks.scale.astype(_SINGLE)).reshape(*run.free.shape, -1)

    def derivatives(self, networks: Networks, run: Run) -> tuple[Array, Array]:
        """Each mode's gradient and Gauss-Newton curvature. Sensitivities run forward in time."""
        (steps, modes, count), weights, applied = run.model.shape, networks.weights.shape[1], self._parts[2]
        to_residuals, transitions = self._maps[1].T.astype(_SINGLE), self._maps[2].astype(_SINGLE)
        sensitivity = np.zeros((modes, count, transitions.shape[1], weights), _SINGLE)
        gradient, kept = np.zeros((modes, 1, weights)), []
        with np.errstate(all="ignore"):
            conditions = np.broadcast_to(self.conditions[:, None], (*run.model.shape, self.conditions.shape[1]))
            inputs = np.concatenate([run.states[..., self._parts[1]], conditions], -1)[..., : networks.width]
            slope, offset = networks.standardiser
            fed = [np.insert(x.astype(_SINGLE), x.shape[3], 1, 3) for x in (inputs * slope + offset, run.hidden)]
            by_state, *by_layers = self._command_slopes(networks, run)
            for k in range(steps):
                transition = transitions.take(run.model[k], 0)
                transition[:, :, applied] += by_state[k]
                sensitivity = transition @ sensitivity
                direct = [np.einsum("mei,mecj->mecij", x[k], by[k]) for x, by in zip(fed, by_layers, strict=True)]
                sensitivity[:, :, applied] += np.concatenate([d.reshape(*d.shape[:3], -1) for d in direct], -1)
                rows = (float(self.episodes.weight[k]) * to_residuals @ sensitivity).reshape(modes, -1, weights)
                gradient += run.residuals[k].reshape(modes, 1, -1).astype(_SINGLE) @ rows
                if k % _STRIDE == 0:
                    kept.append(rows)
            rows = np.hstack(kept)
            curvature = rows.mT @ rows / len(kept)
        return tuple(2 / count * np.nan_to_num(x).astype(float) for x in (gradient[:, 0] / steps, curvature))

    def radii(self, networks: Networks) -> Array:
        """For each mode, the loop's largest pole at any rest point. Below one, it is stable at all of them."""
        levels, noise = self.task.levels, np.zeros((1, LEVELS, self._parts[1].stop))
        rest = Episodes(np.arange(LEVELS), levels, 0 * levels, noise, np.array([[levels, 0 * levels]] * 2), np.ones(1))
        run = replace(self, episodes=rest).run(networks)
        transitions = self._maps[2][run.model[0]]
        transitions[:, :, self._parts[2]] += self._command_slopes(networks, run)[0][0]
        return np.asarray(np.abs(np.linalg.eigvals(transitions)).max(axis=(1, 2)))
