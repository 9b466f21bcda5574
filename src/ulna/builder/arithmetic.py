"""The builder's calls that compute, spelled in the vocabulary. `Builder` documents their arguments."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ulna.builder.arguments import (
    axis_of,
    channels_last,
    constant,
    element_type,
    encoding,
    in_layout,
    integers,
    one_of,
    operand,
    sizes,
    window,
)
from ulna.builder.network import Replay
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.quantization import Encoding, Quantization, scales_of, zero_points_of
from ulna.ir.sizes import Dim, Size, larger, product
from ulna.ops import blocks, compose
from ulna.ops.conversion import Dequantize, Quantize, Reinterpret
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.elementwise import BINARY, Binary, Select, Unary
from ulna.ops.pooling import AveragePool, MaxPool
from ulna.ops.products import Conv, FullyConnected, MatMul
from ulna.ops.reduction import ArgReduce, Normalize, Softmax
from ulna.ops.resize import Resize

# These names are public, so a function that joins the vocabulary does not join them by itself.
UNARY_NAMES = (
    *("abs", "negate", "sign", "square", "floor", "ceil", "round", "reciprocal", "sqrt", "rsqrt", "not", "is_nan"),
    *("exp", "expm1", "log", "log1p", "erf", "clamp", "logistic", "softplus", "gelu", "gelu_tanh", "hard_swish"),
    *("hard_sigmoid", "leaky_relu", "elu", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"),
    *("asinh", "acosh", "atanh"),
)
BINARY_NAMES = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "floor_mod", "fmod", "power", "minimum", "maximum"),
    *("squared_difference", "prelu", "atan2", "and", "or", "xor", "shift_left", "shift_right", "equal", "not_equal"),
    *("less", "less_equal", "greater", "greater_equal"),
)


def _weights(replay: Replay, weights: Any, x: Tensor) -> Tensor:
    if isinstance(weights, Tensor):
        return weights
    check(not x.quantization, f"the input is {x.type}, so pass the weights as constant(array, quantization)")
    return constant(replay, weights, None, x.dtype if x.type.is_float else None)


def _bias(replay: Replay, bias: Any, x: Tensor, weights: Tensor) -> list[Tensor]:
    """A bias on the scale of the products joins their exact sum, as it does in a model from a file."""
    if bias is None:
        return []
    tensor = operand(replay, bias, x if x.type.is_float else None)
    if x.quantization and weights.quantization and (own := tensor.quantization) and not zero_points_of(own).any():
        usual = scales_of(x.quantization) * scales_of(weights.quantization)
        if np.allclose(scales_of(own), usual, rtol=1e-6, atol=0):
            return [replay.add(Reinterpret(None), tensor)]
    return [tensor]


def _product_encoding(replay: Replay, x: Tensor, output: Quantization | None, dtype: Any) -> Encoding | None:
    if output is None and dtype is not None:
        check(x.quantization and np.dtype(dtype) == np.float32, "without an output, dtype can only ask for float32")
        return None
    return encoding(replay, x, output, dtype)


def fully_connected(replay: Replay, x: Tensor, weights: Any, bias: Any, transposed: bool, *result: Any) -> Tensor:
    matrix = _weights(replay, weights, x)
    check(matrix.rank == 2, f"the weights must be a matrix, not {matrix.type}")
    matrix = matrix if transposed else compose.transpose(replay, matrix, (1, 0))
    if x.rank > 2 and x.shape[-1] != matrix.shape[1]:
        x = compose.reshape(replay, x, (x.shape[0], product(x.shape[1:])))
    if x.rank and matrix.shape[0] == x.shape[-1] != matrix.shape[1]:
        check(False, f"the weights' axes are the other way round for {x.type}; pass transposed={not transposed}")
    op = FullyConnected(_product_encoding(replay, x, *result))
    return replay.add(op, x, matrix, *_bias(replay, bias, x, matrix))


def matmul(replay: Replay, a: Any, b: Any, *result: Any) -> Tensor:
    left = a if isinstance(a, Tensor) else _weights(replay, a, b)
    return replay.add(MatMul(_product_encoding(replay, left, *result)), left, _weights(replay, b, left))


def _check_kernel(kernel: Tensor, x: Tensor, groups: int) -> None:
    """Each framework orders a kernel's axes in its own way, so the message spells out this one."""
    fits = kernel.rank == x.rank >= 1 and (isinstance(x.shape[-1], Dim) or kernel.shape[-1] * groups == x.shape[-1])
    wanted = f"[outputs, *kernel, channels / groups], for {x.shape[-1] if x.rank else 0} channels in {groups} group(s)"
    check(fits, f"the weights must be {wanted}, not {kernel.type}")


