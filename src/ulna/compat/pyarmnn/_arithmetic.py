"""The rules for layers that compute without weights."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

from ulna.builder import Tensor
from ulna.compat.pyarmnn import _constants as ann
from ulna.compat.pyarmnn._step import Step, sizes_of
from ulna.compat.pyarmnn._tensors import DTYPES, quantization_of
from ulna.errors import ModelError
from ulna.ir.quantization import Quantization

_UNARY = dict(enumerate(["abs", "exp", "sqrt", "rsqrt", "negate", "not", "log", "sin"]))
_COMPARISONS = dict(enumerate(["equal", "greater", "greater_equal", "less", "less_equal", "not_equal"]))
_REDUCTIONS: dict[int, Any] = dict(enumerate(["sum", "max", "mean", "min", "prod"]))


def _unary(step: Step, function: str, *parameters: float) -> Tensor:
    (x,), output = step.operands()
    return step.builder.unary(function, x, *parameters, output=output)


def activation(step: Step) -> Tensor:
    function, a, b = step.descriptor.m_Function, step.descriptor.m_A, step.descriptor.m_B
    if function == ann.ActivationFunction_Linear:
        return step.real(step.x) * a + b
    if function == ann.ActivationFunction_TanH and (a, b) != (1, 1):
        return step.builder.tanh(step.real(step.x) * b) * a
    functions: dict[int, tuple] = {
        ann.ActivationFunction_Sigmoid: ("logistic",),
        ann.ActivationFunction_TanH: ("tanh",),
        ann.ActivationFunction_ReLu: ("clamp", 0, math.inf),
        ann.ActivationFunction_BoundedReLu: ("clamp", min(a, b), a),
        ann.ActivationFunction_SoftReLu: ("softplus",),
        ann.ActivationFunction_LeakyReLu: ("leaky_relu", a),
        ann.ActivationFunction_Abs: ("abs",),
        ann.ActivationFunction_Sqrt: ("sqrt",),
        ann.ActivationFunction_Square: ("square",),
        ann.ActivationFunction_Elu: ("elu", a),
        ann.ActivationFunction_HardSwish: ("hard_swish",),
    }
    return _unary(step, *step.choose("m_Function", functions))


def elementwise_unary(step: Step) -> Tensor:
    return _unary(step, step.choose("m_Operation", _UNARY))


def floor(step: Step) -> Tensor:
    return _unary(step, "floor")


def binary(function: str) -> Callable[[Step], Tensor]:
    def rule(step: Step) -> Tensor:
        (a, b), output = step.operands()
        return step.builder.binary(function, a, b, output=output)

    rule.__name__ = function
    return rule


def comparison(step: Step) -> Tensor:
    return step.builder.binary(step.choose("m_Operation", _COMPARISONS), *map(step.real, step.inputs))


def logical_binary(step: Step) -> Tensor:
    return step.builder.binary(step.choose("m_Operation", {0: "and", 1: "or"}), *step.inputs)


def conversion(step: Step) -> Tensor:
    """Quantizes or dequantizes, as the result's declared type does to any layer's."""
    return step.x


def cast(step: Step) -> Tensor:
    if {step.x.quantization, quantization_of(step.declared)} - {None, Quantization(1)}:
        raise ModelError("it casts only plain values; use AddQuantizeLayer or AddDequantizeLayer")
    x = step.real(step.x)
    if quantization_of(step.declared):
        return step.builder.cast(x, "float32")
    return step.builder.cast(x, DTYPES[step.declared.GetDataType()])


def softmax(step: Step) -> Tensor:
    """Arm NN overrules the declared quantization of a uint8 result, and programs have come to rely on that."""
    info = step.layer._outputs[0].GetTensorInfo()
    if info.GetDataType() == ann.DataType_QAsymmU8 and quantization_of(info) != Quantization(1 / 256):
        warnings.warn(f"as in Arm NN, the output of {step.layer} gets the scale 1/256 and the offset 0", stacklevel=1)
        info.SetQuantizationScale(1 / 256)
        info.SetQuantizationOffset(0)
    return _softmax(step, log=False)


def _softmax(step: Step, log: bool) -> Tensor:
    (x,), output = step.operands()
    return step.builder.softmax(x, step.descriptor.m_Axis, beta=step.descriptor.m_Beta, log=log, output=output)


def log_softmax(step: Step) -> Tensor:
    return _softmax(step, log=True)


def arg_min_max(step: Step) -> Tensor:
    function = step.choose("m_Function", {0: step.builder.argmin, 1: step.builder.argmax})
    declared = step.layer._outputs[0]._info
    dtype = DTYPES[declared.GetDataType()] if declared else step.choose("m_Output_Type", DTYPES)
    return function(step.x, step.descriptor.m_Axis, dtype=dtype)


def _reduce(step: Step, kind: Any, axes: Any) -> Tensor:
    (x,), output = step.operands()
    return step.builder.reduce(kind, x, list(axes) or None, keepdims=step.descriptor.m_KeepDims, output=output)


def mean(step: Step) -> Tensor:
    return _reduce(step, "mean", step.descriptor.m_Axis)


def reduce(step: Step) -> Tensor:
    return _reduce(step, step.choose("m_ReduceOperation", _REDUCTIONS), step.descriptor.m_vAxis)


def batch_normalization(step: Step) -> Tensor:
    builder, shape = step.builder, (-1, *[1] * (len(step.x.shape) - 1 - step.channel_axis))
    mean, variance, beta, gamma = (builder.reshape(step.real(step.constant(c)), shape) for c in step.layer._constants)
    gain = gamma / builder.unary("sqrt", variance + step.descriptor.m_Eps)
    return step.real(step.x) * gain + (beta - mean * gain)


def instance_normalization(step: Step) -> Tensor:
    builder, descriptor, x = step.builder, step.descriptor, step.real(step.x)
    centred = x - builder.reduce("mean", x, step.space_axes, keepdims=True)
    variance = builder.reduce("mean", centred * centred, step.space_axes, keepdims=True)
    return centred * descriptor.m_Gamma / builder.unary("sqrt", variance + descriptor.m_Eps) + descriptor.m_Beta


def l2_normalization(step: Step) -> Tensor:
    """Arm NN bounds the sum of squares, and reads a shape of fewer than four axes as if it had leading ones."""
    x = step.builder.reshape(step.real(step.x), (1, 1, 1, *step.x.shape)[-4:]) if len(step.x.shape) < 4 else step.x
    axis, epsilon = 1 if step.layout == "NCHW" else -1, math.sqrt(max(step.descriptor.m_Eps, 0))
    return step.builder.reshape(step.builder.normalize("l2", step.real(x), axis, epsilon=epsilon), step.x.shape)


def normalization(step: Step) -> Tensor:
    builder, descriptor, x = step.builder, step.descriptor, step.real(step.x)
    step.choose("m_NormMethodType", {ann.NormalizationAlgorithmMethod_LocalBrightness: None})
    sums, radius = x * x, descriptor.m_NormSize // 2
    for axis in step.choose("m_NormChannelType", {0: [step.channel_axis], 1: step.space_axes}):
        padded = builder.pad(sums, [radius if other == axis else 0 for other in range(len(x.shape))])
        shifts = (slice(start, start + sizes_of(x)[axis]) for start in range(2 * radius + 1))
        sums = functools.reduce(operator.add, (padded[(slice(None),) * axis + (shift,)] for shift in shifts))
    return x * builder.binary("power", sums * descriptor.m_Alpha + descriptor.m_K, -descriptor.m_Beta)


def resize(step: Step) -> Tensor:
    descriptor = step.descriptor
    if descriptor.m_AlignCorners and descriptor.m_HalfPixelCenters:
        raise ModelError("m_AlignCorners and m_HalfPixelCenters exclude each other")
    otherwise = "half_pixel" if descriptor.m_HalfPixelCenters else "asymmetric"
    settings: dict[str, Any] = {
        "method": step.choose("m_Method", {0: "linear", 1: "nearest"}),
        "coordinates": "align_corners" if descriptor.m_AlignCorners else otherwise,
        "layout": step.layout,
    }
    (x,), output = step.operands()
    x = x if output == x.quantization else step.real(x)
    return step.builder.resize(x, (descriptor.m_TargetHeight, descriptor.m_TargetWidth), **settings)


def detection_post_process(step: Step) -> tuple[Tensor, ...]:
    descriptor = step.descriptor
    operands = *step.inputs, step.constant(step.layer._constants[0])
    return step.builder.detection_postprocess(
        *(x if x.quantization else step.real(x) for x in operands),
        classes=descriptor.m_NumClasses,
        max_detections=descriptor.m_MaxDetections,
        score_threshold=descriptor.m_NmsScoreThreshold,
        overlap_threshold=descriptor.m_NmsIouThreshold,
        scales=(descriptor.m_ScaleY, descriptor.m_ScaleX, descriptor.m_ScaleH, descriptor.m_ScaleW),
        max_classes_per_detection=descriptor.m_MaxClassesPerDetection,
        regular=descriptor.m_UseRegularNms,
        detections_per_class=descriptor.m_DetectionsPerClass,
    )
