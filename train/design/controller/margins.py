"""A law's loops around the linearised plants, in the frequency domain: their poles, margins and noise.

A change v that is added to the law's own makes commands M v. If the terms then respond by T, a change dG of the gains
changes the commands by M dG T. Every derivative here is that one fact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from ....blocks.control.incremental import SCHEDULED_RANGE, IncrementalLaw, Terms
from ....codegen import Array
from .linear_plants import System, delay, linearised
from .parameters import by_weights, gains_at
from .region import Region
from .time_scales import TimeScales

FREQUENCIES = 110
LEAST_GAIN = 0.1
MIN_DAMPING, RINGING_WEIGHT = 0.025, 2.0
MORE_GAIN = 1.5  # with a sample more delay, is what every loop must stand
MAX_NOISE = 0.02  # of a command's range: the root mean square of what the sensors' noise moves it in a sample


class Corner(NamedTuple):
    """A plant that differs from its model, and the peak of the sensitivity that a law may have on it."""

    gain: float
    samples_later: float
    peak: float


def corners(scales: TimeScales, samples_late: int) -> list[Corner]:
    """The first two are promised. The others keep a law from being stable at those alone."""
    listed = [
        Corner(1, 0, 4.0),
        Corner(MORE_GAIN, 1, 5.0),
        Corner(0.65, 0, 5.0),
        Corner(MORE_GAIN, -min(samples_late, 1), 5.0),
    ]
    return listed + ([Corner(1.2, 1.5 + 0.15 * scales.dead, 5.0)] if scales.dead > 6 else [])


@dataclass(frozen=True, eq=False)
class Plants:
    """Linearisations, each one sample less late than it should be if there is a delay. The model's own come first."""

    systems: Sequence[System]
    conditions: Array
    own: int
    corners: Sequence[Corner]
    base_delay: int
    frequencies: Array

    @classmethod
    def of(cls, regions: Sequence[Region], count: int, scales: TimeScales) -> Plants:
        samples_late = regions[0].dynamics.goals.delay
        base = min(samples_late, 1)
        chosen = [region.spread(count if k == 0 else (count + 1) // 2) for k, region in enumerate(regions)]
        systems = [s for r, at in zip(regions, chosen, strict=True) for s in linearised(r, at, samples_late - base)]
        conditions = [np.c_[r.set_points, r.conditions][at] for r, at in zip(regions, chosen, strict=True)]
        poles = np.concatenate([np.linalg.eigvals(system.a) for system in systems[:3]])
        ringing = np.angle(poles[(np.angle(poles) > 5 * np.abs(np.log(np.abs(poles) + 1e-12))) & (poles.imag > 0)])
        grid = np.r_[
            np.geomspace(0.01 / scales.move, np.pi, FREQUENCIES), np.outer(ringing[:6], [0.97, 1, 1.03]).ravel()
        ]
        frequencies = np.unique(np.minimum(grid, np.pi))
        return cls(systems, np.vstack(conditions), len(chosen[0]), corners(scales, samples_late), base, frequencies)

    def actuator(self, corner: Corner, width: int) -> System:
        late = delay(self.base_delay + corner.samples_later, width)
        return late._replace(c=corner.gain * late.c, d=corner.gain * late.d)


class Peaks(NamedTuple):
    """By how much, as a logarithm, each bound is passed, and the derivatives of that by the weights."""

    excess: Array
    jacobian: Array


class Loops:
    """The loops of one structure of law, evaluated on a circle. Outside the unit circle, unstable loops can be judged.

    Arrays are [corner, plant, frequency, ...].
    """

    def __init__(self, terms: Terms, plants: Plants, radius: float = 1.0) -> None:
        self.terms, self.plants, self.radius = terms, plants, radius
        self.z = z = radius * np.exp(1j * plants.frequencies)
        self.widths = np.gradient(plants.frequencies) / np.pi
        matrix, first = terms.matrix, terms.matrix.shape[1] - len(terms.rates)
        self._m = m = len(terms.spans[1])
        self._lag_rows = terms.rates[:, None] * matrix[m:] + np.eye(matrix.shape[1])[first:]
        filters = System(self._lag_rows[:, first:], self._lag_rows[:, :first], matrix[:, first:], matrix[:, :first])
        self.by_output, by_command, self.by_set_point, _ = (filters.response(z)[..., span] for span in terms.spans)
        self.by_command = by_command / z[:, None, None]
        self.unit = np.exp(1j * plants.frequencies)[:, None, None]
        self.by_command_undiscounted = filters.response(self.unit.ravel())[..., terms.spans[1]] / self.unit
        self.difference = (1 - 1 / z)[:, None, None] * np.eye(m)
        actuators = np.array([plants.actuator(corner, 1).response(z) for corner in plants.corners])
        self.plant = actuators[:, None] * np.array([system.response(z) for system in plants.systems])
        self.peaks = np.array([corner.peak for corner in plants.corners])
        self._latest: tuple[IncrementalLaw | None, Array] = None, np.zeros(0)
        goals = terms.goals
        self.noise = goals.plant.noise / goals.output_scale.radius

    @cached_property
    def _open(self) -> tuple[Array, Array, Array]:
        """Each loop's state moves by a + b G c. It is the plant's, the last commands, and the lags that feed back."""
        terms, m = self.terms, self._m
        first = terms.matrix.shape[1] - len(terms.rates)
        fed = np.flatnonzero(terms.lag_kinds < 2)
        kept = np.r_[terms.spans[1], first + fed]
        systems = [[s.after(self.plants.actuator(c, m)) for s in self.plants.systems] for c in self.plants.corners]
        size = len(kept) + max(len(system.a) for row in systems for system in row)
        lead = len(systems), len(systems[0])
        a, b, c = np.zeros((*lead, size, size)), np.zeros((*lead, size, m)), np.zeros((*lead, terms.size, size))
        for index in np.ndindex(lead):
            system = systems[index[0]][index[1]]
            own = slice(len(kept), len(kept) + len(system.a))
            signals = np.zeros((terms.matrix.shape[1], size))
            signals[kept, np.arange(len(kept))] = 1
            signals[terms.spans[0], own] = system.c
            b[index][:m], b[index][own] = np.eye(m), system.b
            a[index][:, :m] = b[index]
            a[index][m : len(kept)], a[index][own, own] = self._lag_rows[fed] @ signals, system.a
            c[index] = terms.matrix @ signals
        return a, b, c

    def poles(self, law: IncrementalLaw) -> Array:
        if self._latest[0] is not law:
            a, b, c = self._open
            self._latest = law, np.linalg.eigvals(a + b @ gains_at(law, self.plants.conditions) @ c)
        return self._latest[1]

    def spectral_radius(self, law: IncrementalLaw) -> float:
        return float(np.abs(self.poles(law)).max())

    def ringing(self, law: IncrementalLaw, derivatives: bool) -> Peaks:
        """A pole with little damping makes a peak so narrow that it can hide between two frequencies."""
        poles = self.poles(law)
        decay = np.log(self.radius / np.maximum(np.abs(poles), 1e-12))
        at = np.nonzero((poles.imag >= 0) & (decay < MIN_DAMPING * np.abs(np.angle(poles))))
        poles, decay, angle = poles[at], decay[at], np.abs(np.angle(poles[at]))
        excess = RINGING_WEIGHT * np.log(MIN_DAMPING * angle / decay)
        if not derivatives:
            return Peaks(excess, np.zeros(0))
        conditions = self.plants.conditions[at[1]]
        a, b, c = (part[at[:2]] for part in self._open)
        shifted = (poles + 1e-9)[:, None, None] * np.eye(a.shape[-1]) - a - b @ gains_at(law, conditions) @ c
        by_gains = (1e-9 * c @ np.linalg.solve(shifted, b)).mT / poles[:, None, None]  # the residue, so d log(pole)
        by_gains = by_gains.real / decay[:, None, None] + by_gains.imag / angle[:, None, None]
        return Peaks(excess, by_weights(law, conditions, RINGING_WEIGHT * by_gains))

    def own_radius(self, law: IncrementalLaw) -> float:
        """Of the law with no plant, less its integrators. An unstable one would swing whenever the loop is opened."""
        a, b, c = (part[0, 0] for part in self._open)
        kept = np.r_[np.arange(self._m), self._m + np.flatnonzero(self.terms.lag_kinds[self.terms.lag_kinds < 2] == 1)]
        poles = np.linalg.eigvals((a + b @ law.gains @ c)[np.ix_(kept, kept)])
        return float(np.abs(poles[np.argsort(np.abs(poles - 1))[len(self.terms.goals.tracked) :]]).max(initial=0))

    def is_stable(self, law: IncrementalLaw) -> bool:
        return bool(self.own_radius(law) < 1 and self.spectral_radius(law) < self.radius)

    def closed(self, law: IncrementalLaw) -> Closed:
        return Closed(self, law)


class Closed:
    """One law in those loops."""

    def __init__(self, loops: Loops, law: IncrementalLaw) -> None:
        self.loops, self.law = loops, law
        self.gains = gains_at(law, loops.plants.conditions)
        self.feedback = np.einsum("pmt,ftk->pfmk", self.gains, loops.by_output, optimize=True)
        self.own = loops.difference - law.gains @ loops.by_command
        self.inverse = _inverse(self.own - _product(self.feedback, loops.plant))

    @cached_property
    def sensitivity(self) -> Array:
        """From a load to the plant's input."""
        return _product(self.inverse, self.own)

    def responding(self, plant: Array, frequency: Array | slice, commands: Array, given: Array | float) -> Array:
        """The terms' response, from the commands' and from what reaches the terms directly."""
        loops = self.loops
        return np.asarray((loops.by_output[frequency] @ plant + loops.by_command[frequency]) @ commands + given)

    def noise_moves(self) -> Array:
        """The root mean square move of each command at each of the model's points, as a fraction of its range."""
        return np.asarray(np.sqrt(np.einsum("f,pfmk->pm", self.loops.widths, np.abs(self._noise[1]) ** 2)) / 2)

    @cached_property
    def _noise(self) -> tuple[Array, Array]:
        own = self.loops.plants.own
        commands = _product(self.inverse[0, :own], self.feedback[:own]) * self.loops.noise
        return commands, self.loops.difference[:, :1, :1] * commands

    def excess(self, max_noise: float, derivatives: bool = False) -> Peaks:
        parts = [self._peaks(derivatives), self._own_peaks(derivatives), self._noise_excess(max_noise, derivatives)]
        parts += [self.loops.ringing(self.law, derivatives), false_rests(self.law, derivatives)]
        return Peaks(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def _peaks(self, derivatives: bool) -> Peaks:
        loops = self.loops
        bounds = np.broadcast_to(loops.peaks[:, None, None], self.sensitivity.shape[:3])
        at = np.nonzero(np.linalg.norm(self.sensitivity, axis=(-2, -1)) > bounds)
        found, plant = self.sensitivity[at], loops.plant[at]
        terms = self.responding(plant, at[2], found - np.eye(found.shape[-1]), loops.by_output[at[2]] @ plant)
        return self._largest(found, bounds[at], self.inverse[at], terms, loops.plants.conditions[at[1]], derivatives)

    def _own_peaks(self, derivatives: bool) -> Peaks:
        by_command, change = self.loops.by_command_undiscounted, 1 - 1 / self.loops.unit
        inverse = _inverse(change * np.eye(len(self.law.gains)) - self.law.gains @ by_command)
        found = inverse * change
        conditions = self.loops.plants.conditions[np.zeros(len(found), int)]
        return self._largest(found, 10.0, inverse, by_command @ found, conditions, derivatives)

    def _largest(
        self, found: Array, bounds: Array | float, inverse: Array, terms: Array, conditions: Array, derivatives: bool
    ) -> Peaks:
        left, values, right = np.linalg.svd(found)
        excess = np.log(values[:, 0] / bounds)
        over = excess > 0
        if not derivatives:
            return Peaks(excess[over], np.zeros(0))
        before = np.einsum("ai,aij->aj", left[:, :, 0].conj(), inverse) / values[:, :1]
        after = np.einsum("atk,ak->at", terms, right[:, 0].conj())
        by_gains = (before[over, :, None] * after[over, None]).real
        return Peaks(excess[over], by_weights(self.law, conditions[over], by_gains))

    def _noise_excess(self, max_noise: float, derivatives: bool) -> Peaks:
        loops, own = self.loops, self.loops.plants.own
        moves = np.maximum(self.noise_moves(), 1e-30)
        over = np.nonzero(moves > max_noise)
        excess = 5 * np.log(moves[over] / max_noise)  # it has one row, where a peak has several
        if not derivatives:
            return Peaks(excess, np.zeros(0))
        commands, changes = self._noise
        terms = self.responding(loops.plant[0, :own], slice(None), commands, loops.by_output * loops.noise)
        before = self.inverse[0, :own] * (loops.widths * loops.difference[:, 0, 0])[:, None, None]
        by_gains = (
            np.einsum("pfij,pfit->pijt", before, changes.conj() @ terms.mT).real / (4 * moves**2)[..., None, None]
        )
        return Peaks(excess, by_weights(self.law, loops.plants.conditions[over[0]], 5 * by_gains[over]))


def false_rests(law: IncrementalLaw, derivatives: bool = False) -> Peaks:
    """Where a network's gain on the errors nears zero, the loop could rest away from its set point.

    The excess is 0 where the gain is LEAST_GAIN of its value in the middle of the range, and 1 where it vanishes.
    """
    commands, count = len(law.gains), len(law.terms.conditions)
    conditions = SCHEDULED_RANGE * _corners_and_inside(count) if len(law.layer) else np.zeros((1, count))
    inverse = np.linalg.pinv(gains_at(law, np.zeros(count))[:, :commands])
    relative = gains_at(law, conditions)[..., :commands] @ inverse
    values, left = np.linalg.eigh(relative + relative.mT)
    over = (values[:, 0] / 2 < LEAST_GAIN) & bool(len(law.layer))
    excess, left = 1 - values[over, 0] / 2 / LEAST_GAIN, left[over, :, 0]
    if not derivatives:
        return Peaks(excess, np.zeros(0))
    right = np.pad(left @ inverse.T, ((0, 0), (0, law.terms.size - commands)))
    there = by_weights(law, conditions[over], left[:, :, None] * right[:, None])
    middle = by_weights(law, 0 * conditions[over], relative[over].mT @ left[:, :, None] * right[:, None])
    return Peaks(excess, (middle - there) / LEAST_GAIN)


@cache
def _corners_and_inside(count: int) -> Array:
    return np.asarray(np.clip(2.6 * qmc.Sobol(count, scramble=False).random(128) - 1.3, -1, 1))


def _product(left: Array, right: Array) -> Array:
    """Of many matrices. For tiny ones, a sum is several times faster than matmul."""
    if left.shape[-1] > 3:
        return np.asarray(left @ right)
    return np.asarray(sum(left[..., k, None] * right[..., k, None, :] for k in range(left.shape[-1])))


def _inverse(matrices: Array) -> Array:
    return np.asarray(1 / matrices if matrices.shape[-1] == 1 else np.linalg.inv(matrices))
