"""Detects an input that a controller computes from the outputs, with nothing added from outside.

The logged outputs are run through a fitted linear law. If that reproduces the input to within the log's rounding,
in every row, then no set point moved and no dither was added. All signals are standardised.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.signal import correlate, lfilter

from .dataset import Array, Indices

Mask = NDArray[np.bool_]

MAX_DELAY = 40  # samples from a measurement to its command
ROUNDING_MARGIN = 1.5
OUTLIER = 6.0  # standard deviations
_TAPS = 5
_FILTER_POLES = np.exp(-1 / np.array([1.0, 2, 4, 8, 16, 32]))  # together they stand for any derivative filter
_BASIS_ERROR = 0.03  # of the input's innovation
_SETTLING_ROWS = 30  # after a gap, while the controller's filters are in an unknown state
_INTEGRATED_ROWS = 100  # before integrated rounding errors are written off
_AUTOREGRESSION_ORDER = 12
_FEWEST_REVERSALS = 8
_START_UP_ROWS = 50


class Shape(NamedTuple):
    """The terms of a candidate law."""

    sources: tuple[int, ...]  # outputs
    delay: int
    integrates: bool
    filters: bool = True  # or else a bare P, or a PID
    feedforward: bool = False


class LawFit(NamedTuple):
    error: float  # RMS
    allowed: float  # what rounding accounts for
    has_outliers: bool
    integral: float = 0.0  # the RMS of that term

    @property
    def explains(self) -> bool:
        return self.error <= self.allowed and not self.has_outliers


@dataclass(frozen=True, eq=False)
class Loop:
    """One input and all that a controller might compute it from. `age` counts the rows since a record's start."""

    command: Array
    outputs: Array
    other_inputs: Array
    age: Indices

    def at_controller_rate(self) -> Iterator["Loop"]:
        """Only the rows at which a controller that is slower than the logger acted, for each row it may have read."""
        moves = np.flatnonzero(self.moves)
        period = int(np.gcd.reduce(np.diff(moves))) if len(moves) > 1 and self.age[1:].all() else 1
        rows = slice(moves[0] % period if len(moves) else 0, None, period)
        for lag in range(min(period, _TAPS)):
            outputs, others = (self.delayed(signals, lag)[rows] for signals in (self.outputs, self.other_inputs))
            yield Loop(self.command[rows], outputs, others, self.age[rows] // period)

    def delayed(self, signal: Array, delay: int) -> Array:
        rows = np.arange(len(signal))
        return signal[np.minimum(rows - np.minimum(delay, self.age), len(signal) - 1)]

    @cached_property
    def moves(self) -> Array:
        return self.command - self.delayed(self.command, 1)

    @cached_property
    def reversals(self) -> int:
        return int(np.count_nonzero(np.diff(np.sign(self.moves[self.moves != 0]))))

    @cached_property
    def saturated(self) -> Mask:
        at_ends = [self.command == end for end in (self.command.min(), self.command.max())]
        return np.asarray(np.any([rows & (rows.sum() > 2) for rows in at_ends], axis=0))

    @cached_property
    def rate_limited(self) -> Mask:
        fastest = np.abs(self.moves).max()
        step = resolution(self.command)
        rows = np.abs(self.moves) > fastest - 1.5 * step - 1e-9
        return np.asarray(rows & (rows.sum() > 5) & (fastest > 10 * step))

    @cached_property
    def innovation(self) -> float:
        """The RMS of what the input's own past does not predict."""
        order = min(_AUTOREGRESSION_ORDER, len(self.command) // 8)
        windows = sliding_window_view(self.command, order + 1)[self.age[order:] >= order]
        past = np.column_stack([windows[:, :-1], np.ones(len(windows))])
        errors = windows[:, -1] - past @ np.linalg.lstsq(past, windows[:, -1])[0]
        return float(np.sqrt(errors @ errors / max(len(errors) - order, 1)))

    @cached_property
    def is_band_limited(self) -> bool:
        return bool(self.innovation < 0.1 * self.moves.std())

    @cached_property
    def rounding_errors(self) -> "Loop":
        """Errors of the size that rounding has left in each signal."""
        random = np.random.default_rng(0)

        def drawn(signals: Array) -> Array:
            return random.uniform(-0.5, 0.5, signals.shape) * [resolution(signal) for signal in signals.T]

        command = drawn(self.command[:, None])[:, 0]
        return replace(self, command=command, outputs=drawn(self.outputs), other_inputs=drawn(self.other_inputs))


def resolution(signal: Array) -> float:
    """The step that a signal was rounded to. It is tiny for one that was not rounded."""
    gaps = np.diff(np.unique(signal))
    if not len(gaps):
        return 0.0
    return float(np.median(gaps) if len(gaps) < 0.7 * len(signal) else gaps.min())


def linear_law_sources(loop: Loop) -> tuple[int, ...]:
    """The outputs from which a linear law with limits computes the input, or none."""
    return next(filter(None, map(_sampled_law_sources, loop.at_controller_rate())), ())


def _sampled_law_sources(loop: Loop) -> tuple[int, ...]:
    if not _moves_like_a_controller(loop) or _repeats(loop.command, 0.03):
        return ()
    nearly: dict[int, None] = {}
    for shape in _shapes(loop):
        found = _fit_law(loop, shape)
        # A smooth input can be extrapolated from its own effect on the outputs. An innovation cannot.
        share = 0.5 if len(shape.sources) == 1 and not shape.feedforward else 0.25  # many terms fit more by chance
        if found.explains and found.error < share * loop.innovation and not loop.is_band_limited:
            return () if _has_other_reading(loop, shape) else shape.sources
        if len(shape.sources) == 1 and found.error < 3 * found.allowed:
            nearly[shape.sources[0]] = None
    if loop.reversals < _FEWEST_REVERSALS or _repeats(loop.command, 0.15):
        return ()
    return next(((source,) for source in nearly if _is_bare_pid(loop, source)), ())


def relay_sources(loop: Loop) -> tuple[int, ...]:
    """The output whose crossing of fixed thresholds switches an input of two or three levels, or none."""
    levels, switches = np.unique(loop.command), np.flatnonzero(loop.moves)
    if len(levels) > 3 or len(switches) < _FEWEST_REVERSALS:
        return ()
    # A square wave also switches at the same outputs each time, but by the clock.
    cycles = switches[:: 2 * (len(levels) - 1)]
    if np.abs(cycles - np.linspace(cycles[0], cycles[-1], len(cycles))).max() <= 1:
        return ()
    for source, output in enumerate(loop.outputs.T):
        for delay in range(MAX_DELAY + 1):
            for sensed in loop.delayed(output, delay), -loop.delayed(output, delay):
                if all(_switches_at_thresholds(loop, loop.command > level, sensed, delay) for level in levels[:-1]):
                    return (source,)
    return ()


def _switches_at_thresholds(loop: Loop, on: Mask, sensed: Array, delay: int) -> bool:
    was_on = loop.delayed(on.astype(float), 1) > 0
    for rows, signal in (was_on, sensed), (~was_on, -sensed):
        known = rows & (loop.age > delay)
        switched, stayed = signal[known & (on != was_on)], signal[known & (on == was_on)]
        if not (len(switched) and len(stayed)) or stayed.max() > switched.min():
            return False
        # An output that waits and then leaps over the threshold is answering the switch, not causing it.
        leap = np.median((signal - loop.delayed(signal, 1))[known & (on != was_on)]) / np.ptp(signal)
        if leap > 0.15 and leap * len(stayed) / len(switched) > 1.5:
            return False
        # An output that rests at the threshold has settled, and something else switched the input.
        if stayed.max() == switched.min() and np.mean(signal == switched.min()) > 0.2:
            return False
    return True


def _repeats(signal: Array, tolerance: float) -> bool:
    """A periodic input is also a delayed function of its own effect."""
    lags = np.arange(len(signal) // 2)
    energy = np.cumsum(signal**2)
    overlap = energy[::-1][lags] + energy[-1] - np.append(0, energy)[lags]
    mismatch = (overlap - 2 * correlate(signal, signal)[len(signal) - 1 :][lags]) / (len(signal) - lags) / signal.var()
    return bool((mismatch[np.maximum.accumulate(mismatch) > 1] < tolerance**2).any())


def _moves_like_a_controller(loop: Loop) -> bool:
    """Back and forth, and not by large steps between rests."""
    moves = loop.moves[loop.moves != 0]
    if loop.reversals < 2 or len(np.unique(loop.command)) < 4:
        return False
    rests = len(moves) < 0.5 * np.count_nonzero(~loop.saturated)
    return not (rests and np.median(np.abs(moves)) > 0.5 * loop.command.std() and _outputs_move_between(loop))


def _outputs_move_between(loop: Loop) -> bool:
    """A proportional law on a coarse sensor rests too, but no longer than that sensor does."""
    return bool(np.count_nonzero(np.diff(loop.outputs, axis=0), axis=0).min() > 1.5 * np.count_nonzero(loop.moves))


def _shapes(loop: Loop) -> Iterator[Shape]:
    """Single loops before coupled ones, and delayed laws before instant ones, which a plant can mimic."""
    changes = loop.outputs - loop.delayed(loop.outputs, 1)
    changes = changes / (changes.std(axis=0) + 1e-300)
    correlation = np.abs([loop.moves @ loop.delayed(changes, delay) for delay in range(MAX_DELAY + 1)])
    likeliest = np.argsort(-correlation.max(axis=0))[:3].tolist()
    groups: list[tuple[tuple[int, ...], bool]] = [((source,), False) for source in likeliest]
    if loop.outputs.shape[1] > 1 or loop.other_inputs.size:
        groups.append((tuple(range(loop.outputs.shape[1])), bool(loop.other_inputs.size)))
    for sources, feedforward in groups:
        peak = int(correlation[:, sources].max(axis=1).argmax())
        for delay in sorted({max(peak - 2, 0), min(peak, 1), 0}, reverse=True):
            for integrates in False, True:
                yield Shape(sources, delay, integrates, feedforward=feedforward)


def _is_bare_pid(loop: Loop, source: int) -> bool:
    """Where rounding hides the innovations, a P or PID law must fit, and best with the input lagging the output."""
    for integrates in False, True:
        shapes = [Shape((source,), delay, integrates, filters=False) for delay in range(-MAX_DELAY, MAX_DELAY + 1)]
        fits = {shape: _fit_law(loop, shape) for shape in shapes}
        best = min((shape for shape in shapes if shape.delay >= 0), key=lambda shape: fits[shape].error)
        found = fits[best]
        # The next outputs average out some rounding. That excuses a little, since few plants invert to an integrator.
        excuse = 1.15 if found.integral > 1.5 * found.error else 1
        is_causal = all(found.error <= fits[shape].error * (excuse if shape.delay > -3 else 1) for shape in shapes)
        if is_causal and found.explains and found.error < 0.5 * loop.command.std():
            return not _has_other_reading(loop, best)
    return False


def _has_other_reading(loop: Loop, shape: Shape) -> bool:
    return _starts_with_a_step(loop, shape) or (shape.delay == 0 and _is_inverse_plant(loop, shape))


def _starts_with_a_step(loop: Loop, shape: Shape) -> bool:
    """A kick in the rows before the law can be checked, or a long start-up that begins at a limit."""
    moves, checked = loop.moves, _checked_rows(loop, shape)
    neighbours = np.maximum(np.abs(loop.delayed(moves, 1)), np.sign(moves) * loop.delayed(moves, -1))
    kicks = np.abs(moves) > np.maximum(OUTLIER * moves[checked].std(), 3 * neighbours)
    if (kicks & ~np.roll(checked, 1) & (loop.age > 1)).any():
        return True
    pinned = np.count_nonzero(loop.saturated[:_START_UP_ROWS])
    for output in loop.outputs[:, shape.sources].T:
        held = output[len(output) // 2 :]
        distance = np.abs(output - (held.max() + held.min()) / 2) / (np.ptp(held) + 1e-300)
        is_long = pinned > _START_UP_ROWS / 3 or (pinned > 2 and np.argmax(distance <= 0.5) > len(output) / 10)
        if distance[0] > 2 and is_long:
            return True
    return False


def _checked_rows(loop: Loop, shape: Shape) -> Mask:
    in_first_record = loop.age == np.arange(len(loop.age))
    return np.asarray(loop.age >= max(shape.delay, 0) + np.where(in_first_record, _TAPS, _SETTLING_ROWS))


def _is_inverse_plant(loop: Loop, shape: Shape) -> bool:
    """A noise-free plant that answers within the sample also ties its input to the present output, exactly.

    No statistic tells that from a controller, so this goes by what experiments and plants are usually like.
    """
    if np.abs([_autocorrelation(loop.command, lag) for lag in range(1, 9)]).max() < 4 / np.sqrt(len(loop.command)):
        return True
    changes = np.diff(loop.outputs[:, shape.sources], axis=0)
    coupling = loop.moves[1:] @ changes / (changes.std(axis=0) + 1e-300)
    closest = int(np.abs(coupling).argmax())
    output, change = loop.outputs[1:, shape.sources[closest]], changes[:, closest]
    opposes = coupling[closest] < 0
    # Differences of white noise alternate. Fainter noise is evidence enough where the sign is that of feedback.
    if _autocorrelation(change, 1) < -0.3 or (opposes and _autocorrelation(np.diff(change), 1) < -0.45):
        return False
    free = ~loop.saturated[1:]
    smoothing = (change[free].std() / output[free].std()) / (loop.moves[1:][free].std() / loop.command[1:][free].std())
    return bool((smoothing < 0.95 and not shape.integrates) or (loop.is_band_limited and not opposes))


def _autocorrelation(signal: Array, lag: int) -> float:
    centred = signal - signal.mean()
    return float(centred[lag:] @ centred[:-lag] / (centred @ centred + 1e-300))


def _fit_law(loop: Loop, shape: Shape) -> LawFit:
    rows = np.arange(len(loop.age))
    limited = loop.saturated | loop.rate_limited
    started = _checked_rows(loop, shape)
    used = started & ~limited
    inside = used[1:] & used[:-1]
    terms = _terms(loop, shape)
    decays = _FILTER_POLES ** np.where(loop.age == rows, rows, np.inf)[:, None] * shape.filters
    # The ramp is the integral of the set point, and the decays are the filters' first state.
    regressors = np.column_stack([terms, loop.age * shape.integrates, decays])
    integral_terms = slice(terms.shape[1] - len(shape.sources) * shape.integrates, terms.shape[1] + 1)

    # An integrator's value is unknown after each gap and each spell at a limit.
    restarts = ~used | (loop.age % _INTEGRATED_ROWS == 0) | (loop.age == 0)
    spells = np.cumsum(restarts & shape.integrates)[used]
    starts = np.flatnonzero(np.diff(spells, prepend=-1))
    freedom = len(spells) - len(starts) - regressors.shape[1]
    if freedom < max(30, regressors.shape[1]) or not inside.any():
        return LawFit(np.inf, 0.0, True)
    lengths = np.diff(starts, append=len(spells))

    def centred(signals: Array) -> Array:
        kept = signals[used]
        return np.asarray(kept - np.repeat((np.add.reduceat(kept, starts).T / lengths).T, lengths, axis=0))

    gains = _least_squares(centred(regressors), centred(loop.command))
    residual = loop.command - regressors @ gains
    error = float(np.linalg.norm(centred(residual)) / np.sqrt(freedom))
    noise = loop.rounding_errors
    rounding = noise.command - _terms(noise, shape) @ gains[: terms.shape[1]]
    floor = _BASIS_ERROR * loop.innovation + 1e-6
    allowed = float(np.hypot(ROUNDING_MARGIN * centred(rounding).std(), floor))

    # One step of a set point adds little to the RMS, but it stands out.
    jumps = np.abs(np.diff(residual))
    usual = min(np.diff(rounding).std(), 2 * jumps[inside].std() + np.diff(noise.command).std())
    largest = OUTLIER * np.hypot(usual, floor)
    # A limit can only shorten the move that the law asks for, though anti-windup may hasten the move back.
    excess = np.abs(loop.moves[1:]) - np.abs(np.diff(regressors @ gains)) - OUTLIER * loop.innovation * limited[:-1]
    has_outliers = jumps[inside].max() > largest or (excess[started[1:] & started[:-1]] > largest).any()
    integral = centred(regressors[:, integral_terms] @ gains[integral_terms]).std()
    return LawFit(error, allowed, bool(has_outliers), float(integral))


def _terms(loop: Loop, shape: Shape) -> Array:
    sensed = loop.delayed(loop.outputs[:, shape.sources], shape.delay)
    taps = _TAPS if shape.filters else 1 + shape.integrates
    terms = [loop.delayed(loop.outputs[:, shape.sources], shape.delay + lag) for lag in range(taps)]
    if shape.filters:
        records = np.split(sensed, np.flatnonzero(loop.age[1:] == 0) + 1)
        terms += [_low_pass(records, pole) for pole in _FILTER_POLES]
    if shape.feedforward:
        terms += [loop.delayed(loop.other_inputs, lag) for lag in range(2)]
    if shape.integrates:
        terms.append(np.cumsum(sensed, axis=0))
    return np.hstack(terms)


def _low_pass(records: Sequence[Array], pole: float) -> Array:
    return np.concatenate([x[0] + lfilter([1 - pole], [1, -pole], x - x[0], axis=0) for x in records])


def _least_squares(regressors: Array, target: Array) -> Array:
    gram = regressors.T @ regressors
    scale = np.sqrt(np.diag(gram)) + 1e-12
    ridge = 1e-13 * np.eye(len(gram))
    return np.asarray(np.linalg.solve(gram / np.outer(scale, scale) + ridge, target @ regressors / scale) / scale)