def conv(
    replay: Replay, x: Tensor, weights: Any, bias: Any, geometry: tuple, groups: int | None, layout: str, *result: Any
) -> Tensor:
    """Without `groups` it is depthwise, and the weights are [*kernel, outputs]."""
    x = channels_last(replay, x, layout)
    kernel = _weights(replay, weights, x)
    if groups is None:
        check(kernel.rank == x.rank - 1, f"the weights must be [*kernel, outputs], not {kernel.type}")
        kernel = compose.expand_axes(replay, compose.move_axis(replay, kernel, -1, 0), [-1])
    (count,) = integers(x.shape[-1:] if groups is None else groups, 1, "groups")
    _check_kernel(kernel, x, count)
    op = Conv(window(x, kernel.shape[1:-1], *geometry), count, _product_encoding(replay, x, *result))
    return in_layout(replay, replay.add(op, x, kernel, *_bias(replay, bias, x, kernel)), layout)


def conv_transpose(
    replay: Replay, x: Tensor, weights: Any, bias: Any, geometry: tuple, groups: int, layout: str, *result: Any
) -> Tensor:
    x = channels_last(replay, x, layout)
    kernel = _weights(replay, weights, x)
    (count,) = integers(groups, 1, "groups")
    _check_kernel(kernel, x, count)
    stride, dilation, padding, output_padding = geometry
    is_same = isinstance(padding, str) and padding == "same"
    taps = window(x, kernel.shape[1:-1], stride, dilation, "valid" if is_same else padding)
    starts: list[Size] = []
    space: list[Size] = []
    extras = integers(output_padding, x.rank - 2, "output_padding")
    for size, span, step, (before, after), extra in zip(x.shape[1:], taps.spans, taps.strides, taps.padding, extras):
        starts.append(larger(span - step, 0) // 2 if is_same else before)
        space.append(extra + (size * step if is_same else (size - 1) * step + span - before - after))
    inputs, output = [x, kernel, *_bias(replay, bias, x, kernel)], _product_encoding(replay, x, *result)
    y = blocks.conv_transpose(replay, inputs, taps, tuple(starts), tuple(space), count, output)
    return in_layout(replay, y, layout)


def max_pool(replay: Replay, x: Tensor, kernel: Any, stride: Any, padding: Any, layout: str) -> Tensor:
    x = channels_last(replay, x, layout)
    taps = window(x, kernel, kernel if stride is None else stride, 1, padding)
    return in_layout(replay, replay.add(MaxPool(taps), x), layout)


def average_pool(
    replay: Replay, x: Tensor, kernel: Any, stride: Any, padding: Any, count_padding: bool, layout: str, output: Any
) -> Tensor:
    x = channels_last(replay, x, layout)
    taps = window(x, kernel, kernel if stride is None else stride, 1, padding)
    op = AveragePool(taps, taps.padding if count_padding else (), encoding(replay, x, output or x.quantization))
    return in_layout(replay, replay.add(op, x), layout)


def resize(replay: Replay, x: Tensor, size: Any, method: str, coordinates: str, layout: str) -> Tensor:
    one_of(coordinates, ("half_pixel", "align_corners", "asymmetric"), "coordinates")
    height, width = sizes(size)
    kind: Any = one_of(method, ("linear", "nearest"), "method")
    if method == "nearest":
        kind = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    op = Resize((height, width), kind, coordinates, rounding=replay.request.rounding)  # type: ignore[arg-type]
    return in_layout(replay, replay.add(op, channels_last(replay, x, layout)), layout)


def unary(replay: Replay, function: str, x: Tensor, parameters: tuple, output: Quantization | None) -> Tensor:
    one_of(function, UNARY_NAMES, "the function")
    kept = x.quantization if function == "clamp" else None
    return replay.add(Unary(function, tuple(map(float, parameters)), encoding(replay, x, output or kept)), x)


def binary(replay: Replay, function: str, a: Any, b: Any, output: Quantization | None) -> Tensor:
    gives_bool = BINARY[one_of(function, BINARY_NAMES, "the function")].gives_bool
    left, right = operand(replay, a, b), operand(replay, b, a)
    stored = None if gives_bool and not output else encoding(replay, left if left is a else right, output)
    return replay.add(Binary(function, stored), left, right)


def where(replay: Replay, condition: Any, a: Any, b: Any) -> Tensor:
    left, right = operand(replay, a, b), operand(replay, b, a)
    stored = (left if left is a else right).type.encoding(replay.request.rounding)
    branches = (compose.requantize(replay, tensor, stored) for tensor in (left, right))
    return replay.add(Select(), operand(replay, condition), *branches)


def reduce(replay: Replay, kind: Any, x: Tensor, axes: Any, keepdims: bool, output: Quantization | None) -> Tensor:
    one_of(kind, ("sum", "mean", "prod", "min", "max"), "the kind")
    stored = encoding(replay, x, output or (None if kind in ("sum", "prod") else x.quantization))
    return compose.reduce(replay, x, kind, range(x.rank) if axes is None else integers(axes), keepdims, stored)


def arg_reduce(replay: Replay, kind: Any, x: Tensor, axis: int, keepdims: bool, dtype: DTypeLike) -> Tensor:
    result = replay.add(ArgReduce(kind, axis_of(x, axis), np.dtype(dtype)), x)
    return result if keepdims else compose.squeeze_axes(replay, result, [axis])


def softmax(replay: Replay, x: Tensor, axis: int, beta: float, log: bool, output: Quantization | None) -> Tensor:
    return replay.add(Softmax(axis_of(x, axis), float(beta), bool(log), encoding(replay, x, output)), x)


def normalize(replay: Replay, kind: Any, x: Tensor, axis: int, epsilon: float, output: Quantization | None) -> Tensor:
    one_of(kind, ("layer", "rms", "l2"), "the kind")
    check(0 <= epsilon < math.inf, f"epsilon cannot be {epsilon}")
    op = Normalize(kind, float(epsilon), encoding(replay, x, output))
    return compose.move_axis(replay, replay.add(op, compose.move_axis(replay, x, axis_of(x, axis), -1)), -1, axis)


def quantize(replay: Replay, x: Tensor, quantization: Quantization, dtype: DTypeLike) -> Tensor:
    check(isinstance(quantization, Quantization), f"it needs a Quantization, not {quantization!r}")
    return replay.add(Quantize(Encoding(element_type(dtype), quantization, replay.request.rounding)), x)


def dequantize(replay: Replay, x: Tensor) -> Tensor:
    return replay.add(Dequantize(), x)


def cast(replay: Replay, x: Tensor, dtype: DTypeLike) -> Tensor:
    return compose.cast(replay, x, element_type(dtype))


def detection_postprocess(
    replay: Replay, inputs: tuple, counts: tuple, thresholds: tuple, scales: tuple, regular: bool
) -> tuple[Tensor, ...]:
    classes, most, classes_each, each_class = integers(counts)
    y, x, height, width = map(float, scales)
    score, overlap = map(float, thresholds)
    op = DetectionPostProcess(classes, most, score, overlap, (y, x, height, width), classes_each, regular, each_class)
    return replay.add_many(op, *(operand(replay, tensor) for tensor in inputs))
