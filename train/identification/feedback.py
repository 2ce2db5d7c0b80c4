"""Whether a log's inputs answered its outputs, and whether an output can have answered an input within its own row."""

import numpy as np
from scipy.signal import lfilter
from scipy.stats import chi2

from .dataset import Array, Dataset, Indices
from .regression import RIDGE, regress, residual_of, usable_rows
from .segments import Mask

_MAX_LAGS = 8
_MAX_INPUT_LAGS = 64
_MEAN_GAINS = (1 / 10, 1 / 40)
_FALSE_ALARM = 1e-5
_LEAST_SHARE = 0.01  # of an input's unforeseen variance
_KURTOSIS = 3.0  # of a Gaussian
_JUMP = 2.5  # standard deviations
_RESOLUTION = 1e-3  # of an input's deviation
_CLEAR = 4.0  # standard errors


def feedback_shares(data: Dataset) -> Array:
    """For each input, the share of what its past does not foretell that the outputs' past does (Granger's test).

    It is zero unless it is beyond chance.
    """
    rows, of_inputs, of_outputs = _pasts(data)
    both = np.hstack([of_inputs, of_outputs])
    products = both.T @ both + RIDGE * len(rows) * np.eye(both.shape[1])

    def share(target: Array, kept: Mask) -> tuple[float, Array]:
        # Few rows are left out, so taking them off the products is far cheaper than a new regression.
        left_out = both[~kept]
        normal, moments = products - left_out.T @ left_out, (kept * target) @ both
        without, residual = (
            target - both[:, :count] @ np.linalg.solve(normal[:count, :count], moments[:count])
            for count in (of_inputs.shape[1], both.shape[1])
        )
        ratio = (np.mean(residual[kept] ** 2) + _RESOLUTION**2) / (np.mean(without[kept] ** 2) + _RESOLUTION**2)
        # A few steps by hand are a few observations, however many rows lie between them.
        squares = without[kept] ** 2
        observations = min(kept.sum(), _KURTOSIS * squares.sum() ** 2 / (squares @ squares + 1e-300))
        evidence = -(observations - both.shape[1]) * np.log(ratio)
        clear = evidence > chi2.isf(_FALSE_ALARM, of_outputs.shape[1]) and 1 - ratio > _LEAST_SHARE
        return (float(1 - ratio) if clear else 0.0), residual

    shares = []
    for target in data.inputs.values[rows].T:
        # A saturated actuator answers nothing, and would pass for an input that its own past foretells.
        inside = (target > target.min()) & (target < target.max())
        inside |= inside.sum() < 4 * both.shape[1]
        kept = inside
        overall, residual = between_jumps, _ = share(target, kept)
        # The steps of a set point or a dither drown a controller's small moves, which show in the rows between them.
        for _ in range(4):
            kept = inside & (np.abs(residual) <= _JUMP * np.sqrt(np.mean(residual[kept] ** 2)))
            between_jumps, residual = share(target, kept)
        shares.append(max(overall, between_jumps))
    return np.array(shares)


def earliest_delays(data: Dataset) -> Indices:
    """For each input under feedback, 0 if it acts on the outputs of its own row, and otherwise 1.

    Where a row's command is computed from that row's measurement, the two move together too, and a model that used
    this would learn the controller. That link is told by its sign, which opposes the plant's next response, and by
    its absence when the command jumps.
    """
    rows, of_inputs, of_outputs = _pasts(data)
    past = np.hstack([of_inputs, of_outputs])
    moves = residual_of(past, data.inputs.values[rows])
    now, later = (residual_of(past, data.outputs.values[rows + lead]) for lead in (0, 1))
    delays = []
    for move in moves.T:
        slope = move @ now / (move @ move + 1e-30)
        in_jumps = move**3 @ now / (np.sum(move**4) + 1e-30)
        clear = np.abs(slope) * np.linalg.norm(move) > _CLEAR * now.std(axis=0)
        # A measurement's surprise lasts into the next row by itself, so the response is what the move adds to that.
        response = regress(np.column_stack([move, now]), later)[0]
        acts = clear & (slope * in_jumps > 0.7 * slope**2) & (slope * response > 0)
        delays.append(int(not acts.any()))
    return np.array(delays)


def _pasts(data: Dataset) -> tuple[Indices, Array, Array]:
    """Rows, and for each the inputs' past with a one, and the outputs' past."""
    lags = int(np.clip(len(data) // (20 * (len(data.inputs) + len(data.outputs))), 2, _MAX_LAGS))
    # The outputs remember inputs of long ago. Those foretell an input of a narrow band, with no feedback at all.
    usual = len(data) // len(data.records)
    input_lags = int(np.clip(min(len(data) // (60 * len(data.inputs)), usual // 4), lags, _MAX_INPUT_LAGS))
    rows = usable_rows(data.records, input_lags, 1)

    def past(values: Array, lags: int) -> list[Array]:
        means = [lfilter([gain], [1, gain - 1], values, axis=0)[rows - 1] for gain in _MEAN_GAINS]
        return [*(values[rows - lag] for lag in range(1, lags + 1)), *means]

    of_inputs = np.hstack([*past(data.inputs.values, input_lags), np.ones((len(rows), 1))])
    return rows, of_inputs, np.hstack(past(data.outputs.values, lags))
