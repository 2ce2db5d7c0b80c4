"""The ONNX operations that compute, in terms of the builder."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..builder import functions as fn
from ..builder import value as tt
from ..builder.value import Value
from ..errors import InputError
from ..ir.entries import LARGEST_MAGNITUDE
from .convolution import convolve, pool
from .node import OnnxNode
from .recurrent import recurrent

Converter = Callable[[OnnxNode], Value | Sequence[Value]]


def _unary(function: Callable[..., Value], **defaults: float) -> Converter:
    return lambda node: function(node.value(0), *(node.get(name, default) for name, default in defaults.items()))


def _binary(function: Callable[[Value, Value], Value]) -> Converter:
    def convert(node: OnnxNode) -> Value:
        a, b = node.value(0), node.value(1)
        if node.get("broadcast") and node.get("axis") is not None:  # before opset 7
            b = b.reshape(*b.shape, *[1] * (a.ndim - b.ndim - node.get("axis") % a.ndim))
        return function(a, b)

    return convert


def _variadic(function: Callable[[Value, Value], Value]) -> Callable[[OnnxNode], Value]:
    return lambda node: functools.reduce(function, map(node.value, range(len(node.inputs))))


def _reduction(function: Callable[[Value, Any, bool], Value]) -> Converter:
    def convert(node: OnnxNode) -> Value:
        axes = [int(axis) for axis in np.ravel(node.setting("axes", 1, []))]
        return function(
            node.value(0), axes or ([] if node.get("noop_with_empty_axes") else None), node.get("keepdims", 1)
        )

    return convert


def _arg_extreme(sign: float) -> Converter:
    def convert(node: OnnxNode) -> Value:
        x = node.value(0) * sign
        axis = int(node.get("axis", 0))
        if node.get("select_last_index"):
            position = x.shape[axis] - 1 - fn.argmax(x.rearranged(lambda a: np.flip(a, axis)), axis)
        else:
            position = fn.argmax(x, axis)
        return position.rearranged(lambda a: np.expand_dims(a, axis)) if node.get("keepdims", 1) else position

    return convert


def _normalised_exponential(function: Callable[[Value, int], Value]) -> Converter:
    def convert(node: OnnxNode) -> Value:
        x = node.value(0)
        if node.opset >= 13:
            return function(x, node.get("axis", -1))
        return function(x.reshape(math.prod(x.shape[: node.get("axis", 1)]), -1), 1).reshape(*x.shape)

    return convert


def _gemm(node: OnnxNode) -> Value:
    a, b = node.value(0), node.value(1)
    if b.ndim != 2:
        raise InputError(f"its second input is shaped {list(b.shape)}, and must be a matrix. Export the model again.")
    a = a.rearranged(lambda m: m.swapaxes(-1, -2)) if node.get("transA") and a.ndim > 1 else a
    product = a @ (b.transpose() if node.get("transB") else b)
    return product * float(node.get("alpha", 1.0)) + node.value(2, 0.0) * float(node.get("beta", 1.0))


def _power(node: OnnxNode) -> Value:
    base, exponent = node.value(0), node.inputs[1]
    if isinstance(exponent, Value):
        return fn.exp(exponent * fn.log(base))
    exponents = node.constant(1)
    result = tt.broadcast_to(0.0, np.broadcast_shapes(base.shape, exponents.shape))
    for each in np.unique(exponents):
        result = tt.where(exponents == each, tt.where(exponents == each, base, 1.0) ** float(each), result)
    return result


def _clip(node: OnnxNode) -> Value:
    x = node.value(0)
    for name, index, bound in ("min", 1, tt.maximum), ("max", 2, tt.minimum):
        limit = node.get(name, node.given(index))
        if isinstance(limit, Value) or (limit is not None and abs(float(np.ravel(limit)[0])) < LARGEST_MAGNITUDE):
            x = bound(x, limit)
    return x


def _prelu(node: OnnxNode) -> Value:
    x, slope = node.value(0), node.value(1)
    return fn.leaky_relu(x, _by_channel(slope, x) if node.opset < 7 and slope.ndim == 1 and x.ndim > 1 else slope)


def _gelu(node: OnnxNode) -> Value:
    x = node.value(0)
    if node.get("approximate", "none") == "none":
        return fn.gelu(x)
    return x * fn.sigmoid(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)))


def _hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return fn.clip(x * alpha + beta, 0.0, 1.0)


def _by_channel(values: Value, x: Value) -> Value:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _epsilon(node: OnnxNode) -> float:
    return float(node.get("epsilon", 1e-5))


def _batch_normalization(node: OnnxNode) -> Value:
    if node.get("training_mode") or any(node.proto.output[1:]) or not node.get("spatial", 1):
        raise InputError("it is in training mode. Export the model in evaluation mode.")
    x = node.value(0)
    scale, shift, mean, variance = (_by_channel(node.value(k), x) for k in range(1, 5))
    gain = scale * (variance + _epsilon(node)) ** -0.5
    return (x - mean) * gain + shift


def _instance_normalization(node: OnnxNode) -> Value:
    x = node.value(0)
    scale, shift = (_by_channel(node.value(k), x) for k in (1, 2))
    return fn.standardize(x, range(2, x.ndim), _epsilon(node)) * scale + shift


def _cumulative_sum(node: OnnxNode) -> Value:
    x = node.value(0)
    axis = int(np.ravel(node.constant(1))[0])
    earlier = np.tri(x.shape[axis], k=-node.get("exclusive", 0))
    sums = x.rearranged(lambda a: a.swapaxes(axis, -1)) @ tt.lift(earlier if node.get("reverse") else earlier.T)
    return sums.rearranged(lambda a: a.swapaxes(axis, -1))


def _trailing_axes(node: OnnxNode) -> list[int]:
    return list(range(node.value(0).ndim))[node.get("axis", -1) :]


def _layer_normalization(node: OnnxNode) -> list[Value]:
    x = node.value(0)
    axes = _trailing_axes(node)
    epsilon = _epsilon(node)
    mean = fn.mean(x, axes, keepdims=True)
    inverse_deviation = (fn.mean((x - mean) ** 2, axes, keepdims=True) + epsilon) ** -0.5
    return [fn.standardize(x, axes, epsilon) * node.value(1) + node.value(2, 0.0), mean, inverse_deviation]


def _rms_normalization(node: OnnxNode) -> Value:
    x = node.value(0)
    return x * (fn.mean(x * x, _trailing_axes(node), keepdims=True) + _epsilon(node)) ** -0.5 * node.value(1)


def _dropout(node: OnnxNode) -> list[Value]:
    if np.any(node.constant(2, False)) and np.any(node.constant(1, 0.5)):
        raise InputError("it drops values at random. Export the model in evaluation mode.")
    return [node.value(0), tt.lift(np.ones(node.value(0).shape))]


def _linear_regressor(node: OnnxNode) -> Value:
    if node.get("post_transform", "NONE") != "NONE":
        raise InputError("its post_transform is not supported. Export that step as an operation of its own.")
    weights = np.reshape(node.get("coefficients"), (node.get("targets", 1), -1))
    return node.value(0) @ tt.lift(weights.T) + tt.lift(node.get("intercepts", 0.0))


def _over_space(function: Callable[[Value, Any, bool], Value]) -> Converter:
    return lambda node: function(node.value(0), range(2, node.value(0).ndim), True)


CONVERTERS: dict[str, Converter] = {
    "Abs": _unary(abs),
    "Acos": _unary(fn.arccos),
    "Add": _binary(operator.add),
    "And": _binary(tt.minimum),
    "ArgMax": _arg_extreme(1.0),
    "ArgMin": _arg_extreme(-1.0),
    "Asin": _unary(fn.arcsin),
    "Atan": _unary(fn.arctan),
    "Atanh": _unary(lambda x: fn.log((1.0 + x) / (1.0 - x)) / 2),
    "AveragePool": pool,
    "BatchNormalization": _batch_normalization,
    "Celu": _unary(lambda x, alpha: fn.elu(x / alpha) * alpha, alpha=1.0),
    "Clip": _clip,
    "Conv": convolve,
    "Cos": _unary(fn.cos),
    "Cosh": _unary(lambda x: (fn.exp(x) + fn.exp(-x)) / 2),
    "CumSum": _cumulative_sum,
    "Div": _binary(operator.truediv),
    "Dropout": _dropout,
    "Elu": _unary(fn.elu, alpha=1.0),
    "Equal": _binary(operator.eq),
    "Erf": _unary(fn.erf),
    "Exp": _unary(fn.exp),
    "GRU": recurrent,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": _over_space(fn.mean),
    "GlobalMaxPool": _over_space(fn.max),
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "HardSigmoid": _unary(_hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _unary(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "InstanceNormalization": _instance_normalization,
    "IsNaN": _unary(lambda x: x * 0.0),  # a model that could make one is refused
    "LSTM": recurrent,
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": _unary(fn.leaky_relu, alpha=0.01),
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "LinearRegressor": _linear_regressor,
    "Log": _unary(fn.log),
    "LogSoftmax": _normalised_exponential(fn.log_softmax),
    "MatMul": _binary(tt.matmul),
    "Max": _variadic(tt.maximum),
    "MaxPool": pool,
    "Mean": lambda node: _variadic(operator.add)(node) / len(node.inputs),
    "Min": _variadic(tt.minimum),
    "Mish": _unary(lambda x: x * fn.tanh(fn.softplus(x))),
    "Mul": _binary(operator.mul),
    "Neg": _unary(operator.neg),
    "Not": _unary(lambda x: 1.0 - x),
    "Or": _binary(tt.maximum),
    "PRelu": _prelu,
    "Pow": _power,
    "RMSNormalization": _rms_normalization,
    "RNN": recurrent,
    "Reciprocal": _unary(lambda x: x**-1),
    "ReduceL1": _reduction(lambda x, *how: tt.sum(abs(x), *how)),
    "ReduceL2": _reduction(lambda x, *how: fn.sqrt(tt.sum(x * x, *how))),
    "ReduceLogSumExp": _reduction(fn.logsumexp),
    "ReduceMax": _reduction(fn.max),
    "ReduceMean": _reduction(fn.mean),
    "ReduceMin": _reduction(fn.min),
    "ReduceProd": _reduction(fn.prod),
    "ReduceSum": _reduction(tt.sum),
    "ReduceSumSquare": _reduction(lambda x, *how: tt.sum(x * x, *how)),
    "Relu": _unary(fn.relu),
    "Scaler": lambda node: (node.value(0) - node.get("offset", 0.0)) * node.get("scale", 1.0),
    "Selu": _unary(
        lambda x, alpha, gamma: fn.elu(x, alpha) * gamma, alpha=1.6732631921768188, gamma=1.0507010221481323
    ),
    "Sigmoid": _unary(fn.sigmoid),
    "Sign": _unary(fn.sign),
    "Sin": _unary(fn.sin),
    "Sinh": _unary(lambda x: (fn.exp(x) - fn.exp(-x)) / 2),
    "Softmax": _normalised_exponential(fn.softmax),
    "Softplus": _unary(fn.softplus),
    "Softsign": _unary(lambda x: x / (abs(x) + 1.0)),
    "Sqrt": _unary(fn.sqrt),
    "Sub": _binary(operator.sub),
    "Sum": _variadic(operator.add),
    "Swish": _unary(lambda x, alpha: x * fn.sigmoid(x * alpha), alpha=1.0),
    "Tan": _unary(fn.tan),
    "Tanh": _unary(fn.tanh),
    "ThresholdedRelu": _unary(lambda x, alpha: tt.where(x > alpha, x, 0.0), alpha=1.0),
    "Where": lambda node: tt.where(node.value(0), node.value(1), node.value(2)),
    "Xor": _binary(operator.ne),
}
