"""The rules for products, convolutions and pooling."""

from __future__ import annotations

import math
from typing import Any

from ulna.builder import Tensor
from ulna.compat.pyarmnn import _constants as ann
from ulna.compat.pyarmnn._step import Step, sizes_of
from ulna.compat.pyarmnn._tensors import DTYPES, quantization_of
from ulna.errors import ModelError

# For each axis of space, outermost first: its letter, its two sides and its extent, as the descriptors name them.
_AXES = (("Z", "Front", "Back", "Depth"), ("Y", "Top", "Bottom", "Height"), ("X", "Left", "Right", "Width"))


def _operands(step: Step) -> tuple[Tensor, Tensor, Tensor | None, dict[str, Any]]:
    """The input, weights, bias and result type. The weights and bias are arguments of the call, or further inputs."""
    given = [step.constant(tensor, is_bias=number == 1) for number, tensor in enumerate(step.layer._constants)]
    x, weights, *rest = *step.inputs, *given
    bias = rest[0] if step.descriptor.m_BiasEnabled else None
    if not (x.quantization and weights.quantization):
        return step.real(x), step.real(weights), None if bias is None else step.real(bias), {}
    output = quantization_of(step.declared)
    return x, weights, bias, {"output": output, "dtype": DTYPES[step.declared.GetDataType()] if output else "float32"}


def _per_axis(step: Step, pattern: str) -> list[int]:
    axes = _AXES if hasattr(step.descriptor, "m_StrideZ") else _AXES[1:]
    if len(step.x.shape) != len(axes) + 2:
        raise ModelError(f"its input must have {len(axes) + 2} dimensions, not the shape {list(step.x.shape)}")
    return [getattr(step.descriptor, pattern.format(*names)) for names in axes]


def _padding(step: Step) -> list[tuple[int, int]]:
    return list(zip(_per_axis(step, "m_Pad{1}"), _per_axis(step, "m_Pad{2}")))


def _geometry(step: Step) -> dict[str, Any]:
    dilation = _per_axis(step, "m_Dilation{0}") if hasattr(step.descriptor, "m_DilationX") else 1
    stride = _per_axis(step, "m_Stride{0}")
    return {"stride": stride, "dilation": dilation, "padding": _padding(step), "layout": step.layout}


def _channels_last(step: Step, weights: Tensor) -> Tensor:
    return step.builder.transpose(weights, (0, 2, 3, 1)) if step.layout == "NCHW" else weights


def fully_connected(step: Step) -> Tensor:
    x, weights, bias, result = _operands(step)
    transposed = bool(step.descriptor.m_TransposeWeightMatrix)
    rows = step.builder.reshape(x, (-1, weights.shape[-1 if transposed else 0]))
    return step.builder.fully_connected(rows, weights, bias, transposed=transposed, **result)


def convolution_2d(step: Step) -> Tensor:
    x, weights, bias, result = _operands(step)
    return step.builder.conv(x, _channels_last(step, weights), bias, **_geometry(step), **result)


def convolution_3d(step: Step) -> Tensor:
    x, weights, bias, result = _operands(step)
    return step.builder.conv(x, step.builder.transpose(weights, (4, 0, 1, 2, 3)), bias, **_geometry(step), **result)


def depthwise_convolution(step: Step) -> Tensor:
    x, weights, bias, result = _operands(step)
    if _has_old_depthwise_weights(step, sizes_of(weights)):
        weights = step.builder.transpose(weights, (2, 3, 1, 0))
        weights = step.builder.reshape(weights, (*weights.shape[:2], -1))
    else:
        weights = step.builder.reshape(weights, weights.shape[1:])
    return step.builder.depthwise_conv(x, weights, bias, **_geometry(step), **result)


def _has_old_depthwise_weights(step: Step, shape: tuple[int, ...]) -> bool:
    """20.08 has [multiplier, channels, height, width], and later releases [1, height, width, outputs].

    Where both fit, the later releases give themselves away: they take weights as a layer, or marked as constant.
    """
    if len(shape) != 4:
        raise ModelError(f"its weights must have 4 dimensions, not the shape {list(shape)}")
    if not step.layer._constants:
        return False
    channels, outputs = step.x.shape[step.channel_axis], step.declared.GetShape()[step.channel_axis]
    fits_old, fits_new = (shape[1], shape[0] * shape[1]) == (channels, outputs), (shape[0], shape[3]) == (1, outputs)
    return not fits_new or (fits_old and not step.layer._constants[0].GetInfo().IsConstant())


def transpose_convolution(step: Step) -> Tensor:
    x, weights, bias, result = _operands(step)
    weights, geometry = _channels_last(step, weights), _geometry(step)
    if step.descriptor.m_OutputShapeEnabled:
        # The given shape decides where the far ends lie.
        wanted = [step.descriptor.m_OutputShape[axis] for axis in step.space_axes]
        sides = zip(step.space_axes, sizes_of(weights)[1:], geometry["stride"], geometry["padding"], wanted)
        ends = [(a, (sizes_of(x)[axis] - 1) * stride + taps - a - size) for axis, taps, stride, (a, _), size in sides]
        geometry["padding"] = [(before, max(after, 0)) for before, after in ends]
        geometry["output_padding"] = [max(-after, 0) for _, after in ends]
    return step.builder.conv_transpose(x, weights, bias, **geometry, **result)


def pooling(step: Step) -> Tensor:
    builder, descriptor = step.builder, step.descriptor
    kinds = {ann.PoolingAlgorithm_Max: "max", ann.PoolingAlgorithm_Average: "average", ann.PoolingAlgorithm_L2: "l2"}
    kind, padding = step.choose("m_PoolType", kinds), _padding(step)
    kernel, stride, overhang = _pooling_window(step)
    whole = [(before, after + extra) for (before, after), extra in zip(padding, overhang)]
    window: dict[str, Any] = {"stride": stride, "padding": whole, "layout": step.layout}
    (x,), output = step.operands()
    if kind == "max":
        return builder.max_pool(x, kernel, **window)
    if kind == "l2":
        x, output = builder.unary("square", step.real(x)), None
    if descriptor.m_PaddingMethod == ann.PaddingMethod_IgnoreValue:
        # The descriptor's padding counts as zeros, but what rounding up adds beyond it does not.
        widths = dict(zip(step.space_axes, padding))
        x = builder.pad(x, [widths.get(axis, 0) for axis in range(len(x.shape))])
        window["padding"] = [(0, extra) for extra in overhang]
    mean = builder.average_pool(x, kernel, **window, output=output)
    return builder.unary("sqrt", mean) if kind == "l2" else mean


def _pooling_window(step: Step) -> tuple[list[int], list[int], list[int]]:
    """The kernel, the strides, and how far the last window reaches past the padding. Strides of 0 mean one window."""
    kernel, strides = _per_axis(step, "m_Pool{3}"), _per_axis(step, "m_Stride{0}")
    space = [sizes_of(step.x)[axis] for axis in step.space_axes]
    if not any(strides):
        padded = [size + sum(sides) for size, sides in zip(space, _padding(step))]
        return [taps or size for taps, size in zip(kernel, space)], padded, [0] * len(space)
    if not all(strides) or step.descriptor.m_OutputShapeRounding != ann.OutputShapeRounding_Ceiling:
        return kernel, strides, [0] * len(space)
    overhang = []
    for size, taps, stride, (before, after) in zip(space, kernel, strides, _padding(step)):
        last_start = math.ceil((before + size + after - taps) / stride) * stride
        overhang.append(last_start + taps - (before + size + after) if last_start < before + size else 0)
    return kernel, strides, overhang
