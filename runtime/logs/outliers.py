"""Wild values: a sensor's error code, or a garbled cell.

A signal's shape alone cannot tell one from a real pulse, so it only names suspects. A linear ARX model of the other
rows then decides: a real input moves the outputs, and a real output was moved by the inputs.
"""

import numpy as np

from .clocks import Array
from .spikes import Runs, patched, running_median, thinned
from .timeline import Indices, Mask, complete_rows

_FEWEST_ROWS = 30
_INPUT_LAGS = 32
_OUTPUT_LAGS = 8
_LONGEST_DELAY = 64
_MOST_CELLS = 2_000_000  # of the regression
_CORRELATED_ROWS = 20_000
_ROUNDS = 4
_NOISE_PEAK = 6  # standard deviations
_SURE = 5  # standard deviations
_FAR_SPANS = 50
_GAIN_DOUBT = 5  # a pulse may meet this many times the gain that the rest of the log shows
_SATURATION = 20  # an actuator's limit may shrink the response to a real pulse by up to this factor


def confirmed(raw: Array, clean: Array, breaks: Mask, inputs: int) -> Mask:
    """Which of the cells in which `raw` differs from `clean` are wild.

    Both are on one grid, with the inputs first. They are overwritten, to spare memory.
    """
    complete = complete_rows(clean)
    suspect = (raw != clean) & complete[:, None]
    wild = np.zeros(raw.shape, dtype=bool, order="F")
    if not suspect.any() or complete.sum() < _FEWEST_ROWS:
        return wild
    sample = clean[thinned(np.flatnonzero(complete))]
    for values in raw, clean:
        values -= sample.mean(axis=0)
        values /= np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0), 1)
    model = _Arx(clean, suspect.any(axis=1), breaks | ~complete | np.append(True, ~complete[:-1]), inputs)

    logged = {column: raw[suspect[:, column], column] for column in range(inputs, raw.shape[1])}
    # A wild value may pass for the cause or the effect of another, so those that are left are judged again.
    for _ in range(_ROUNDS):
        known = np.count_nonzero(wild)
        for column in [*logged, *range(inputs)]:
            if runs := Runs(suspect[:, column] & ~wild[:, column]):
                judge = _unanswered if column < inputs else _unexplained
                cells = runs.where(judge(model, column, runs, raw))
                wild[cells, column], raw[cells, column] = True, clean[cells, column]
        if np.count_nonzero(wild) == known:
            break
    for column, values in logged.items():
        if spikes := Runs(wild[:, column]):
            heights = np.abs(values[wild[suspect[:, column], column]] - clean[spikes.cells, column])
            spans_off = spikes.reduce(np.maximum, heights) / (_span(clean[:, column]) or np.inf)
            wild[:, column] = spikes.where(~_echoes(spikes.firsts, spans_off, raw[:, :inputs]))
    return wild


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
        self.horizons = 2 ** np.arange(self.lags.bit_length())
        taps = [(lag, k) for k in range(inputs) for lag in range(1, self.lags + 1)]
        taps += [(lag, k) for k in range(inputs, clean.shape[1]) for lag in range(1, min(self.lags, _OUTPUT_LAGS) + 1)]
        self._taps = np.array(taps + [(0, k) for k in range(inputs)])
        training = np.flatnonzero(self.sound)
        self.training = training[:: 1 + len(training) * len(self._taps) // _MOST_CELLS]

        regressors, targets = self._regressors(clean, clean, self.training), clean[self.training, inputs:]
        gram = regressors.T @ regressors + 1e-9 * (1 + len(targets)) * np.eye(regressors.shape[1])
        self._gram, self._weights = gram, np.linalg.solve(gram, regressors.T @ targets)
        # Under feedback the present input reveals the controller, so responses come from the past alone.
        past = regressors[:, :-inputs]
        self._covariance = np.linalg.inv(gram[:-inputs, :-inputs])
        self._past_weights = np.linalg.solve(gram[:-inputs, :-inputs], past.T @ targets)
        self.noise = np.sqrt(
            np.sum((targets - past @ self._past_weights) ** 2, axis=0) / max(1, len(past) - past.shape[1])
        )

    def predict(self, inputs: Array, outputs: Array, rows: Indices) -> Array:
        return self._regressors(inputs, outputs, rows) @ self._weights

    def doubt(self, inputs: Array, outputs: Array, rows: Indices) -> Array:
        """What the weights' errors may add to a prediction. Far beyond its data, the model can hit anything."""
        regressors = self._regressors(inputs, outputs, rows)
        leverage = np.sum(regressors * np.linalg.solve(self._gram, regressors.T).T, axis=1)
        return self._margin(leverage)

    def drift(self, outputs: Array, rows: Indices, counted: Mask | None = None) -> Array:
        """The largest running sum of the residuals after a row, in its record: by row, twice the horizon and output."""
        total = np.zeros((len(rows), outputs.shape[1] - self.inputs))
        largest, by_horizon = total.copy(), []
        for ahead in range(2 * self.lags):
            later = np.minimum(rows + ahead, len(outputs) - 1)
            usable = (self.record_start[later] <= rows) & (later == rows + ahead) & (counted is None or counted[later])
            predicted = self._regressors(self.clean, outputs, later[usable])[:, : -self.inputs] @ self._past_weights
            total[usable] += outputs[later[usable], self.inputs :] - predicted
            largest = np.maximum(largest, np.abs(total))
            if ahead + 1 in 2 * self.horizons:
                by_horizon.append(largest)
        return np.stack(by_horizon, axis=1)

    def sure_drift(self, column: int) -> Array:
        """The drift that a unit pulse in an input is sure to cause in each output, within 0, 1, 2... steps."""
        own = slice(1 + column * self.lags, 1 + (column + 1) * self.lags)
        variance = np.diag(self._covariance[own, own].cumsum(axis=0).cumsum(axis=1))
        sure = np.abs(self._past_weights[own].cumsum(axis=0)) - self._margin(variance)
        return np.maximum.accumulate(np.vstack([np.zeros_like(self.noise), sure]), axis=0)

    def _margin(self, leverage: Array) -> Array:
        return np.outer(np.sqrt(np.abs(leverage)), _SURE * self.noise)

    def _regressors(self, inputs: Array, outputs: Array, rows: Indices) -> Array:
        """Before its record, a signal is taken to have been steady."""
        lags, columns = self._taps.T
        earlier = np.maximum(rows[:, None] - lags, self.record_start[rows, None])
        values = np.where(columns < self.inputs, inputs[earlier, columns], outputs[earlier, columns])
        return np.column_stack([np.ones(len(rows)), values])


def _unexplained(model: _Arx, column: int, spikes: Runs, raw: Array) -> Mask:
    """Which suspect spikes of an output were not caused by the inputs."""
    clean, output, rows = model.clean, column - model.inputs, spikes.firsts
    heights = np.abs(raw[rows, column] - clean[rows, column])
    # With the past as logged and as patched, since some of it may be wild as well.
    errors = [
        np.abs(raw[rows, column] - model.predict(*past, rows)[:, output]) + model.doubt(*past, rows)[:, output]
        for past in ((raw, raw), (raw, clean))
    ]
    errors.append(np.abs(raw[rows, column] - model.predict(clean, clean, rows)[:, output]))
    errors[0][model.record_start[rows] == rows] = np.inf  # there, the spike is its own past
    # A record may start from any state within reach, but a plant with memory would still show it a step later.
    later = np.minimum(rows + 1, len(raw) - 1)
    remembered = np.abs(model.predict(clean, raw, later) - model.predict(clean, clean, later))[:, output]
    span = _span(clean[:, column])
    initial_state = (model.record_start[rows] == rows) & (remembered < heights / 4) & (heights < 2 * span)
    return np.asarray(
        (np.min(errors, axis=0) > np.maximum(heights / 2, _NOISE_PEAK * model.noise[output])) & ~initial_state
    )


def _unanswered(model: _Arx, column: int, pulses: Runs, raw: Array) -> Mask:
    """Which suspect pulses of an input did not reach the plant."""
    if not len(model.training):
        return np.zeros(len(pulses), dtype=bool)
    signal, rows = model.clean[:, column], pulses.firsts
    heights = np.abs(raw[pulses.cells, column] - signal[pulses.cells])
    sizes = pulses.reduce(np.add, heights) * np.minimum(model.lags / pulses.lengths, 1)
    moves = np.abs(thinned(np.diff(signal)))
    sure = model.sure_drift(column)
    remaining = np.searchsorted(model.record_start, rows, side="right") - 1 - rows
    expected = sizes[:, None, None] * sure[np.minimum(remaining[:, None], model.horizons)]
    seen = model.drift(raw, rows)

    ordinary = model.drift(model.clean, model.training[:: 1 + len(model.training) // 200], model.sound)
    # The value that stands in for the suspect may be off by an ordinary move of the input.
    normal = 1.5 * np.quantile(ordinary, 0.99, axis=0) + 2 * np.nanquantile(moves, 0.9) * sure[model.horizons] + 1e-6
    quiet = (seen <= normal).all(axis=2)
    # A fast plant answers at once, before the errors of a linear model have added up.
    missed = (quiet & (expected > seen + normal).any(axis=2)).any(axis=1)
    span = _span(signal)
    # Where the input is noise but for its pulses, its span is no measure of them.
    is_excited = span > 20 * np.nanmedian(moves) or _drives(signal, model.clean[:, model.inputs :])
    far = (sizes > _FAR_SPANS * span) & is_excited
    # So far out, a real pulse would dwarf the model's ordinary errors.
    least = np.maximum(expected[:, -1] * span / 4, sizes[:, None] * normal[-1] / _SATURATION)
    far &= (seen[:, -1] * span <= least).all(axis=1)
    faint = (expected > _SATURATION * np.maximum(seen, normal))[:, -1].any(axis=1)
    return np.asarray(far | (quiet[:, -1] & missed) | faint)


def _drives(signal: Array, outputs: Array) -> bool:
    """Whether the input's moves show plainly in those of an output, after any dead time."""
    moves = np.nan_to_num(np.diff(np.column_stack([signal[:_CORRELATED_ROWS], outputs[:_CORRELATED_ROWS]]), axis=0))
    spectra = np.fft.rfft(moves / np.maximum(np.linalg.norm(moves, axis=0), 1e-12), 2 * len(moves), axis=0)
    correlation = np.fft.irfft(spectra[:, 1:] * spectra[:, :1].conj(), axis=0)[: len(moves) // 4]
    return bool(np.abs(correlation).max() > max(0.2, 5 / np.sqrt(len(moves))))


def _echoes(rows: Indices, spans_off: Array, inputs: Array) -> Mask:
    """Which spikes of an output follow most pulses of an input at one delay, which the model may not have seen."""
    found = np.zeros(len(rows), dtype=bool)
    for signal in inputs.T:
        signal = patched(signal, np.isnan(signal))
        baseline = running_median(signal)
        pulses = Runs(np.abs(signal - baseline) > np.ptp(signal) / 4)
        if not 0 < len(pulses) <= 2 * len(rows):
            continue
        # The input's other moves show the plant's gain, so a spike far beyond that follows a pulse by chance.
        in_scale = spans_off * np.ptp(baseline) <= _GAIN_DOUBT * np.ptp(signal)
        # A pulse in the same row is a controller's answer to the spike, unless the input does nothing else.
        delays = range(int(np.ptp(baseline) > 0), _LONGEST_DELAY)
        echoes = max((in_scale & np.isin(rows - delay, pulses.firsts) for delay in delays), key=np.sum)
        if 2 * echoes.sum() >= len(pulses):
            found |= echoes
    return found


def _span(signal: Array) -> float:
    return float(np.nanmax(signal) - np.nanmin(signal))
