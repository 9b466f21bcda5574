"""Convolutions and matrix products. They share one arithmetic, in one of four forms.

| Input | Weights | Bias | Result |
| --- | --- | --- | --- |
| float | the same float, or quantized | the same float | float |
| quantized | quantized | plain integers, quantized, or float32 | quantized, as `output` says |
| quantized | quantized | likewise | float32, without an `output` |
| plain integers | plain integers | plain integers | int32 or, from wider inputs, their type; it wraps around |

A quantized result is `round(float32(sum) * multiplier + offset)`. A bias of plain integers is part of the exact
sum. Any other bias is the offset.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ulna.ir.op import Op, Types, check
from ulna.ir.quantization import Encoding, centred, dequantize, scales_of
from ulna.ir.sizes import Shape, Size, product, require_equal
from ulna.ir.types import FLOAT32, INT32, TensorType, encoded
from ulna.ops.elementwise import broadcast_shapes
from ulna.ops.window import Windowed


def multipliers(x: TensorType, weights: TensorType, output: Encoding | None) -> NDArray[np.float32]:
    """`(input_scale * weight_scale) / output_scale`: one number, or one for each output channel."""
    assert x.quantization and weights.quantization
    with np.errstate(all="ignore"):
        scales = scales_of(x.quantization) * scales_of(weights.quantization)
        return np.asarray(scales / output.scale if output else scales)


def is_in_sum(bias: TensorType) -> bool:
    return bias.dtype.kind in "iu" and bias.quantization is None


def offsets(bias: NDArray, bias_type: TensorType, output: Encoding | None) -> NDArray[np.float32]:
    """A bias that has its own scale, counted in steps of the output's."""
    real: NDArray = bias.astype(np.float64)
    if bias_type.quantization:
        real = centred(bias, bias_type.quantization) * scales_of(bias_type.quantization).astype(np.float64)
    with np.errstate(all="ignore"):
        return (real / float(output.scale) if output else real).astype(np.float32)


def _result(shape: Shape, types: Types, output: Encoding | None, channel_axis: int = 0) -> TensorType:
    x, weights, *bias = types
    check(not x.is_per_axis, "the input must have one scale")
    check(not weights.quantization or weights.quantization.axis in (None, channel_axis), "scales must be per output")
    check(not output or (x.quantization and output.quantization.axis is None), "{} gives no such quantized output", x)
    plain: np.dtype
    if x.quantization:
        check(weights.quantization, "a quantized input needs quantized weights, not {}", weights)
        check(max(x.dtype.itemsize, weights.dtype.itemsize) <= 2, "quantized operands have at most 16 bits")
        bias_fits, plain = all(b.dtype.kind in "iu" or b.dtype == FLOAT32 for b in bias), FLOAT32
    elif x.is_float:
        check(weights.dtype == x.dtype or weights.quantization, "{} cannot be the weights for {}", weights, x)
        bias_fits, plain = all(b.dtype == x.dtype for b in bias), x.dtype
    else:
        check(is_in_sum(x) and is_in_sum(weights), "{} cannot be the weights for {}", weights, x)
        bias_fits, plain = all(map(is_in_sum, bias)), x.dtype if x.dtype.itemsize >= 4 else INT32
    check(len(bias) <= 1, "it takes at most three inputs")
    if bias:
        check(bias_fits and bias[0].rank == 1, "{} cannot be the bias for {}", bias[0], x)
        require_equal(bias[0].shape[0], shape[-1], "the counts of biases and output channels")
    return encoded(shape, output, plain)


def _evaluate(
    contract: Callable[[NDArray, NDArray], NDArray], types: Types, inputs: tuple[NDArray, ...], output: Encoding | None
) -> NDArray:
    x, weights, *bias = inputs
    x_type, weight_type = types[:2]
    if x_type.is_float:
        working = np.promote_types(x.dtype, np.float32)
        real = dequantize(weights, weight_type.quantization) if weight_type.quantization else weights
        sums = contract(x.astype(working, copy=False), real.astype(working, copy=False))
        return (sums + bias[0] if bias else sums).astype(x.dtype, copy=False)
    x, weights = centred(x, x_type.quantization), centred(weights, weight_type.quantization)
    # float64 holds these sums exactly, and NumPy multiplies it far faster than integers.
    exact_in_float = x_type.dtype.itemsize + weight_type.dtype.itemsize <= 3
    sums = contract(x.astype(float), weights.astype(float)).astype(np.int64) if exact_in_float else contract(x, weights)
    if bias and is_in_sum(types[2]):
        sums = sums + bias.pop().astype(np.int64)
    if not x_type.quantization:
        return sums.astype(x_type.dtype if x_type.dtype.itemsize >= 4 else INT32)
    steps = sums.astype(np.float32) * multipliers(x_type, weight_type, output)
    if bias:
        steps = steps + offsets(bias[0], types[2], output)
    return output.store(steps) if output else steps


