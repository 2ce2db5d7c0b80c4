"""The loops in time of a tanh layer beside a linear bypass, compiled by numba. The search spends most of its time here.

A step's features are the state, the delayed inputs and a one. Its result is features @ bypass + activations @ readout,
and the wiring makes the proposed state and the output of that: state @ carry + result @ spread.
"""

import numpy as np

from .dataset import Array, Indices
from .jit import compiled, inlined
from .segments import Mask


@inlined
def _activate(values: Array, hidden: Array) -> None:
    """`values` holds the features, and then room for the activations."""
    features, units = hidden.shape
    for unit in range(units):
        total = 0.0
        for feature in range(features):
            total += values[feature] * hidden[feature, unit]
        values[features + unit] = 1 - 2 / (np.exp(2 * total) + 1)  # several times faster than tanh


@compiled
def run_network(
    hidden: Array,
    joined: Array,
    gain: Array,
    limits: Array,
    inputs: Array,
    measured: Array,
    primed: Mask,
    states: Array,
    unclipped: Array,
) -> None:
    """Fills `unclipped`, and `states` from its first row on. The arrays are indexed by time and then by segment.

    joined: from the features and the activations to the proposed state and the output.
    """
    length, batch, width = unclipped.shape
    size, taps = states.shape[2], inputs.shape[2]
    values = np.ones(len(joined))
    for time in range(length):
        for segment in range(batch):
            for k in range(size):
                values[k] = states[time, segment, k]
            for k in range(taps):
                values[size + k] = inputs[time, segment, k]
            _activate(values, hidden)
            for k in range(width):
                total = 0.0
                for j in range(len(values)):
                    total += values[j] * joined[j, k]
                unclipped[time, segment, k] = total
            if primed[time, segment]:
                for j in range(width - size):
                    innovation = measured[time, segment, j] - unclipped[time, segment, size + j]
                    for k in range(size):
                        unclipped[time, segment, k] += innovation * gain[j, k]
            for k in range(size):
                states[time + 1, segment, k] = min(max(unclipped[time, segment, k], limits[0, k]), limits[1, k])


@compiled
def differentiate_network(
    layers: tuple[Array, Array, Array],
    wiring: tuple[Array, Array],
    gain: Array,
    columns: Indices,
    states: Array,
    inputs: Array,
    innovations: Array,
    primed: Mask,
    passed: Mask,
    slots: Indices,
    jacobian: Array,
) -> None:
    """Fills jacobian[slots[time, segment]], [output, column], wherever the slot is not negative.

    columns: of each parameter. Those that are held fixed share the one past the last, which is dropped.
    passed: whether each state and output is within its limits.
    """
    (bypass, hidden, readout), (carry, spread) = layers, wiring
    (features, results), units, (size, width) = bypass.shape, len(readout), carry.shape
    count = jacobian.shape[2]
    first_hidden = bypass.size
    first_readout = first_hidden + hidden.size
    first_gain = first_readout + readout.size
    values = np.ones(features + units)
    by_unit = np.empty(units)
    of_result = np.empty((results, count + 1))
    for segment in range(slots.shape[1]):
        before, after = np.zeros((width, count + 1)), np.zeros((width, count + 1))
        for time in range(len(slots)):
            for k in range(size):
                values[k] = states[time, segment, k]
            for k in range(inputs.shape[2]):
                values[size + k] = inputs[time, segment, k]
            _activate(values, hidden)
            for r in range(results):
                for column in range(count):
                    of_result[r, column] = 0.0
                for feature in range(features):
                    of_result[r, columns[feature * results + r]] = values[feature]
                for unit in range(units):
                    activation = values[features + unit]
                    of_result[r, columns[first_readout + unit * results + r]] = activation
                    by_unit[unit] = readout[unit, r] * (1 - activation * activation)
                for feature in range(features):
                    for unit in range(units):
                        of_result[r, columns[first_hidden + feature * units + unit]] = by_unit[unit] * values[feature]
                for k in range(size):
                    slope = bypass[k, r]
                    for unit in range(units):
                        slope += by_unit[unit] * hidden[k, unit]
                    _add(of_result, r, slope, before, k)
            for k in range(width):
                for column in range(count):
                    after[k, column] = 0.0
                for j in range(size):
                    _add(after, k, carry[j, k], before, j)
                for r in range(results):
                    _add(after, k, spread[r, k], of_result, r)
            if primed[time, segment]:
                for j in range(width - size):
                    for k in range(size):
                        _add(after, k, -gain[j, k], after, size + j)
                        after[k, columns[first_gain + j * size + k]] += innovations[time, segment, j]
            for k in range(width):
                if not passed[time, segment, k]:
                    after[k] = 0.0
            slot = slots[time, segment]
            if slot >= 0:
                for j in range(width - size):
                    for column in range(count):
                        jacobian[slot, j, column] = after[size + j, column]
            before, after = after, before


@inlined
def _add(target: Array, row: int, factor: float, source: Array, source_row: int) -> None:
    if factor != 0:
        for column in range(target.shape[1] - 1):
            target[row, column] += factor * source[source_row, column]
