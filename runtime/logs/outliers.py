"""Wild values: a sensor's error code, or a garbled cell.

A signal's shape alone cannot tell one from a real pulse, so it only names suspects. A linear ARX model of the other
rows then decides: a real input moves the outputs, and a real output was moved by the inputs.
"""

import numpy as np
from scipy import ndimage

from .clocks import Array
from .timeline import Indices, Mask, complete_rows

_WINDOW = 7  # the running median passes steps, and removes runs of up to three samples
_NOISE_FACTOR = 6  # times the median second difference, which is ten standard deviations of white noise
_SMALLEST_SPIKE = 0.02  # of the signal's span
_MOST_SUSPECTS = 0.1  # of the samples; any more are the signal itself
_INPUT_LAGS = 32
_OUTPUT_LAGS = 8
_LONGEST_DELAY = 64
_MOST_CELLS = 2_000_000  # of the regression
_FAR_SPANS = 100
_SATURATION = 20  # an actuator's limit may shrink the response to a real pulse by up to this factor


def suspects(values: Array, is_input: bool) -> Mask:
    """The samples of one signal that leave its course abruptly, and come back at once. Empty cells are passed over."""
    filled = np.isfinite(values)
    found = np.zeros(len(values), dtype=bool)
    signal = values[filled]
    if len(signal) > 2 * _WINDOW:
        baseline = _running_median(signal)
        codes = _error_codes(signal, baseline, spans=20 if is_input else 1)
        if codes.any():
            signal = patched(signal, codes)
            baseline = _running_median(signal)
        found[filled] = codes | _spikes(signal, baseline, is_input)
    return found


def patched(values: Array, suspect: Mask) -> Array:
    """The signal with its suspects interpolated over."""
    if not suspect.any():
        return values
    sound = np.flatnonzero(np.isfinite(values) & ~suspect)
    result = values.copy()
    result[suspect] = np.interp(np.flatnonzero(suspect), sound, values[sound])
    return result


def confirmed(raw: Array, clean: Array, breaks: Mask, inputs: int) -> Mask:
    """Which of the cells in which `raw` differs from `clean` are wild. Both are on one grid, with the inputs first."""
    complete = complete_rows(clean)
    suspect = (raw != clean) & complete[:, None]
    wild = np.zeros(raw.shape, dtype=bool)
    if not suspect.any() or inputs == raw.shape[1] or complete.sum() < 4 * _WINDOW:
        return wild
    mean, deviation = clean[complete].mean(axis=0), clean[complete].std(axis=0)
    raw, clean = ((values - mean) / np.where(deviation > 0, deviation, 1) for values in (raw, clean))
    model = _Arx(clean, suspect.any(axis=1), breaks | ~complete | np.append(True, ~complete[:-1]), inputs)

    for column in range(inputs, raw.shape[1]):
        runs, firsts = _runs(suspect[:, column])
        wild[:, column] = _spread(_unexplained(model, column, firsts, raw), runs)
    outputs_patched = np.where(wild, clean, raw)
    for column in range(inputs):
        runs, firsts = _runs(suspect[:, column])
        if len(firsts):
            lengths = np.bincount(runs)[1:]
            area = np.bincount(runs, np.where(suspect[:, column], np.abs(raw - clean)[:, column], 0))[1:]
            sizes = area * np.minimum(model.lags, lengths) / lengths
            wild[:, column] = _spread(_unanswered(model, column, firsts, sizes, outputs_patched), runs)
    _spare_echoes(wild, np.where(wild, clean, raw)[:, :inputs])
    return wild


def _running_median(signal: Array) -> Array:
    return np.asarray(ndimage.median_filter(signal, _WINDOW, mode="mirror"))


def _error_codes(signal: Array, baseline: Array, spans: float) -> Mask:
    """Runs of one value that lies this many spans beyond all the others."""
    codes = np.zeros(len(signal), dtype=bool)
    for extreme in sorted((baseline.min(), baseline.max()), key=lambda value: -abs(value - baseline.mean())):
        rest = baseline[baseline != extreme]
        if len(rest) > 0.75 * len(signal) and 0 < spans * np.ptp(rest) < np.abs(rest - extreme).min():
            codes |= signal == extreme
            baseline = rest
    return codes


