"""Convolutions, matrix products, pooling, resizing, normalization and reductions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ulna.errors import UnsupportedError
from ulna.importers.tflite.call import FLOAT, NUMBER, PLAIN, REAL, Call, binary, operator, reinterpret, unary
from ulna.ir.graph import Tensor
from ulna.ir.limits import check_type
from ulna.ir.op import check, check_axis
from ulna.ir.quantization import Quantization, zero_points_of
from ulna.ir.sizes import Dim, Shape, fixed, is_fixed, require_at_least, require_equal
from ulna.ir.types import INT32
from ulna.ops.blocks import conv_transpose
from ulna.ops.compose import (
    cast,
    move_axis,
    pad,
    reduce,
    requantize,
    reshape,
    reverse,
    slice_axis,
    squeeze_axes,
    transpose,
)
from ulna.ops.pooling import AveragePool, MaxPool
from ulna.ops.products import Conv, FullyConnected, MatMul
from ulna.ops.reduction import Accumulate, ArgReduce, Normalize, Softmax
from ulna.ops.resize import Resize
from ulna.ops.signal import Fft
from ulna.ops.window import Window

SAME, VALID = 0, 1  # the schema's Padding
WEIGHTED = "float, dynamic range, quantized"

_REDUCTIONS: dict[str, tuple[str, Any]] = {
    "MEAN": (NUMBER, "mean"),
    "REDUCE_ALL": ("bool", "min"),
    "REDUCE_ANY": ("bool", "max"),
    "REDUCE_MAX": (NUMBER, "max"),
    "REDUCE_MIN": (NUMBER, "min"),
    "REDUCE_PROD": (NUMBER, "prod"),
    "SUM": (NUMBER, "sum"),
}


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


def _window(call: Call, kernel: Shape) -> Window:
    """The unpadded window that the options describe."""
    axes = "dhw"[-len(kernel) :]
    strides = tuple(getattr(call.options, f"stride_{axis}") for axis in axes)
    return Window.valid(fixed(kernel), strides, tuple(getattr(call.options, f"dilation_{axis}", 1) for axis in axes))


def padded(call: Call, window: Window, padding: int, x: Tensor) -> Window:
    check(padding in (SAME, VALID), f"the padding mode {padding} is unknown")
    if padding == VALID:
        return window
    window = window.same(x.shape[1:-1])
    space = [size + before + after for size, (before, after) in zip(x.shape[1:], window.padding)]
    check_type(call.emit.limits, x.type.with_shape([x.shape[0], *space, x.shape[-1]]))
    return window


def _convolve(call: Call, x: Tensor, weights: Tensor, groups: int) -> Tensor:
    window = padded(call, _window(call, weights.shape[1:-1]), call.options.padding, x)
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
    window = _window(call, weights.shape[1:-1])
    return call.activated(
        convolve_transposed(call, [x, weights, *bias_at(call, 3)], window, call.options.padding, space)
    )


@operator("FULLY_CONNECTED", WEIGHTED, "FullyConnected")
def _fully_connected(call: Call) -> Tensor:
    if call.options.weights_format:
        raise UnsupportedError("shuffled weights are not implemented; convert the model without shuffling")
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
    if call.dtype == INT32:  # The sums are given as they are.
        return emit.add(MatMul(), _centred(call, a), _centred(call, b))
    return emit.add(MatMul(call.encoding), a, b)


def _centred(call: Call, x: Tensor) -> Tensor:
    zero_points = call.emit.constant(zero_points_of(x.quantization, x.rank), INT32)
    return binary(call.emit, "subtract", cast(call.emit, reinterpret(call.emit, x), INT32), zero_points)


def pool(call: Call, x: Tensor, window: Window, padding: int, is_average: bool) -> Tensor:
    space = x.shape[1:-1]
    if padding == SAME and is_fixed(space):
        # Once every window covers a whole axis, a wider one sees nothing more.
        kernel = tuple(min(taps, 2 * size + 1) for taps, size in zip(window.kernel, fixed(space)))
        window = replace(window, kernel=kernel)
    window = padded(call, window, padding, x)
    if not is_average:
        y = call.emit.add(MaxPool(window), x)
        return requantize(call.emit, y, call.encoding) if x.quantization else y
    if x.dtype.kind in "iu" and not x.quantization:
        x = reinterpret(call.emit, x, Quantization(1.0))
        return reinterpret(call.emit, call.emit.add(AveragePool(window, output=x.type.encoding(call.rounding)), x))
    return call.emit.add(AveragePool(window, output=call.encoding), x)


@operator("AVERAGE_POOL_2D", REAL, "Pool2D")
@operator("MAX_POOL_2D", REAL, "Pool2D")
def _pool_2d(call: Call) -> Tensor:
    window = _window(call, (call.options.filter_h, call.options.filter_w))
    is_average = call.name == "AVERAGE_POOL_2D"
    return call.activated(pool(call, call.input(0, rank=4), window, call.options.padding, is_average))


@operator("L2_POOL_2D", FLOAT, "Pool2D")
def _l2_pool_2d(call: Call) -> Tensor:
    window = _window(call, (call.options.filter_h, call.options.filter_w))
    squares = unary(call.emit, "square", call.input(0, rank=4))
    return call.activated(unary(call.emit, "sqrt", pool(call, squares, window, call.options.padding, True)))


@operator("RESIZE_BILINEAR", REAL, "ResizeBilinear")
@operator("RESIZE_NEAREST_NEIGHBOR", NUMBER, "ResizeNearestNeighbor")
def _resize(call: Call) -> Tensor:
    x, (height, width) = call.input(0, rank=4), call.sizes(1, "the new size", 1, count=2)
    corners, centres = call.options.align_corners, call.options.half_pixel_centers
    check(not (corners and centres), "align_corners and half_pixel_centers exclude each other")
    how: Any
    if call.name == "RESIZE_NEAREST_NEIGHBOR":
        how = (
            ("round_prefer_ceil", "align_corners")
            if corners
            else ("floor", "tf_half_pixel" if centres else "asymmetric")
        )
        return call.emit.add(Resize((height, width), *how), x)
    how = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    op = Resize((height, width), "linear", how, rounding=call.rounding)
    if x.dtype.kind in "iu" and not x.quantization:
        return reinterpret(call.emit, call.emit.add(op, reinterpret(call.emit, x, Quantization(1.0))))
    return call.emit.add(op, x)


@operator("SOFTMAX", REAL, "Softmax")
def _softmax(call: Call) -> Tensor:
    x = call.input(0)
    return call.emit.add(Softmax(x.rank - 1, call.options.beta, output=call.encoding), x)


@operator("LOG_SOFTMAX", REAL)
def _log_softmax(call: Call) -> Tensor:
    x = call.input(0)
    return call.emit.add(Softmax(x.rank - 1, log=True, output=call.encoding), x)


@operator("L2_NORMALIZATION", REAL, "L2Norm")
def _l2_normalization(call: Call) -> Tensor:
    return call.activated(call.emit.add(Normalize("l2", 1e-6, call.encoding), call.input(0)))


@operator("LOCAL_RESPONSE_NORMALIZATION", FLOAT, "LocalResponseNormalization")
def _local_response_normalization(call: Call) -> Tensor:
    """The sums over neighbouring channels are a pooling, with the channels as its one spatial axis."""
    emit, options, x = call.emit, call.options, call.input(0, rank=4)
    check(x.type.is_float and options.radius >= 0, f"{x.type} cannot be normalized over a radius of {options.radius}")
    radius = min(options.radius, int(x.shape[3]))
    margins, taps = ((radius, radius),), 2 * radius + 1
    squares = reshape(emit, unary(emit, "square", x), (-1, 1, x.shape[3], 1))
    window = Window((1, taps), (1, 1), (1, 1), ((0, 0), *margins))
    means = reshape(emit, emit.add(AveragePool(window, window.padding), squares), x.shape)
    base = binary(emit, "add", binary(emit, "multiply", means, options.alpha * taps), options.bias)
    return binary(emit, "multiply", x, binary(emit, "power", base, -options.beta))


def _reduce(call: Call) -> Tensor:
    x, axes, kind = call.input(0), call.integers(1, "the axes"), _REDUCTIONS[call.name][1]
    if not x.rank or not axes:
        return x
    return reduce(call.emit, x, kind, axes, call.options.keep_dims, call.encoding if x.quantization else None)


for _name, (_types, _) in _REDUCTIONS.items():
    operator(_name, _types, "Reducer")(_reduce)


@operator("ARG_MAX", NUMBER + ", bool")
@operator("ARG_MIN", NUMBER + ", bool")
def _arg_reduce(call: Call) -> Tensor:
    x = call.input(0)
    axis = check_axis(call.integer(1, "the axis"), x.rank)
    op = ArgReduce("max" if call.name == "ARG_MAX" else "min", axis, call.dtype)
    return squeeze_axes(call.emit, call.emit.add(op, x), [axis])


@operator("CUMSUM", PLAIN, "Cumsum")
def _cumsum(call: Call) -> Tensor:
    emit, x = call.emit, call.input(0)
    axis = check_axis(call.integer(1, "the axis"), x.rank)
    flipped = [axis] if call.options.reverse else []
    sums = emit.add(Accumulate("sum", axis), reverse(emit, x, flipped))
    if call.options.exclusive:
        shifted = pad(emit, sums, [(int(other == axis), 0) for other in range(x.rank)])
        sums = slice_axis(emit, shifted, axis, 0, x.shape[axis])
    return reverse(emit, sums, flipped)


@operator("RFFT2D", FLOAT)
def _rfft2d(call: Call) -> Tensor:
    x, (height, width) = call.input(0), call.sizes(1, "the transform's lengths", 1, count=2)
    rows = call.emit.add(Fft(x.rank - 1, width, one_sided=True), x)
    return rows if x.shape[-2:-1] == (1,) and height == 1 else call.emit.add(Fft(x.rank - 2, height), rows)
