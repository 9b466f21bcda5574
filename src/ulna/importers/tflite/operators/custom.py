"""The custom operators that LiteRT and MediaPipe define, and those that the user supplies."""

from __future__ import annotations

import struct
from typing import Any

from ulna.errors import ModelError, UnsupportedError
from ulna.importers.tflite.call import FLOAT, REAL, Call, operator
from ulna.importers.tflite.model import DETECTION, OMITTED, FileOperator
from ulna.importers.tflite.operators.products import bias_at, convolve_transposed, weights_for
from ulna.importers.tflite.operators.windows import SAME, VALID, pool
from ulna.importers.tflite.storage import dtype_of, quantization_of
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.sizes import Dim, Size, fixed
from ulna.ir.types import TensorType
from ulna.ops.custom import Custom, UserFunction
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.window import Window


def _attributes(node: FileOperator) -> dict[str, Any]:
    """The custom options, which by convention are a FlexBuffer map."""
    from flatbuffers import flexbuffers

    data = node.custom_options.tobytes()
    budget = 16 * len(data)  # Parts of a FlexBuffer can be shared, so a short one may describe a vast tree.

    def decode(reference: Any) -> Any:
        nonlocal budget
        budget -= 1
        check(budget >= 0, "they describe more than they can hold")
        if reference.IsMap:
            keys, values = reference.AsMap.Keys, reference.AsMap.Values
            return {decode(keys[index]): decode(values[index]) for index in range(len(values))}
        if reference.IsVector or reference.IsTypedVector:
            items = reference.AsVector if reference.IsVector else reference.AsTypedVector
            return [decode(items[index]) for index in range(len(items))]
        value = reference.Value
        budget -= len(value) if isinstance(value, str | bytes) else 0
        return value

    try:
        attributes = decode(flexbuffers.GetRoot(data)) if data else {}
    except Exception as error:  # The library checks nothing, so damage shows as any kind of exception.
        raise ModelError(f"the custom options of {node.name} are damaged: {error}") from None
    check(isinstance(attributes, dict), f"the custom options of {node.name} are not a map")
    return attributes


def _attribute(attributes: dict[str, Any], name: str, kind: type, default: Any = None) -> Any:
    value = attributes.get(name, default)
    try:
        if isinstance(value, int | float):
            return kind(value)
    except (ValueError, OverflowError):
        pass
    raise ModelError(f"the custom option {name} must be a number, not {value!r}")


def detection_classes(node: FileOperator) -> int:
    return _attribute(_attributes(node), "num_classes", int)


@operator(DETECTION, REAL, custom=True)
def _detection_post_process(call: Call) -> tuple[Tensor, ...]:
    given = _attributes(call.node)
    y, x, height, width = (_attribute(given, f"{axis}_scale", float) for axis in "yxhw")
    op = DetectionPostProcess(
        classes=detection_classes(call.node),
        max_detections=_attribute(given, "max_detections", int),
        score_threshold=_attribute(given, "nms_score_threshold", float, 0),
        overlap_threshold=_attribute(given, "nms_iou_threshold", float),
        scales=(y, x, height, width),
        max_classes_per_detection=_attribute(given, "max_classes_per_detection", int, 1),
        regular=_attribute(given, "use_regular_nms", bool, False),
        detections_per_class=_attribute(given, "detections_per_class", int, 100),
    )
    return call.emit.add_many(op, call.input(0), call.input(1), call.input(2))


@operator("AveragePool3D", REAL, custom=True)
@operator("MaxPool3D", REAL, custom=True)
def _pool_3d(call: Call) -> Tensor:
    given = _attributes(call.node)
    check(given.get("data_format", "NDHWC") == "NDHWC", "its data format must be NDHWC")
    check(given.get("padding") in ("SAME", "VALID"), "its padding must be SAME or VALID")
    for name in ("ksize", "strides"):
        sizes = given.get(name)
        is_valid = isinstance(sizes, list) and [*map(type, sizes)] == [int] * 5 and sizes[0] == sizes[4] == 1
        check(is_valid, f"its {name} must be [1, depth, height, width, 1], not {sizes}")
    window = Window.valid(given["ksize"][1:4], given["strides"][1:4])
    padding = SAME if given["padding"] == "SAME" else VALID
    return pool(call, call.input(0, rank=5), window, padding, is_average=call.name == "AveragePool3D")


@operator("Convolution2DTransposeBias", FLOAT, custom=True)
def _transpose_conv_with_bias(call: Call) -> Tensor:
    """MediaPipe's operator. Its options are a C structure, in which the padding modes count from 1."""
    check(len(call.node.custom_options) >= 12, "its custom options are too short")
    mode, stride_w, stride_h = struct.unpack("<3i", call.node.custom_options[:12].tobytes())
    x, padding = call.input(0, rank=4), mode - 1
    weights = weights_for(call, x, 1, rank=4)
    window = Window.valid(fixed(weights.shape[1:3]), (stride_h, stride_w))
    sides = zip(x.shape[1:3], window.strides, window.kernel)
    space = tuple(size * stride if padding == SAME else (size - 1) * stride + taps for size, stride, taps in sides)
    return convolve_transposed(call, [x, weights, *bias_at(call, 2)], window, padding, space)


def call_user_function(call: Call) -> tuple[Tensor, ...]:
    """Options that are not a FlexBuffer map reach the function as bytes, under the name `options`."""
    function = call.scope.translation.request.custom_ops.get(call.name)
    if function is None:
        raise UnsupportedError("the operator is not implemented")
    try:
        attributes = _attributes(call.node)
    except ModelError:
        attributes = {"options": call.node.custom_options.tobytes()}
    symbols: list[Dim] = []
    results = []
    for position in range(len(call.node.outputs)):
        declared = call.declared_output(position)
        shape: list[Size] = [size if size >= 0 else call.emit.symbol("size", 0) for size in declared.shape_signature]
        symbols += [size for size in shape if isinstance(size, Dim)]
        results.append(TensorType(shape, dtype_of(declared), quantization_of(declared)))
    inputs = [call.input(position) for position, index in enumerate(call.node.inputs) if index != OMITTED]
    op = Custom(UserFunction(call.name, function, attributes), tuple(results), tuple(symbols))
    return call.emit.add_many(op, *inputs)
