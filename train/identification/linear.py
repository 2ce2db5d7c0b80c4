"""Linear models by least squares, from which training starts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .dataset import Array, Dataset, Indices
from .model import Model, assemble, kalman_gain
from .networks import NarxWiring, Network, StateSpaceWiring, network_of
from .regression import RIDGE, regress, residual_of, usable_rows
from .segments import Segments

_STATE_MARGIN = 3.0
_OUT_OF_REACH = 1e6
_MAX_DEAD_TIME = 150
_USUAL_DEAD_TIME = 40
_MAX_REGRESSORS = 300


def arx(data: Dataset, pieces: Sequence[slice], order: int, dead_times: Indices) -> Model:
    """Each output from the last `order` outputs, and from `order` + 1 samples of each input after its dead time."""
    y = data.outputs.values
    count = len(data.outputs)
    changes = np.concatenate([np.diff(y[record], axis=0) for record in data.records])
    typical = np.maximum(np.sqrt(np.mean(changes**2, axis=0)), 1e-9)
    taps = _taps(dead_times, order + 1)
    rows = usable_rows(pieces, order, 0)
    differences = [(y[rows - lag] - y[rows - lag - 1]) / typical for lag in range(order)]
    features = np.hstack([y[rows - 1], *differences[1:], data.delayed_inputs(rows, taps), np.ones((len(rows), 1))])
    bypass = regress(features, differences[0])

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


def subspace(data: Dataset, pieces: Sequence[slice], order: int, dead_times: Indices, open_loop: bool = True) -> Model:
    """A state-space model whose states are the combinations of the past that best predict the future."""
    y = data.outputs.values
    taps = _taps(dead_times, 1)
    window = _window(data, pieces)
    rows = usable_rows(pieces, window, window)

    def past(rows: Indices) -> Array:
        lags = range(1, window + 1)
        return np.hstack([*(y[rows - lag] for lag in lags), *(data.delayed_inputs(rows - lag, taps) for lag in lags)])

    history = past(rows)
    ones = np.ones((len(rows), 1))
    future_inputs = [data.delayed_inputs(rows + lead, taps) for lead in range(window if open_loop else 1)]
    future_outputs = np.hstack([y[rows + lead] for lead in range(len(future_inputs))])
    predictor = regress(np.hstack([history, *future_inputs, ones]), future_outputs)[: history.shape[1]]
    if not open_loop:
        # Future inputs would carry future noise, so the one-step predictor is shifted instead (Chiuso's PBSID).
        parts = np.vsplit(predictor, [window * len(data.outputs)])
        shifted = [
            [np.pad(p[k * len(p) // window :], [(0, k * len(p) // window), (0, 0)]) for k in range(window)]
            for p in parts
        ]
        predictor = np.block(shifted)
    directions = np.linalg.svd(history @ predictor, full_matrices=False)[2][:order]
    projection = predictor @ directions.T
    projection /= (history @ projection).std(axis=0) + 1e-12
    states = history @ projection

    features = np.hstack([states, future_inputs[0], ones])
    targets = np.hstack([past(rows + 1) @ projection, y[rows]])
    bypass = regress(features, targets)
    noise = np.cov((targets - features @ bypass).T) + 1e-12 * np.eye(targets.shape[1])
    transition, readout = bypass[:order, :order].T, bypass[:order, order:].T
    if open_loop:
        transition /= max(1.0, np.abs(np.linalg.eigvals(transition)).max())
    gain = kalman_gain(transition, readout, noise[:order, :order], noise[order:, order:])
    bypass[:order, :order] = transition.T - np.eye(order)

    first_state = regress(np.hstack([data.inputs.values[rows], y[rows]]), states)
    network = Network(StateSpaceWiring(order, len(data.outputs)), len(taps), 0, first_state)
    limits = np.outer([-1, 1], np.full(order, _OUT_OF_REACH)), data.outputs.standardise(data.outputs.limits)
    return assemble(network, bypass.ravel(), np.full(bypass.size, np.inf), gain, taps, limits)


def with_integrator(model: Model) -> Model:
    """One more state of a linear model integrates exactly: nothing but the outputs depends on it.

    It is the output's level in a NARX model, and the direction that changes least in a state-space model.
    """
    network = network_of(model)
    size = network.wiring.states
    bypass, gain = network.layers(model.weights).bypass.copy(), model.gain
    spread = network.layers(model.spread[: len(model.weights)]).bypass.copy()
    left = np.flatnonzero(spread[:size, 0])
    if isinstance(network.wiring, NarxWiring):
        state = min(left[left < len(gain)], key=lambda level: np.abs(bypass[level]).sum())
    else:
        state, rotation = left[-1], np.eye(size)
        rotation[np.ix_(left, left)] = np.linalg.svd(bypass[left, :size])[0]
        bypass[:size] = rotation.T @ bypass[:size]
        bypass[:, :size] = bypass[:, :size] @ rotation
        network, gain = replace(network, first_state=network.first_state @ rotation), gain @ rotation
    bypass[state, :size] = spread[state, :size] = 0
    limits = model.state_limits, model.output_limits
    return assemble(network, bypass.ravel(), spread.ravel(), gain, model.taps, limits)


def bounded(model: Model, segments: Segments) -> Model:
    """Bring a trained linear state-space model's limits in to a margin around the states that it visits.

    With limits in reach during training, the optimiser would use them as kinks, and the model would not be linear.
    """
    free = model.state_limits[1] == _OUT_OF_REACH
    visited = model.run(segments).states[segments.primed | segments.scored if segments.runs_free else segments.scored]
    if free.any() and not segments.runs_free:
        # Training has moved the states away from the first guess at them, which a long priming hides.
        rows = segments.rows[segments.scored]
        sample = np.hstack([segments.data.inputs.values[rows], segments.data.outputs.values[rows]])
        model = replace(model, dynamics=replace(network_of(model), first_state=regress(sample, visited)))
    magnitude = np.maximum(np.abs(visited).max(axis=0), 1)
    return replace(model, state_limits=np.where(free, np.outer([-1, 1], _STATE_MARGIN * magnitude), model.state_limits))


def supports(kind: str, data: Dataset, pieces: Sequence[slice], order: int) -> bool:
    """Whether there is enough unbroken data for `arx` or `subspace` at this order."""
    window = _window(data, pieces)
    warm_up = order if kind == "narx" else 2 * window
    rows = sum(max(0, piece.stop - piece.start - warm_up) for piece in pieces)
    if kind == "narx":
        return order == 1 or rows > 4 * order * (len(data.inputs) + len(data.outputs))
    return rows > 8 * order and order <= window * len(data.outputs)


def _window(data: Dataset, pieces: Sequence[slice]) -> int:
    """How far the subspace method looks back and ahead: as far as the amount of data supports."""
    lengths = [piece.stop - piece.start for piece in pieces]
    per_lag = 2 * len(data.inputs) + len(data.outputs)
    return int(np.clip(min(sum(lengths) // (8 * per_lag), max(lengths) // 4, _MAX_REGRESSORS // per_lag), 2, 20))


def find_dead_times(data: Dataset, earliest: Indices) -> Indices:
    """For each input, the delay at which a low-order ARX model predicts best, if clearly better than the earliest."""
    y, order = data.outputs.values, 3
    rows = usable_rows(data.records, 2 * order, 0)
    own_past = np.hstack([*(y[rows - lag] for lag in range(1, 2 * order + 1)), np.ones((len(rows), 1))])
    best = earliest.copy()
    longest = min(_MAX_DEAD_TIME, len(data) // 8)
    threshold = max(0.02, 20 / len(rows))
    for channel, first in enumerate(earliest):
        taps = _taps(best, order)
        others = np.hstack([own_past, data.delayed_inputs(rows, taps[taps[:, 1] != channel])])
        lags = data.delayed_inputs(rows, np.array([(lag, channel) for lag in range(first, longest + order)]))
        left = residual_of(others, np.hstack([lags, y[rows]]))
        # Each delay's fit needs only a few rows and columns of these products.
        products = left.T @ left / len(rows)
        targets = np.arange(lags.shape[1], left.shape[1])
        windows = np.arange(longest - first + 1)[:, None] + np.arange(order)
        cross = products[windows[..., None], targets]
        fitted = np.linalg.solve(products[windows[..., None], windows[:, None]] + RIDGE * np.eye(order), cross)
        errors = products[targets, targets] - np.sum(fitted * (cross + RIDGE * fitted), axis=1)
        misfits = np.log(np.maximum(errors, 0) + 1e-12).sum(axis=1)
        # An input that repeats fits as well a whole period later, so a long delay has to be clearly better.
        misfits[_USUAL_DEAD_TIME + 1 :] += threshold
        if misfits[0] - misfits.min() > threshold:
            best[channel] += misfits.argmin()
    return best


def _taps(dead_times: Indices, count: int) -> Indices:
    return np.array([(delay + lag, channel) for lag in range(count) for channel, delay in enumerate(dead_times)])
