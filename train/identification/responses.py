"""A fitted model's linear behaviour at operating points that span its log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...blocks import OperatingPoint, PlantModel
from ...codegen import InputError
from .committee import trained_inputs
from .dataset import Array, Dataset, Indices
from .fit import FittedModel
from .validation import longest_record

Complex = NDArray[np.complex128]

_QUANTILES = (0.15, 0.5, 0.85)  # the extremes of a log are often saturated, or passed through just once
_NEIGHBOURHOOD = 0.05  # of the rows, to each side of a quantile
_TIME_CONSTANTS = 5  # for a step response to settle
_GROWTH = 2.5  # the logarithm of how far an unstable response is followed
_FEWEST_STEPS, _MOST_STEPS = 20, 5000
_FREQUENCIES = 120
_SHORT_DEAD_TIME = 10
_DELAY_POLE = 0.01  # any pole smaller than this is a delay of one sample


@dataclass(frozen=True, eq=False)
class Linearisation:
    """`system` and `members` are python-control systems, which `dead_times` precede. A single model has no members."""

    point: OperatingPoint
    at_rest: bool
    system: Any
    members: tuple[Any, ...]
    dead_times: Indices  # of each input, in samples
    patience: int  # a mode that takes more samples than this is an integrator, as far as the log can show

    @cached_property
    def poles(self) -> Complex:
        """Those of a committee are those of all its members."""
        poles = np.concatenate([system.poles() for system in self.members or [self.system]]).astype(np.complex128)
        return np.asarray(poles[np.abs(poles) > _DELAY_POLE])

    @cached_property
    def rates(self) -> Complex:
        """The continuous-time poles, per sample, slowest first, without the integrators."""
        rates = np.log(self.poles)
        rates = rates[np.abs(rates) * self.patience > 1]
        return np.asarray(rates[np.argsort(-rates.real)])

    def step_responses(self, steps: int, inputs: Sequence[int]) -> Array:
        """To a unit step of each of `inputs`: [the system and then each member, output, input, time]."""
        import control  # here, since it loads pyplot

        times = float(self.system.dt) * np.arange(steps + 1)
        prompt = np.array([control.step_response(s, times, squeeze=False).outputs for s in self._systems(inputs)])
        elapsed = np.arange(steps + 1) - self.dead_times[list(inputs), None]
        return np.where(elapsed < 0, 0, np.take_along_axis(prompt, np.maximum(elapsed, 0)[None, None], axis=-1))

    def bode(self, frequencies: Array, inputs: Sequence[int]) -> tuple[Array, Array]:
        """Gains in dB and phases in degrees, indexed like the step responses. Frequencies are in radians per sample."""
        prompt = np.array([system(np.exp(1j * frequencies), squeeze=False) for system in self._systems(inputs)])
        phases = np.unwrap(np.angle(prompt)) - np.outer(self.dead_times[list(inputs)], frequencies)
        return 20 * np.log10(np.abs(prompt) + 1e-15), np.degrees(phases)

    def _systems(self, inputs: Sequence[int]) -> list[Any]:
        return [system[:, list(inputs)] for system in (self.system, *self.members)]

    @property
    def integrates(self) -> bool:
        return len(self.rates) < len(self.poles)

    @property
    def is_unstable(self) -> bool:
        return bool((self.rates.real * self.patience > 1).any())

    @property
    def settling_steps(self) -> float:
        if not len(self.rates):
            return 0.0
        slowest = self.rates[0].real
        return float(_GROWTH / slowest if self.is_unstable else _TIME_CONSTANTS / max(-slowest, 1 / self.patience))


def linearisations(model: FittedModel) -> list[Linearisation]:
    """At a low, a middle and a high operating point, without any at which the model is as at an earlier one."""
    prompt, dead_times = _without_dead_times(model)
    plant, data = prompt.plant(), model.data
    patience = 10 * longest_record(data)
    found: list[tuple[OperatingPoint, Any]] = []
    low, middle, high = _typical_levels(data)
    for inputs, outputs in middle, low, high:
        if point := _equilibrium_near(plant, data, inputs, outputs):
            system = plant.linearise(point)
            if not any(_are_alike(system, other) for _, other in found):
                found.append((point, system))
    if not found:
        state, inputs = np.asarray(plant.states.initial), data.inputs.physical(data.inputs.values[0])
        start = OperatingPoint(state, inputs, np.empty(0), plant.observe(state, inputs))
        return [Linearisation(start, False, plant.linearise(start), (), dead_times, patience)]
    found.sort(key=lambda pair: pair[0].outputs[0])
    return [Linearisation(at, True, system, _members_at(plant, at), dead_times, patience) for at, system in found]


def shown_steps(model: FittedModel, points: Sequence[Linearisation]) -> int:
    """Until the slowest response settles, or the fastest runaway is plain."""
    unstable = [point.settling_steps for point in points if point.is_unstable]
    steps = min(unstable) if unstable else max(point.settling_steps for point in points)
    dead_time = max(int(member.taps[:, 0].max()) for member in model.members)
    return int(np.clip(dead_time + steps, _FEWEST_STEPS, min(_MOST_STEPS, 2 * longest_record(model.data))))


def shown_frequencies(points: Sequence[Linearisation]) -> Array:
    """In radians per sample, from well below the slowest pole up to half the sample rate, and at each resonance."""
    rates = np.concatenate([point.rates for point in points])
    lowest = min(np.abs(rates).min(initial=1) / 20, 0.02)
    resonances = rates.imag[(rates.imag > -3 * rates.real) & (rates.imag > lowest) & (rates.imag < 3)]
    # Even steps keep the phase of a delay from skipping a turn.
    grids = [spaced(lowest, 0.999 * np.pi, _FREQUENCIES) for spaced in (np.geomspace, np.linspace)]
    return np.union1d(np.concatenate(grids), resonances)


def _without_dead_times(model: FittedModel) -> tuple[FittedModel, Indices]:
    """A dead time takes a state for each sample and input, and the work on a system grows as the cube of those."""
    taps = np.concatenate([member.taps for member in model.members])
    dead_times = np.array([taps[taps[:, 1] == k, 0].min() for k in range(len(model.data.inputs))])
    if dead_times.max() <= _SHORT_DEAD_TIME:
        return model, np.zeros_like(dead_times)
    members = (replace(m, taps=m.taps - np.outer(dead_times[m.taps[:, 1]], [1, 0])) for m in model.members)
    return replace(model, members=tuple(members)), dead_times


def _typical_levels(data: Dataset) -> Iterator[tuple[Array, Array]]:
    """The mean inputs and outputs about each quantile of the outputs' first principal component."""
    values = data.outputs.values
    order = np.argsort(values @ np.linalg.eigh(values.T @ values).eigenvectors[:, -1])
    for quantile in _QUANTILES:
        rows = order[int((quantile - _NEIGHBOURHOOD) * len(order)) : int((quantile + _NEIGHBOURHOOD) * len(order))]
        inputs, outputs = (
            signals.physical(signals.values[rows].mean(axis=0)) for signals in (data.inputs, data.outputs)
        )
        yield inputs, outputs


