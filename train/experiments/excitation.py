"""Input signals for identification experiments. Each function returns one row per sample and one column per input."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq, minimize
from scipy.special import logsumexp

from ...codegen import InputError

Array = NDArray[np.float64]
Seed = int | np.random.Generator


def multisine(
    samples: int,
    sample_time: float,
    band: tuple[float, float],
    *,
    rms: ArrayLike = 1.0,
    channels: int = 1,
    seed: Seed = 0,
) -> Array:
    """One period of equal-amplitude harmonics within `band` (Hz), with a low peak factor, starting at zero.

    Harmonics of the whole record, from the second up, are dealt to the channels in turn, which makes them orthogonal.
    """
    _check_size(samples, sample_time, channels)
    period = samples * sample_time
    if not 0 <= band[0] <= band[1] <= 0.5 / sample_time:
        raise InputError(
            f"The band {band[0]:g} to {band[1]:g} Hz must rise and stay within 0 to {0.5 / sample_time:g} Hz, "
            "half the sample rate. Narrow the band or sample faster."
        )
    highest = min(math.floor(band[1] * period + 1e-9), (samples - 1) // 2)
    harmonics = np.arange(max(2, math.ceil(band[0] * period - 1e-9)), highest + 1)
    if len(harmonics) < channels:
        raise InputError(
            f"A record of {period:g} s has {len(harmonics)} harmonics between {band[0]:g} and {band[1]:g} Hz, and "
            f"{channels} inputs need one each. Lengthen the record or widen the band."
        )
    random = np.random.default_rng(seed)
    columns = [_flat_sum(harmonics[channel::channels], samples, random) for channel in range(channels)]
    return np.column_stack(columns) * np.asarray(rms, dtype=np.float64)


def doublets(samples: int, sample_time: float, width: float, *, amplitude: ArrayLike = 1.0, channels: int = 1) -> Array:
    """One doublet per channel, in turn: `width` seconds of rest, `width` up, `width` down, then rest."""
    _check_size(samples, sample_time, channels)
    pulse = _whole_samples(width, sample_time)
    slot = samples // channels
    if 3 * pulse > slot:
        raise InputError(
            f"{channels} doublets of width {width:g} s need {3 * width * channels:g} s, and the record has "
            f"{samples * sample_time:g} s. Lengthen the record or narrow the doublets."
        )
    signal = np.zeros((samples, channels))
    for channel in range(channels):
        start = channel * slot + pulse
        signal[start : start + 2 * pulse, channel] = np.repeat([1.0, -1.0], pulse)
    return signal * np.asarray(amplitude, dtype=np.float64)


def random_steps(
    samples: int,
    sample_time: float,
    hold: float | tuple[float, float],
    *,
    amplitude: ArrayLike = 1.0,
    channels: int = 1,
    seed: Seed = 0,
) -> Array:
    """Levels uniform within +-`amplitude`, each held for `hold` seconds, or for a random time between two bounds."""
    _check_size(samples, sample_time, channels)
    shortest, longest = sorted(_whole_samples(time, sample_time) for time in np.broadcast_to(hold, 2))
    random = np.random.default_rng(seed)
    count = samples // shortest + 1
    columns = []
    for _ in range(channels):
        ends = np.cumsum(random.integers(shortest, longest + 1, count))
        columns.append(random.uniform(-1.0, 1.0, count)[np.searchsorted(ends, np.arange(samples), side="right")])
    return np.column_stack(columns) * np.asarray(amplitude, dtype=np.float64)


def peak_factor(signal: ArrayLike) -> Array:
    """(max - min) / (2 rms) of each column; a single sine has 1.41."""
    values = np.asarray(signal, dtype=np.float64)
    return np.asarray(np.ptp(values, axis=0) / (2 * np.sqrt(np.mean(values**2, axis=0))))


def _flat_sum(harmonics: NDArray[np.int_], samples: int, random: np.random.Generator) -> Array:
    # Oversampled, so that the peaks between samples count too and the final shift in time cannot expose one.
    points = 1 << int(16 * harmonics[-1]).bit_length()
    amplitude = math.sqrt(2 / len(harmonics))

    def wave(phases: Array, length: int) -> Array:
        spectrum = np.zeros(length // 2 + 1, dtype=np.complex128)
        spectrum[harmonics] = amplitude * length / 2 * np.exp(1j * phases)
        return np.fft.irfft(spectrum, length)

    def soft_span(phases: Array, sharpness: float) -> tuple[float, Array]:
        scaled = sharpness * wave(phases, points)
        top, bottom = logsumexp(scaled), logsumexp(-scaled)
        cotangent = np.fft.rfft(np.exp(scaled - top) - np.exp(-scaled - bottom))[harmonics]
        return (top + bottom) / sharpness, -amplitude * np.imag(np.exp(1j * phases) * np.conj(cotangent))

    phases = random.uniform(0, 2 * np.pi, len(harmonics))
    for sharpness in (2.0, 8.0, 32.0, 128.0):
        phases = minimize(soft_span, phases, (sharpness,), "L-BFGS-B", jac=True, options={"maxiter": 100}).x

    def value_at(angle: float) -> float:
        return float(np.cos(harmonics * angle + phases).sum())

    fine = wave(phases, points)
    before = int(np.argmin(fine * np.roll(fine, -1)))
    crossing = brentq(value_at, 2 * np.pi * before / points, 2 * np.pi * (before + 1) / points)
    return wave(phases + harmonics * crossing, samples)


def _check_size(samples: int, sample_time: float, channels: int) -> None:
    if samples < 1 or channels < 1 or not 0 < sample_time < math.inf:
        raise InputError(
            f"Got {samples} samples of {sample_time:g} s for {channels} inputs. All three must be above zero."
        )


def _whole_samples(duration: float, sample_time: float) -> int:
    if not sample_time / 2 < duration < math.inf:
        raise InputError(f"A level cannot be held for {duration:g} s. Use at least one sample, {sample_time:g} s.")
    return round(duration / sample_time)
