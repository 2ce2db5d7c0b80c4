"""Runs a lowered program with chosen weights, and measures what its learned layers are given."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..ir.graph import Array
from ..lir import blob
from ..lir.interpreter import Exact
from ..lir.statements import Lowered, Product, Status

SWING = 4.0  # over the root of a row's length: a change that every learned layer's bounds allow


class Run(NamedTuple):
    """Each array has a row for each call of each lane."""

    outputs: Array
    saturated: Array
    sources: dict[Product, Array]  # the codes that each learned layer multiplied by its weights


class Features(NamedTuple):
    """A layer's sums are its weights times its features, which are [source, 1] @ matrix. The last feature is one."""

    product: Product
    matrix: Array

    def of(self, run: Run) -> Array:
        source = run.sources[self.product]
        return np.asarray(np.column_stack([source, np.ones(len(source))]) @ self.matrix)


class _Recorder(Exact):
    def reset(self) -> None:
        self.sources: dict[Product, Array] = {}
        super().reset()

    def _multiply(self, product: Product) -> Array:
        if product.weights.kind == "banked":
            self.sources[product] = self._read(product.source).astype(np.float64)
        return super()._multiply(product)

    def working_copy(self, product: Product) -> Array:
        """The matrix that takes [source, 1] to the product's sums."""
        term_scale = 2.0**-32 if product.weights.dtype == "int32" else 1.0
        return np.vstack([self._weights(product)[0].astype(np.float64) * term_scale, self._read(product.bias.whole)])


class Probe:
    """`inputs` are physical, shaped [calls, lanes, inputs]. Weights are reals, as a flat array for each layer."""

    def __init__(self, lowered: Lowered, inputs: Array) -> None:
        self.lowered, self.transfer, self._exact = lowered, blob.transfer_of(lowered), _Recorder(lowered)
        self.initial_members = blob.unpack(self.transfer, self._exact.call("save")[0][0])
        self.factory = self.weights_in(self.initial_members)
        # The number in a layer's name depends on which other layers learn.
        self.names = [re.sub(r"^weights \d+ of ", "", b.signal) for b in self.transfer.members[: len(self.factory)]]
        self._codes = [self._exact.call("encode", rows)[0] for rows in inputs]
        self.factory_run = self.run(self.factory)
        self.features = cache(self._features)

    def weights_in(self, members: Sequence[Array]) -> list[Array]:
        return [words.astype(np.float64) * scale for words, scale in zip(members, self.transfer.scales, strict=False)]

    def run(self, weights: Sequence[Array]) -> Run:
        self._restore(weights)
        outputs, saturated, sources = [], [], []
        for codes in self._codes:
            results, status = self._exact.call("step", codes)
            outputs.append(self._exact.call("decode", results)[0])
            saturated.append(status & Status.SATURATED.value != 0)
            sources.append({p: np.resize(x, (len(codes), x.shape[1])) for p, x in self._exact.sources.items()})
        stacked = {p: np.vstack([call[p] for call in sources]) for p in sources[0]}
        return Run(np.vstack(outputs).astype(np.float64), np.hstack(saturated), stacked)

    def moved(self, layer: int, positions: Array | slice | int, change: float) -> list[Array]:
        """The factory weights, with some of one layer's changed."""
        weights = [values.copy() for values in self.factory]
        weights[layer][positions] += change
        return weights

    def _restore(self, weights: Sequence[Array]) -> None:
        members = list(self.initial_members)
        for k, (values, scale) in enumerate(zip(weights, self.transfer.scales, strict=True)):
            real = members[k].dtype == np.float32
            members[k] = (values if real else np.rint(values / scale)).astype(members[k].dtype)
        self._exact.reset()
        self._exact.call("restore", blob.pack(self.transfer, members)[None])

    def _response(self, product: Product, layer: int, positions: Array | slice, change: float) -> Array:
        """The Jacobian of a product's working copy with respect to some of a layer's weights."""
        copies = []
        for sign in 1, -1:
            self._restore(self.moved(layer, positions, sign * change))
            copies.append(self._exact.working_copy(product))
        return np.asarray((copies[0] - copies[1]) / (2 * change))

    def _features(self, layer: int) -> Features | None:
        """None if `step` does not use the layer as a matrix."""
        size = self.factory[layer].size
        for product in self.factory_run.sources:
            width = product.source.size + 1
            change = SWING / np.sqrt(width)
            if size == width * product.bias.size and self._response(product, layer, slice(None), change).any():
                jacobians = [self._response(product, layer, slice(j, None, width), change) for j in range(width)]
                row_scales = jacobians[-1][-1]
                return Features(
                    product, np.column_stack([s @ row_scales for s in jacobians]) / (row_scales @ row_scales)
                )
        return None