def _equilibrium_near(plant: PlantModel, data: Dataset, inputs: Array, outputs: Array) -> OperatingPoint | None:
    """Holding outputs serves a plant that integrates or is unstable. Holding inputs serves one with no static gain."""
    levels = list(zip(data.outputs.names, outputs, strict=True))
    choices = [levels[: len(inputs)], list(zip(data.inputs.names, inputs, strict=True))]
    choices += [[level] for level in levels[:3] if [level] not in choices]
    trained = trained_inputs(data)
    margin = 0.25 * np.ptp(data.outputs.seen, axis=0)
    low, high = np.hstack([trained, data.outputs.seen + np.outer([-1, 1], margin)])
    for given in choices:
        try:
            point = plant.trim(dict(given))
        except InputError:
            continue
        signals = np.append(point.commands, point.outputs)
        if np.all((signals >= low) & (signals <= high)):
            return point
    return None


def _members_at(plant: PlantModel, point: OperatingPoint) -> tuple[Any, ...]:
    """Each member at its own equilibrium under the point's inputs, if it has one."""
    systems = []
    for member in plant.members if len(plant.members) > 1 else ():
        try:
            systems.append(member.linearise(member.trim(dict(zip(plant.commands.labels, point.commands, strict=True)))))
        except InputError:
            continue
    return tuple(systems)


def _are_alike(one: Any, other: Any) -> bool:
    return all(np.allclose(getattr(one, name), getattr(other, name), rtol=1e-9, atol=0) for name in "ABCD")
