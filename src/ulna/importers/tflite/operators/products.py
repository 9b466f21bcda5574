"""Convolutions and matrix products."""

from __future__ import annotations

import numpy as np

from ulna.errors import UnsupportedError
from ulna.importers.tflite.call import FLOAT, WEIGHTED, Call, operator, reinterpret
from ulna.importers.tflite.operators.windows import SAME, VALID, padded, window_of
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.sizes import Dim, Shape, require_at_least, require_equal
from ulna.ir.types import INT32
from ulna.ops.blocks import conv_transpose
from ulna.ops.compose import (
    cast,
    move_axis,
    reshape,
    transpose,
)
from ulna.ops.products import Conv, FullyConnected, MatMul
from ulna.ops.window import Window


def weights_for(call: Call, x: Tensor, position: int, rank: int | None = None) -> Tensor:
    """The weights that multiply `x`. Old dynamic-range models store signed ones as uint8 with a zero point of 0."""
    weights = call.input(position, rank)
    quantization = weights.quantization
    if x.type.is_float and weights.dtype == np.uint8 and quantization and quantization.zero_point == 0:
        return reinterpret(call.emit, cast(call.emit, call.plain(position), np.int8), quantization)
    return cast(call.emit, weights, x.dtype) if x.type.is_float and weights.type.is_float else weights


def bias_at(call: Call, position: int) -> list[Tensor]:
    """The bias, if there is one. An integer bias counts in the accumulator's steps."""
    return [reshape(call.emit, call.plain(position), [-1])] if call.optional(position) else []


def _convolve(call: Call, x: Tensor, weights: Tensor, groups: int) -> Tensor:
    window = padded(call, window_of(call, weights.shape[1:-1]), call.options.padding, x)
    return call.activated(call.emit.add(Conv(window, groups, call.encoding), x, weights, *bias_at(call, 2)))


@operator("CONV_2D", WEIGHTED, "Conv2D")
def _conv_2d(call: Call) -> Tensor:
    x = call.input(0, rank=4)
    weights = weights_for(call, x, 1, rank=4)
    depth = int(require_at_least(weights.shape[3], 1, "the weights' depth"))
    return _convolve(call, x, weights, 1 if isinstance(x.shape[3], Dim) else max(x.shape[3] // depth, 1))


@operator("DEPTHWISE_CONV_2D", WEIGHTED, "DepthwiseConv2D")
def _depthwise_conv_2d(call: Call) -> Tensor:
    """The multiplier follows from the shapes. As in LiteRT, the option is ignored."""
    x = call.input(0, rank=4)
    weights = weights_for(call, x, 1, rank=4)
    require_equal(weights.shape[0], 1, "the first size of depthwise weights and 1")
    return _convolve(call, x, transpose(call.emit, weights, (3, 1, 2, 0)), int(x.shape[3]))


@operator("CONV_3D", FLOAT, "Conv3D")
def _conv_3d(call: Call) -> Tensor:
    x = call.input(0, rank=5)
    return _convolve(call, x, move_axis(call.emit, weights_for(call, x, 1, rank=5), -1, 0), 1)


def convolve_transposed(call: Call, inputs: list[Tensor], window: Window, padding: int, space: Shape) -> Tensor:
    """The padding is that of the ordinary convolution that would take `space` to the input's size."""
    check(padding in (SAME, VALID), f"the padding mode {padding} is unknown")
    starts = tuple(before for before, _ in (window.same(space) if padding == SAME else window).padding)
    return conv_transpose(call.emit, inputs, window, starts, space, output=call.encoding)


@operator("TRANSPOSE_CONV", WEIGHTED, "TransposeConv")
@operator("CONV_3D_TRANSPOSE", FLOAT, "Conv3D")
def _transpose_conv(call: Call) -> Tensor:
    rank = 4 if call.name == "TRANSPOSE_CONV" else 5
    x = call.input(2, rank)
    weights = weights_for(call, x, 1, rank)
    if rank == 5:
        weights = move_axis(call.emit, weights, 3, 0)
    space = call.sizes(0, "the output shape", 1, count=rank)[1:-1]
    window = window_of(call, weights.shape[1:-1])
    return call.activated(
        convolve_transposed(call, [x, weights, *bias_at(call, 3)], window, call.options.padding, space)
    )


@operator("FULLY_CONNECTED", WEIGHTED, "FullyConnected")
def _fully_connected(call: Call) -> Tensor:
    if call.options.weights_format:
        raise UnsupportedError("shuffled weights are not implemented; convert the model without shuffling")
    if call.options.quant_spec:
        raise UnsupportedError("a quant_spec is not implemented; quantize the model with one of the standard schemes")
    x = call.input(0)
    weights = weights_for(call, x, 1, rank=2)
    if not call.options.keep_num_dims:
        x = reshape(call.emit, x, (-1, weights.shape[1]))
    return call.activated(call.emit.add(FullyConnected(call.encoding), x, weights, *bias_at(call, 2)))


@operator("BATCH_MATMUL", WEIGHTED, "BatchMatMul")
def _batch_matmul(call: Call) -> Tensor:
    emit, a = call.emit, call.input(0)
    b = weights_for(call, a, 1)
    a = move_axis(emit, a, -1, -2) if call.options.adj_x else a
    b = move_axis(emit, b, -1, -2) if call.options.adj_y else b
    if call.dtype == INT32:  # As in LiteRT, these are sums of the stored integers, whatever their zero points.
        return emit.add(MatMul(), reinterpret(emit, a), reinterpret(emit, b))
    return emit.add(MatMul(call.encoding), a, b)
