"""Convolution, as one dense layer in a loop over the positions."""

from __future__ import annotations

import numpy as np

from .. import builder as tt
from ..builder import Value
from .node import OnnxNode


def convolve(node: OnnxNode) -> Value:
    x, kernel, groups = node.value(0), node.constant(1), node.get("group", 1)
    rank = x.ndim - 2
    strides, dilations = (np.array(node.get(name, [1] * rank)) for name in ("strides", "dilations"))
    reach = (np.array(kernel.shape[2:]) - 1) * dilations + 1
    padding = _padding(node, np.array(x.shape[2:]), reach, strides)

    # With the channels last, the inputs of one position lie together.
    def arrange(arrays: list[np.ndarray]) -> np.ndarray:
        return np.pad(np.moveaxis(arrays[0], 1, -1), [(0, 0), *padding, (0, 0)], constant_values=arrays[1])

    padded = tt.combined(arrange, [x, 0.0])
    numbers = np.arange(padded.size).reshape(padded.shape)
    views = np.lib.stride_tricks.sliding_window_view(numbers, tuple(reach), axis=tuple(range(1, rank + 1)))
    views = views[
        (slice(None), *(slice(None, None, s) for s in strides), slice(None), *(slice(None, None, d) for d in dilations))
    ]
    patches = np.moveaxis(views, rank + 1, -1).reshape(-1, np.prod(views.shape[rank + 1 :]))

    filters = np.zeros((len(kernel), *kernel.shape[2:], x.shape[1]))
    for rows, channels in zip(*(np.split(np.arange(n), groups) for n in (len(kernel), x.shape[1])), strict=True):
        filters[rows[0] : rows[-1] + 1, ..., channels[0] : channels[-1] + 1] = np.moveaxis(kernel[rows], 1, -1)

    def layer(patch: Value) -> Value:
        return patch @ filters.reshape(len(kernel), -1).T + node.value(2, 0.0)

    flat, steps = padded.reshape(-1), np.unique(np.diff(patches[:, 0]))
    if len(patches) > tt.MOST_UNROLLED_ROWS and len(steps) == 1:
        (rows,) = tt.loop(len(patches), lambda turn, _: ([], [layer(turn.rows(flat, patches[0], int(steps[0])))]))[1]
    else:
        rows = tt.map_rows(layer, flat[patches])
    return rows.reshape(*views.shape[: rank + 1], -1).rearranged(lambda a: np.moveaxis(a, -1, 1))


def _padding(node: OnnxNode, sizes: np.ndarray, reach: np.ndarray, strides: np.ndarray) -> list[tuple[int, int]]:
    mode = node.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + reach - sizes, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return list(zip(before.tolist(), (total - before).tolist(), strict=True))
    pads = node.get("pads", [0] * 2 * len(sizes))
    return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
