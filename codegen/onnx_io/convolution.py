"""Sliding windows: convolution, as one dense layer in a loop over the positions, and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..builder import functions as fn
from ..builder import value as tt
from ..builder.value import Value
from ..errors import InputError
from ..ir.graph import Array
from ..ir.operations import check_size
from .node import OnnxNode


def convolve(node: OnnxNode) -> Value:
    x = node.value(0)
    kernel = node.constant(1)
    groups = node.get("group", 1)
    order, windows = _windows(node, kernel.shape[2:])
    flat = tt.concatenate([x.reshape(-1), [0.0]])[order]
    # With the channels last, the inputs of one position lie together.
    patches = np.moveaxis(windows, -2, -1).reshape(-1, math.prod(windows.shape[-2:]))

    filters = np.zeros((len(kernel), *kernel.shape[2:], x.shape[1]))
    for rows, channels in zip(*(np.split(np.arange(n), groups) for n in (len(kernel), x.shape[1])), strict=True):
        filters[rows[0] : rows[-1] + 1, ..., channels[0] : channels[-1] + 1] = np.moveaxis(kernel[rows], 1, -1)

    def layer(patch: Value) -> Value:
        return patch @ tt.lift(filters.reshape(len(kernel), -1).T) + node.value(2, 0.0)

    steps = np.unique(np.diff(patches[:, 0]))
    if len(patches) > tt.MAX_UNROLLED_ROWS and len(steps) == 1:
        (rows,) = tt.loop(
            len(patches), lambda iteration, _: ([], [layer(iteration.rows(flat, patches[0], int(steps[0])))])
        )[1]
    else:
        rows = tt.map_rows(layer, flat[patches])
    return _channels_first(rows.reshape(*windows.shape[:-2], -1))


def pool(node: OnnxNode) -> Value:
    if node.get("ceil_mode") or any(node.proto.output[1:]):
        raise InputError("ceil_mode and the output of indices are not supported. Export it without them.")
    order, windows = _windows(node, node.get("kernel_shape"))
    taken = order[windows]
    elements = tt.concatenate([node.value(0).reshape(-1), [0.0]])
    if node.proto.op_type == "MaxPool":  # padding repeats an element that is in the window anyway
        return _channels_first(fn.max(elements[np.where(taken < 0, taken.max(-1, keepdims=True), taken)], -1))
    counts = taken.shape[-1] if node.get("count_include_pad") else (taken >= 0).sum(-1)
    return _channels_first(tt.sum(elements[taken], -1) / tt.lift(counts))


def _channels_first(x: Value) -> Value:
    return x.rearranged(lambda a: np.moveaxis(a, -1, 1))


def _windows(node: OnnxNode, kernel: Sequence[int]) -> tuple[Array, Array]:
    """The input's elements padded with -1 and channels last; and indices into that, as [batch, ..., channel, tap]."""
    x = node.value(0)
    rank = len(kernel)
    strides, dilations = (np.array(node.get(name, [1] * rank)) for name in ("strides", "dilations"))
    extent = (np.array(kernel) - 1) * dilations + 1
    padding = [(0, 0), *_padding(node, np.array(x.shape[2:]), extent, strides), (0, 0)]
    order = np.pad(np.moveaxis(np.arange(x.size).reshape(x.shape), 1, -1), padding, constant_values=-1)
    indices = np.arange(order.size).reshape(order.shape)
    views = np.lib.stride_tricks.sliding_window_view(indices, tuple(extent), axis=tuple(range(1, rank + 1)))
    views = views[tuple(slice(None, None, step) for step in (1, *strides, 1, *dilations))]
    check_size(views.size)
    return order.ravel(), views.reshape(*views.shape[: rank + 2], -1)


def _padding(node: OnnxNode, sizes: Array, extent: Array, strides: Array) -> list[tuple[int, int]]:
    mode = node.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + extent - sizes, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return list(zip(before.tolist(), (total - before).tolist(), strict=True))
    pads = node.get("pads", [0] * 2 * len(sizes))
    return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