@dataclass(frozen=True)
class Conv(Windowed):
    """Convolves [batch, *space, channels] with weights [outputs, *kernel, channels / groups], and adds a bias.

    It is depthwise when `groups` equals the channels.
    """

    groups: int = 1
    output: Encoding | None = None

    def infer(self, x: TensorType, weights: TensorType, *bias: TensorType) -> TensorType:
        check(x.rank == weights.rank >= 3, "{} cannot be the weights for {}", weights, x)
        check(weights.shape[1:-1] == self.window.kernel, "{} does not have a {} kernel", weights, self.window.kernel)
        outputs = weights.shape[0]
        is_even = self.groups == 1 or (self.groups > 1 and int(outputs) % self.groups == 0)
        check(is_even, "{} outputs do not form {} groups", outputs, self.groups)
        require_equal(x.shape[-1], weights.shape[-1] * self.groups, "the channels of the input and the weights")
        shape = (x.shape[0], *self.window.output_space(x.shape[1:-1]), outputs)
        return _result(shape, (x, weights, *bias), self.output)

    def evaluate(self, types: Types, *inputs: NDArray) -> NDArray:
        return _evaluate(self._contract, types, inputs, self.output)

    def _contract(self, x: NDArray, weights: NDArray) -> NDArray:
        outputs, depth = weights.shape[0], weights.shape[-1]
        pixels = (x.shape[0], *map(int, self.window.output_space(x.shape[1:-1])))
        count, width = int(product(pixels)), outputs // self.groups
        sums = np.zeros((count, self.groups, width), x.dtype)
        for tap, seen in self.window.taps(x, 0):
            rows = seen.reshape(count, self.groups, depth)
            columns = np.moveaxis(weights, 0, -2)[tap].reshape(self.groups, width, depth)
            if depth == 1:
                sums += rows * columns[..., 0]
            else:
                sums += (rows.transpose(1, 0, 2) @ columns.transpose(0, 2, 1)).transpose(1, 0, 2)
        return sums.reshape(*pixels, outputs)

    def multiply_adds(self, inputs: Types, outputs: Types) -> Size:
        return outputs[0].size * product(inputs[1].shape[1:])


@dataclass(frozen=True)
class FullyConnected(Op):
    """Multiplies [..., channels] by weights [outputs, channels], and adds a bias."""

    output: Encoding | None = None

    def infer(self, x: TensorType, weights: TensorType, *bias: TensorType) -> TensorType:
        check(x.rank >= 1 and weights.rank == 2, "{} cannot be the weights for {}", weights, x)
        require_equal(x.shape[-1], weights.shape[1], "the channels of the input and the weights")
        return _result((*x.shape[:-1], weights.shape[0]), (x, weights, *bias), self.output)

    def evaluate(self, types: Types, *inputs: NDArray) -> NDArray:
        return _evaluate(lambda x, weights: np.asarray(x @ weights.T), types, inputs, self.output)

    def multiply_adds(self, inputs: Types, outputs: Types) -> Size:
        return outputs[0].size * inputs[1].shape[1]


@dataclass(frozen=True)
class MatMul(Op):
    """Multiplies [..., rows, depth] by [..., depth, columns]. The leading axes broadcast."""

    output: Encoding | None = None

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        check(a.rank >= 2 and b.rank >= 2, "{} and {} are not both matrices", a, b)
        require_equal(a.shape[-1], b.shape[-2], "the inner sizes of {} and {}", list(a.shape), list(b.shape))
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return _result(shape, (a, b), self.output, channel_axis=b.rank - 1)

    def evaluate(self, types: Types, *inputs: NDArray) -> NDArray:
        return _evaluate(np.matmul, types, inputs, self.output)

    def multiply_adds(self, inputs: Types, outputs: Types) -> Size:
        return outputs[0].size * inputs[0].shape[-1]
