"""Refuses a log from which no method could learn the plant, and proposes an experiment from which one could."""

import csv
import io
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from ...codegen import InputError
from .dataset import Array, Dataset, Indices, Signals
from .feedback_law import OUTLIER, ROUNDING_MARGIN, Loop, linear_law_sources, relay_sources, resolution

FEWEST_FREQUENCIES = 3  # each fixes two numbers, and a second-order model has five
_WINDOW = 4000  # rows that are searched at a time
_OVERLAP = 200
_SINE_RESIDUAL = 0.03  # of the input's deviation
_TIED_RESIDUAL = 0.01
_COARSEST_ROUNDING = 0.05
_PLANNED_STEPS, _DITHER_STEPS = 60, 300
_MAX_PLANNED_ROWS = 1_000_000


def require_informative(data: Dataset) -> Dataset:
    """Raises `InputError` if the log cannot tell how the plant responds. Otherwise adds a note for each weak input."""
    _refuse_feedback_alone(data)
    sines = {k: found for k in range(len(data.inputs)) if (found := _few_frequencies(data, k))}
    described = [f"'{data.inputs.names[k]}' holds only {_frequency_text(data, found)}" for k, found in sines.items()]
    if len(sines) == len(data.inputs):
        period = 1 / min(min(found) for found in sines.values())
        raise InputError(
            f"This log cannot tell how the plant responds: {', and '.join(described)}. Models that agree there can "
            f"differ at every other frequency, and a fit needs at least {FEWEST_FREQUENCIES}. Play these steps into "
            f"the plant, and fit that log:{_open_loop_plan(data, list(sines), period / 2)}"
        )
    _refuse_tied_inputs(data)
    notes = [f"{text}, so the model's response to any other change of it is a guess." for text in described]
    return replace(data, notes=(*data.notes, *notes))


def _refuse_feedback_alone(data: Dataset) -> None:
    inputs, outputs = data.inputs, data.outputs
    for detector in relay_sources, linear_law_sources:
        loops = {k: sources for k in range(len(inputs)) if (sources := _sources_throughout(data, k, detector))}
        if not loops:
            continue
        commands, sensed = list(loops), sorted(set().union(*loops.values()))
        response = max(_correlation_rows(inputs.values[:, k]) for k in commands)
        if detector is relay_sources:
            law, where = "switched by", f"the set point of {_listed(outputs, sensed)}"
            names = [f"{outputs.names[k]} set point" for k in sensed]
            plan = _plan(data, names, 4 * outputs.deviation[sensed], np.zeros(len(sensed)), 24 * response)
        else:
            law, where = "a function of", f"the controller's command for {_listed(inputs, commands)}"
            names = [inputs.names[k] for k in commands]
            # The command moves at the pace of the load. A dither that is no faster and no larger is lost in it.
            amplitudes = np.ptp(inputs.seen, axis=0)[commands] / 2
            plan = _plan(data, names, amplitudes, np.zeros(len(commands)), response / 2, _DITHER_STEPS)
        found = ", and ".join(f"'{inputs.names[k]}' is only {law} {_listed(outputs, loops[k])}" for k in loops)
        point = ", ".join(f"{outputs.names[k]} = {outputs.mean[k]:.4g} {outputs.units[k]}".strip() for k in sensed)
        raise InputError(
            f"This log cannot tell how the plant responds: {found}, as under feedback with a fixed set point and no "
            f"dither. A fit would learn the controller, not the plant. Keep the loop closed near {point}, add these "
            f"steps to {where}, and log the whole input that reaches the plant:{plan}"
        )


def _sources_throughout(data: Dataset, index: int, detector: Callable[[Loop], tuple[int, ...]]) -> tuple[int, ...]:
    """One change of set point anywhere makes a log informative, so every window must show the law."""
    sources: tuple[int, ...] = ()
    for loop in _windows(data, index):
        if not (sources := detector(loop)):
            break
    return sources


