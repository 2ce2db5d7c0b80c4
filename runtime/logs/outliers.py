"""Wild values: a sensor's error code, or a garbled cell.

A signal's shape alone cannot tell one from a real pulse, so it only names suspects. A linear ARX model of the other
rows then decides: a real input moves the outputs, and a real output was moved by the inputs.
"""

import numpy as np

from .clocks import Array
from .spikes import Runs, running_median, thinned
from .timeline import Indices, Mask, complete_rows

_FEWEST_ROWS = 30
_INPUT_LAGS = 32
_OUTPUT_LAGS = 8
_LONGEST_DELAY = 64
_MOST_CELLS = 2_000_000  # of the regression
_FAR_SPANS = 100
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

    for column in range(inputs, raw.shape[1]):
        if runs := Runs(suspect[:, column]):
            wild[:, column] = runs.where(_unexplained(model, column, runs.firsts, raw))
    np.copyto(raw, clean, where=wild)
    for column in range(inputs):
        if runs := Runs(suspect[:, column]):
            heights = np.abs(raw[runs.cells, column] - clean[runs.cells, column])
            areas = runs.reduce(np.add, heights) * np.minimum(model.lags / runs.lengths, 1)
            wild[:, column] = runs.where(_unanswered(model, column, runs.firsts, areas, raw))
    np.copyto(raw, clean, where=wild)
    _spare_echoes(wild, raw[:, :inputs])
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
    moves = np.abs(thinned(np.diff(signal)))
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
    columns = [column for column in range(inputs.shape[1], wild.shape[1]) if wild[:, column].any()]
    if not columns:
        return
    for signal in map(np.nan_to_num, inputs.T):
        baseline = running_median(signal)
        pulses = Runs(np.abs(signal - baseline) > np.ptp(signal) / 4)
        # A pulse in the same row is a controller's answer to the spike, unless the input does nothing else.
        delays = range(int(np.ptp(baseline) > 0), _LONGEST_DELAY)
        for column in columns:
            spikes = Runs(wild[:, column])
            if 0 < len(pulses) <= 2 * len(spikes):
                echoes = max((np.isin(spikes.firsts - delay, pulses.firsts) for delay in delays), key=np.sum)
                if 2 * echoes.sum() >= len(pulses):
                    wild[:, column] = spikes.where(~echoes)