def _spikes(signal: Array, baseline: Array, is_input: bool) -> Mask:
    """An input may do anything within its range, so only what lies a whole span beyond that is suspect."""
    sample = signal[:: 1 + len(signal) // 100_000]
    low, high = np.quantile(sample, [_MOST_SUSPECTS, 1 - _MOST_SUSPECTS])
    low, high = min(low, baseline.min()), max(high, baseline.max())
    if is_input and low == high and len(pulses := signal[signal != low]):  # it rests, but for pulses
        typical = np.quantile(pulses, 0.5, method="nearest")
        low, high = min(low, typical), max(high, typical)
    span = high - low
    spikes: Mask = (signal < low - span) | (signal > high + span)
    height = np.abs(signal - baseline)
    if span == 0 or not (spikes.any() if is_input else height.max() > _SMALLEST_SPIKE * span):
        return np.zeros(len(signal), dtype=bool)

    moves = np.abs(np.diff(baseline))
    quantum = np.min(moves, where=moves > 0, initial=span)
    noise = _NOISE_FACTOR * np.median(np.abs(np.diff(signal, 2)))
    habit = 3 * np.quantile(
        np.where(height < span / 4, height, 0), 0.99
    )  # small spikes that keep coming belong to the signal
    floor = float(max(noise, habit, _SMALLEST_SPIKE * span))
    spikes &= height > 3 * quantum
    if not is_input and height.max() > floor:
        spikes |= (height > max(floor, 3 * quantum)) & (2 * height > ndimage.maximum_filter1d(height, _WINDOW))
    if spikes.mean() > _MOST_SUSPECTS:
        return np.zeros(len(signal), dtype=bool)
    # One that turns out to be real counts against its neighbours.
    while spikes.any() and ((isolated := _isolated(signal, spikes, floor)) != spikes).any():
        spikes = isolated
    return spikes


def _isolated(signal: Array, spikes: Mask, floor: float) -> Mask:
    """A real transient has a tail, or neighbours that move nearly as fast."""
    smooth = patched(signal, spikes)
    runs, firsts = _runs(spikes)
    lasts = firsts + np.bincount(runs)[1:] - 1
    peak = np.maximum.reduceat(np.abs(signal - smooth), firsts)
    before = smooth.take(firsts[:, None] + np.arange(-5, 0), mode="clip")
    after = smooth.take(lasts[:, None] + np.arange(1, 6), mode="clip")
    pace = np.abs(np.diff(np.hstack([before, after]))).max(axis=1)
    tail = np.abs(after[:, 0] - np.median(smooth.take(lasts[:, None] + np.arange(-2, 5), mode="clip"), axis=1))
    return _spread((peak > 3 * pace) & (tail < np.maximum(floor, 0.05 * peak)), runs)


def _spread(verdicts: Mask, runs: Indices) -> Mask:
    """From one for each run to one for each cell."""
    return np.asarray(np.append(False, verdicts)[runs])


def _runs(mask: Mask) -> tuple[Indices, Indices]:
    """Each true cell's run, numbered from 1 and with 0 elsewhere; and where each run starts."""
    starts = mask & ~np.append(False, mask[:-1])
    return np.cumsum(starts) * mask, np.flatnonzero(starts)


class _Arx:
    """The outputs from past outputs and inputs, by least squares on rows that no suspect touches."""

    def __init__(self, clean: Array, suspect: Mask, starts: Mask, inputs: int) -> None:
        self.clean, self.inputs = clean, inputs
        rows = np.arange(len(clean))
        self.record_start = np.maximum.accumulate(np.where(starts, rows, 0))
        sound_for = rows - np.maximum.accumulate(np.where(suspect, rows + 1, self.record_start))
        self.lags = _INPUT_LAGS
        while self.lags > 1 and np.count_nonzero(sound_for >= self.lags) < 8 * self.lags * clean.shape[1]:
            self.lags //= 2
        self.sound = sound_for >= self.lags
        taps = [(lag, k) for k in range(inputs) for lag in range(1, self.lags + 1)]
        taps += [(lag, k) for k in range(inputs, clean.shape[1]) for lag in range(1, min(self.lags, _OUTPUT_LAGS) + 1)]
        self._taps = np.array(taps + [(0, k) for k in range(inputs)])
        training = np.flatnonzero(self.sound)
        self.training = training[:: 1 + len(training) * len(self._taps) // _MOST_CELLS]

        regressors, targets = self._regressors(clean, clean, self.training), clean[self.training, inputs:]
        gram = regressors.T @ regressors + 1e-9 * (1 + len(targets)) * np.eye(regressors.shape[1])
        self._weights = np.linalg.solve(gram, regressors.T @ targets)
        # Under feedback the present input reveals the controller, so responses come from the past alone.
        past = regressors[:, :-inputs]
        self._covariance = np.linalg.inv(gram[:-inputs, :-inputs])
        self._past_weights = np.linalg.solve(gram[:-inputs, :-inputs], past.T @ targets)
        self._noise = np.sqrt(
            np.sum((targets - past @ self._past_weights) ** 2, axis=0) / max(1, len(past) - past.shape[1])
        )

    def predict(self, inputs: Array, outputs: Array, rows: Indices) -> Array:
        return self._regressors(inputs, outputs, rows) @ self._weights

    def drift(self, outputs: Array, rows: Indices, counted: Mask | None = None) -> Array:
        """The largest running sum of each output's residuals in the steps after each row, within its record."""
        total = np.zeros((len(rows), outputs.shape[1] - self.inputs))
        largest = total.copy()
        for ahead in range(2 * self.lags):
            later = np.minimum(rows + ahead, len(outputs) - 1)
            usable = (self.record_start[later] <= rows) & (later == rows + ahead) & (counted is None or counted[later])
            predicted = self._regressors(self.clean, outputs, later[usable])[:, : -self.inputs] @ self._past_weights
            total[usable] += outputs[later[usable], self.inputs :] - predicted
            largest = np.maximum(largest, np.abs(total))
        return largest

    def sure_drift(self, column: int) -> Array:
        """The drift that a unit pulse in an input is sure to cause in each output, within 0, 1, 2... steps."""
        own = slice(1 + column * self.lags, 1 + (column + 1) * self.lags)
        variance = np.diag(self._covariance[own, own].cumsum(axis=0).cumsum(axis=1))
        sure = np.abs(self._past_weights[own].cumsum(axis=0)) - 4 * np.outer(np.sqrt(np.abs(variance)), self._noise)
        return np.maximum.accumulate(np.vstack([np.zeros_like(self._noise), sure]), axis=0)

    def _regressors(self, inputs: Array, outputs: Array, rows: Indices) -> Array:
        """Before its record, a signal is taken to have been steady."""
        lags, columns = self._taps.T
        earlier = np.maximum(rows[:, None] - lags, self.record_start[rows, None])
        values = np.where(columns < self.inputs, inputs[earlier, columns], outputs[earlier, columns])
        return np.column_stack([np.ones(len(rows)), values])


def _unexplained(model: _Arx, column: int, rows: Indices, raw: Array) -> Mask:
    """Which suspect spikes of an output were not caused by the inputs."""
    clean, output = model.clean, column - model.inputs
    heights = np.abs(raw[rows, column] - clean[rows, column])
    # With the inputs as logged and as patched, since one of them may be wild as well.
    errors = [np.abs(raw[rows, column] - model.predict(inputs, clean, rows)[:, output]) for inputs in (raw, clean)]
    # A record may start from any state within reach, but a plant with memory would still show it a step later.
    later = np.minimum(rows + 1, len(raw) - 1)
    remembered = np.abs(model.predict(clean, raw, later) - model.predict(clean, clean, later))[:, output]
    span = np.nanmax(clean[:, column]) - np.nanmin(clean[:, column])
    initial_state = (model.record_start[rows] == rows) & (remembered < heights / 4) & (heights < 2 * span)
    return np.asarray((np.min(errors, axis=0) > heights / 2) & ~initial_state)


def _unanswered(model: _Arx, column: int, rows: Indices, sizes: Array, outputs: Array) -> Mask:
    """Which suspect pulses of an input, of these sizes, did not reach the plant."""
    if not len(model.training):
        return np.zeros(len(rows), dtype=bool)
    signal = model.clean[:, column]
    moves = np.abs(np.diff(signal))
    sure = model.sure_drift(column)
    remaining = np.searchsorted(model.record_start, rows, side="right") - 1 - rows
    expected = sizes[:, None] * sure[np.minimum(remaining, model.lags)]
    seen = model.drift(outputs, rows)

    ordinary = model.drift(model.clean, model.training[:: 1 + len(model.training) // 200], model.sound)
    # The value that stands in for the suspect may be off by an ordinary move of the input.
    normal = 1.5 * np.quantile(ordinary, 0.99, axis=0) + 2 * np.nanquantile(moves, 0.9) * sure[-1] + 1e-6
    quiet = (seen <= normal).all(axis=1)
    span = np.nanmax(signal) - np.nanmin(signal)
    # Where the input is noise but for its pulses, its span is no measure of them.
    far = (sizes > _FAR_SPANS * span) & (span > 20 * np.nanmedian(moves))
    return np.asarray(
        (quiet & (far | (expected > 2 * normal).any(axis=1)))
        | (expected > _SATURATION * np.maximum(seen, normal)).any(axis=1)
    )


def _spare_echoes(wild: Mask, inputs: Array) -> None:
    """Clear the outputs' spikes that follow most pulses of an input at one delay, which the model may not have seen."""
    for column in inputs.shape[1] + np.flatnonzero(wild[:, inputs.shape[1] :].any(axis=0)):
        runs, firsts = _runs(wild[:, column])
        for signal in np.nan_to_num(inputs).T:
            baseline = _running_median(signal)
            pulses = _runs(np.abs(signal - baseline) > np.ptp(signal) / 4)[1]
            if not 0 < len(pulses) <= 2 * len(firsts):
                continue
            # A pulse in the same row is a controller's answer to the spike, unless the input does nothing else.
            for delay in range(int(np.ptp(baseline) > 0), _LONGEST_DELAY):
                echoes = np.isin(firsts - delay, pulses)
                if 2 * echoes.sum() >= len(pulses):
                    wild[:, column] &= ~_spread(echoes, runs)
