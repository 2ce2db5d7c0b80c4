"""Linear models by least squares, from which training starts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .dataset import Array, Dataset, Indices
from .model import Model, assemble, kalman_gain
from .networks import NarxWiring, Network, StateSpaceWiring
from .segments import Segments

_MAX_ROWS = 20_000
_STATE_MARGIN = 3.0
_OUT_OF_REACH = 1e6
_MAX_DEAD_TIME = 150
_USUAL_DEAD_TIME = 40


def arx(data: Dataset, pieces: Sequence[slice], order: int, dead_times: Indices) -> Model:
    """Each output from the last `order` outputs, and from `order` + 1 samples of each input after its dead time."""
    y = data.outputs.values
    count = len(data.outputs)
    changes = np.concatenate([np.diff(y[record], axis=0) for record in data.records])
    typical = np.maximum(np.sqrt(np.mean(changes**2, axis=0)), 1e-9)
    taps = _taps(dead_times, order + 1)
    rows = _rows(pieces, order, 0)
    differences = [(y[rows - lag] - y[rows - lag - 1]) / typical for lag in range(order)]
    features = np.hstack([y[rows - 1], *differences[1:], data.delayed_inputs(rows, taps), np.ones((len(rows), 1))])
    bypass = _regress(features, differences[0])

    wiring = NarxWiring(order, typical)
    level = np.eye(count, wiring.states)
    first_state = np.vstack([np.zeros((len(data.inputs), wiring.states)), level])
    # This gain writes the measured output into the delay line. Training softens it where the sensor is noisy.
    gain = level + np.eye(count, wiring.states, count) / typical[:, None]
    output_limits = data.outputs.standardise(data.outputs.limits)
    change_limits = np.outer([-1, 1], _STATE_MARGIN * np.maximum(np.abs(changes).max(axis=0) / typical, 1))
    state_limits = np.hstack([output_limits, *[change_limits] * (order - 1)])
    network = Network(wiring, len(taps), 0, first_state)
    return assemble(network, bypass.ravel(), np.full(bypass.size, np.inf), gain, taps, (state_limits, output_limits))


def subspace(data: Dataset, pieces: Sequence[slice], order: int, dead_times: Indices) -> Model:
    """A state-space model whose states are the combinations of the past that best predict the future."""
    y = data.outputs.values
    taps = _taps(dead_times, 1)
    window = _window(data, pieces)
    rows = _rows(pieces, window, window)

    def past(rows: Indices) -> Array:
        lags = range(1, window + 1)
        return np.hstack([*(y[rows - lag] for lag in lags), *(data.delayed_inputs(rows - lag, taps) for lag in lags)])

    history = past(rows)
    ones = np.ones((len(rows), 1))
    future_inputs = [data.delayed_inputs(rows + lead, taps) for lead in range(window)]
    future_outputs = np.hstack([y[rows + lead] for lead in range(window)])
    predictor = _regress(np.hstack([history, *future_inputs, ones]), future_outputs)[: history.shape[1]]
    directions = np.linalg.svd(history @ predictor, full_matrices=False)[2][:order]
    projection = predictor @ directions.T
    projection /= (history @ projection).std(axis=0) + 1e-12
    states = history @ projection

    features = np.hstack([states, future_inputs[0], ones])
    targets = np.hstack([past(rows + 1) @ projection, y[rows]])
    bypass = _regress(features, targets)
    noise = np.cov((targets - features @ bypass).T) + 1e-12 * np.eye(targets.shape[1])
    transition, readout = bypass[:order, :order].T, bypass[:order, order:].T
    transition /= max(1.0, np.abs(np.linalg.eigvals(transition)).max())
    gain = kalman_gain(transition, readout, noise[:order, :order], noise[order:, order:])
    bypass[:order, :order] = transition.T - np.eye(order)

    first_state = _regress(np.hstack([data.inputs.values[rows], y[rows]]), states)
    network = Network(StateSpaceWiring(order, len(data.outputs)), len(taps), 0, first_state)
    limits = np.outer([-1, 1], np.full(order, _OUT_OF_REACH)), data.outputs.standardise(data.outputs.limits)
    return assemble(network, bypass.ravel(), np.full(bypass.size, np.inf), gain, taps, limits)


def bounded(model: Model, segments: Segments) -> Model:
    """Bring a trained linear state-space model's limits in to a margin around the states that it visits.

    With limits in reach during training, the optimiser would use them as kinks, and the model would not be linear.
    """
    magnitude = np.maximum(np.abs(model.run(segments).states).max(axis=(0, 1)), 1)
    free = model.state_limits[1] == _OUT_OF_REACH
    return replace(model, state_limits=np.where(free, np.outer([-1, 1], _STATE_MARGIN * magnitude), model.state_limits))


def supports(start: object, data: Dataset, pieces: Sequence[slice], order: int) -> bool:
    """Whether there is enough unbroken data for `arx` or `subspace` at this order."""
    window = _window(data, pieces)
    warm_up = order if start is arx else 2 * window
    rows = sum(max(0, piece.stop - piece.start - warm_up) for piece in pieces)
    if start is arx:
        return order == 1 or rows > 4 * order * (len(data.inputs) + len(data.outputs))
    return rows > 8 * order and order <= window * len(data.outputs)


def _window(data: Dataset, pieces: Sequence[slice]) -> int:
    """How far the subspace method looks back and ahead: as far as the amount of data supports."""
    lengths = [piece.stop - piece.start for piece in pieces]
    per_lag = 2 * len(data.inputs) + len(data.outputs)
    return int(np.clip(min(sum(lengths) // (8 * per_lag), max(lengths) // 4), 2, 20))


def find_dead_times(data: Dataset) -> Indices:
    """For each input, the delay at which a low-order ARX model predicts best, if that is clearly better than none."""
    y, order = data.outputs.values, 3
    rows = _rows(data.records, 2 * order, 0)
    own_past = np.hstack([*(y[rows - lag] for lag in range(1, 2 * order + 1)), np.ones((len(rows), 1))])

    def misfit(dead_times: Indices) -> float:
        features = np.hstack([own_past, data.delayed_inputs(rows, _taps(dead_times, order))])
        errors = np.mean((y[rows] - features @ _regress(features, y[rows])) ** 2, axis=0)
        return float(np.log(errors + 1e-12).sum())

    best = np.zeros(len(data.inputs), dtype=np.int64)
    delays = range(min(_MAX_DEAD_TIME, len(data) // 8) + 1)
    threshold = max(0.02, 20 / len(rows))
    for channel in range(len(best)):
        misfits = np.array([misfit(np.where(np.arange(len(best)) == channel, delay, best)) for delay in delays])
        # An input that repeats fits as well a whole period later, so a long delay has to be clearly better.
        misfits[_USUAL_DEAD_TIME + 1 :] += threshold
        if misfits[0] - misfits.min() > threshold:
            best[channel] = misfits.argmin()
    return best


def _taps(dead_times: Indices, count: int) -> Indices:
    return np.array([(delay + lag, channel) for lag in range(count) for channel, delay in enumerate(dead_times)])


def _rows(pieces: Sequence[slice], before: int, after: int) -> Indices:
    rows = np.concatenate([np.arange(piece.start + before, piece.stop - after) for piece in pieces])
    return rows.take(np.linspace(0, len(rows) - 1, min(len(rows), _MAX_ROWS)).astype(np.int64))


def _regress(features: Array, targets: Array) -> Array:
    """Least squares with a slight ridge, so that a smooth input's nearly equal delays get no huge weights."""
    ridge = 1e-7 * len(features) * np.eye(features.shape[1])
    return np.asarray(np.linalg.solve(features.T @ features + ridge, features.T @ targets), dtype=np.float64)