def _windows(data: Dataset, index: int) -> Iterator[Loop]:
    age = np.concatenate([np.arange(record.stop - record.start) for record in data.records])
    count = -(-(len(data) - _OVERLAP) // (_WINDOW - _OVERLAP))
    for start in np.linspace(0, max(len(data) - _WINDOW, 0), max(count, 1)).astype(int):
        rows = slice(start, start + _WINDOW)
        inputs = data.inputs.values[rows]
        window_age = np.minimum(age[rows], np.arange(len(inputs)))
        yield Loop(inputs[:, index], data.outputs.values[rows], np.delete(inputs, index, axis=1), window_age)


def _few_frequencies(data: Dataset, index: int) -> list[float]:
    """In cycles per sample, if the input is a sum of too few sines. Otherwise none."""
    frequencies: list[float] = []
    for record in data.records:
        signal = data.inputs.values[record, index]
        if np.ptp(signal) == 0:
            continue
        found = _sines_in(_without_rests(signal))
        frequencies += [f for f in found if all(abs(f - known) > 0.5 / len(signal) for known in frequencies)]
        if not found or len(frequencies) >= FEWEST_FREQUENCIES:
            return []
    return sorted(frequencies)


def _without_rests(signal: Array) -> Array:
    """Drops a wait before and after the excitation, unless getting from there to the excitation's mean is a step."""
    moves = np.flatnonzero(np.diff(signal))
    active = signal[moves[0] + 1 : moves[-1] + 1]
    if len(active) < len(signal) / 4:
        return signal
    first, last = (abs(end - active.mean()) < 0.2 * active.std() for end in (signal[0], signal[-1]))
    return signal[moves[0] + 1 if first else 0 : moves[-1] + 1 if last else None]


def _sines_in(signal: Array) -> list[float]:
    """Takes out the strongest sine that is left, until only noise is or there have been enough."""
    count = len(signal)
    stride = max(1, count // _WINDOW)
    sampled = np.sort(np.random.default_rng(0).permutation(count)[: count // stride])

    def residual(cycles: Array, rows: Indices) -> Array:
        angles = 2 * np.pi / count * np.outer(rows, cycles)
        basis = np.column_stack([np.ones(len(rows)), np.cos(angles), np.sin(angles)])
        return np.asarray(signal[rows] - basis @ np.linalg.lstsq(basis, signal[rows])[0])

    rounding = float(np.clip(_rounding(signal), 1e-3 * signal.std(), _COARSEST_ROUNDING * signal.std()))
    cycles, left = np.empty(0), signal - signal.mean()
    for _ in range(FEWEST_FREQUENCIES - 1):
        peak = np.abs(np.fft.rfft(left, 4 * count)).argmax() / 4
        cycles = least_squares(residual, np.append(cycles, peak), args=(sampled,), max_nfev=15).x
        left = residual(cycles, np.arange(count))
        # A smooth remainder, however small, is further frequencies.
        is_smooth = np.diff(left).std() < 0.7 * left.std() and left.std() > rounding
        if _is_noise(left, max(rounding, _SINE_RESIDUAL * signal.std())) and not is_smooth:
            # Under a cycle, a sine stands for a ramp or a transient.
            return (np.abs(cycles) / count).tolist() if np.abs(cycles).max() > 0.9 else []
    return []


def _refuse_tied_inputs(data: Dataset) -> None:
    values = data.inputs.values
    correlation = values.T @ values / len(values)
    rounding = np.array([_rounding(signal) for signal in values.T])
    for index in range(1, len(data.inputs)):
        gains = np.linalg.lstsq(correlation[:index, :index], correlation[:index, index])[0]
        from_rounding = np.hypot(rounding[index], np.linalg.norm(gains * rounding[:index]))
        allowed = np.clip(from_rounding, _TIED_RESIDUAL, _COARSEST_ROUNDING)
        if _is_noise(values[:, index] - values[:, :index] @ gains, allowed):
            partners = np.flatnonzero(np.abs(gains) > 0.05 * np.abs(gains).max()).tolist()
            plan = _open_loop_plan(data, [*partners, index], _correlation_rows(values[:, index]))
            name = data.inputs.names[index]
            raise InputError(
                f"This log cannot tell the inputs' effects apart: '{name}' moves only together with "
                f"{_listed(data.inputs, partners)}. If they always do, leave '{name}' out of --inputs. Otherwise play "
                f"these independent steps into the plant, and fit that log:{plan}"
            )


def _rounding(signal: Array) -> float:
    return ROUNDING_MARGIN * resolution(signal) / 12**0.5


def _is_noise(residual: Array, allowed: float) -> bool:
    """Small throughout: one short pulse is an experiment, though it adds little to the RMS."""
    return bool(residual.std() <= allowed and np.abs(residual).max() <= OUTLIER * min(allowed, residual.std() + 1e-3))


def _correlation_rows(signal: Array) -> float:
    """The lag at which the autocorrelation falls to a half."""
    autocorrelation = np.fft.irfft(np.abs(np.fft.rfft(signal, 2 * len(signal))) ** 2)[: len(signal)]
    return float(np.argmax(autocorrelation < 0.5 * autocorrelation[0]))


def _open_loop_plan(data: Dataset, indices: Sequence[int], response: float) -> str:
    low, high = data.inputs.seen[:, indices]
    return _plan(data, [data.inputs.names[k] for k in indices], (high - low) / 2, (high + low) / 2, 3 * response)


def _plan(
    data: Dataset, names: Sequence[str], amplitudes: Array, offsets: Array, hold: float, steps: int = _PLANNED_STEPS
) -> str:
    """A command for at least so many random steps, of which the longest lasts about `hold` rows."""
    longest = int(np.clip(hold, 20, max(20, len(data) / 10)))
    rows = min(max(len(data), steps * longest // 2), _MAX_PLANNED_ROWS)
    step = float(f"{data.sample_time or 1:.6g}")
    columns = io.StringIO()
    csv.writer(columns, lineterminator="").writerow(names)
    # An offset is given as finely as its amplitude, however far it is from zero.
    precision = 10 ** (np.floor(np.log10(amplitudes)) - 2)
    levels = np.round(offsets / precision) * precision + 0.0
    options = {
        "--inputs": columns.getvalue(),
        "--duration": f"{rows * step:.9g}",
        "--sample-time": f"{step:g}",
        "--hold": f"{max(2, longest // 15) * step:.6g}:{longest * step:.6g}",
        "--amplitude": ",".join(f"{size:.3g}" for size in amplitudes),
        "--offset": ",".join(f"{level:.12g}" for level in levels),
    }
    words = ["trimtab", "design", "steps", "-o", "experiment.csv", *(word for pair in options.items() for word in pair)]
    return f"\n\n    {shlex.join(words)}"


def _frequency_text(data: Dataset, frequencies: Sequence[float]) -> str:
    values = " and ".join(f"{frequency / (data.sample_time or 1):.3g}" for frequency in frequencies)
    count = "one frequency" if len(frequencies) == 1 else f"{len(frequencies)} frequencies"
    return f"{count}, {values} {'Hz' if data.sample_time else 'cycles per sample'}"


def _listed(signals: Signals, indices: Sequence[int]) -> str:
    return " and ".join(f"'{signals.names[k]}'" for k in indices)
