"""Quantizes a trained detector to int8, and writes it with LiteRT's schema classes."""

from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

BOX_SCALES = (10.0, 10.0, 5.0, 5.0)
MAX_DETECTIONS = 10
_OPERATOR = schema.BuiltinOperator


class Layer(NamedTuple):
    """A float convolution with OHWI weights, and the range of its output."""

    weights: np.ndarray
    bias: np.ndarray
    stride: int
    low: float
    high: float


def write_detector(size, backbone, heads, anchors):
    """`heads` maps an index in `backbone` to the layers that give its box encodings and its class logits."""
    writer = _Writer()
    picture = writer.tensor("picture", (1, *size, 3), "uint8", 1 / 128, 128)
    x = writer.apply(_OPERATOR.QUANTIZE, [picture], writer.tensor("centred", (1, *size, 3), "int8", 1 / 128, 0))
    encodings, logits = [], []
    for index, layer in enumerate(backbone):
        x = writer.convolution(f"block{index}", x, layer, schema.ActivationFunctionType.RELU)
        if index in heads:
            encodings.append(writer.convolution(f"boxes{index}", x, heads[index][0]))
            logits.append(writer.convolution(f"logits{index}", x, heads[index][1]))
    encodings, logits = writer.per_anchor("encodings", encodings), writer.per_anchor("logits", logits)
    shape = writer.tensors[logits].shape
    scores = writer.apply(_OPERATOR.LOGISTIC, [logits], writer.tensor("probabilities", shape, "int8", 1 / 256, -128))
    inputs = [writer.dequantize(encodings), writer.dequantize(scores), writer.constant("anchors", anchors)]
    return writer.finish([picture], writer.post_process(inputs, classes=shape[2]))


class _Writer:
    """Collects tensors and operators. A tensor is its index."""

    def __init__(self):
        self.tensors, self.operators, self.codes, self.buffers = [], [], [], [schema.BufferT()]

    def tensor(self, name, shape, dtype, scale=None, zero_point=0):
        tensor = schema.TensorT(name=name, shape=list(shape), type=getattr(schema.TensorType, dtype.upper()))
        if scale is not None:
            scales = np.ravel(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[zero_point] * len(scales))
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, name, values, scale=None):
        index = self.tensor(name, values.shape, values.dtype.name, scale)
        self.tensors[index].buffer = len(self.buffers)
        self.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return index

    def operator(self, code, inputs, outputs, **fields):
        if code not in self.codes:
            self.codes.append(code)
        self.operators.append(schema.OperatorT(self.codes.index(code), inputs, outputs, **fields))

    def apply(self, code, inputs, output, options=None):
        kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T")) if options else 0
        self.operator(code, inputs, [output], builtinOptionsType=kind, builtinOptions=options)
        return output

    def convolution(self, name, x, layer, activation=schema.ActivationFunctionType.NONE):
        source = self.tensors[x]
        weight_scales = np.maximum(np.abs(layer.weights).max((1, 2, 3)), 1e-4) / 127
        bias_scales = weight_scales * source.quantization.scale[0]
        weights = np.rint(layer.weights / weight_scales[:, None, None, None]).astype(np.int8)
        bias = np.rint(layer.bias / bias_scales).astype(np.int32)
        inputs = [x, self.constant(f"{name}/weights", weights, weight_scales)]
        inputs.append(self.constant(f"{name}/bias", bias, bias_scales))
        shape = (1, source.shape[1] // layer.stride, source.shape[2] // layer.stride, len(bias))
        scale = (layer.high - layer.low) / 255
        output = self.tensor(name, shape, "int8", scale, round(-128 - layer.low / scale))
        options = schema.Conv2DOptionsT(schema.Padding.SAME, layer.stride, layer.stride, activation)
        return self.apply(_OPERATOR.CONV_2D, inputs, output, options)

    def per_anchor(self, name, grids):
        """Joins equally quantized grids into one row for each anchor."""
        first = self.tensors[grids[0]]
        width, encoding = first.shape[3], ("int8", first.quantization.scale, first.quantization.zeroPoint[0])
        counts = [self.tensors[grid].shape[1] * self.tensors[grid].shape[2] for grid in grids]
        parts = []
        for level, (grid, count) in enumerate(zip(grids, counts)):
            shape = self.constant(f"{name}/shape{level}", np.array([1, count, width], np.int32))
            rows = self.tensor(f"{name}/level{level}", (1, count, width), *encoding)
            parts.append(self.apply(_OPERATOR.RESHAPE, [grid, shape], rows))
        joined = self.tensor(name, (1, sum(counts), width), *encoding)
        return self.apply(_OPERATOR.CONCATENATION, parts, joined, schema.ConcatenationOptionsT(axis=1))

    def dequantize(self, x):
        source = self.tensors[x]
        return self.apply(_OPERATOR.DEQUANTIZE, [x], self.tensor(f"{source.name}/real", source.shape, "float32"))

    def post_process(self, inputs, classes):
        options = {"max_detections": MAX_DETECTIONS, "max_classes_per_detection": 1, "num_classes": classes}
        options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.4, "use_regular_nms": False}
        options |= dict(zip(("y_scale", "x_scale", "h_scale", "w_scale"), BOX_SCALES))
        rows = (1, MAX_DETECTIONS)
        shapes = {"boxes": (*rows, 4), "classes": rows, "scores": rows, "count": (1,)}
        outputs = [self.tensor(name, shape, "float32") for name, shape in shapes.items()]
        self.operator(_OPERATOR.CUSTOM, inputs, outputs, customOptions=list(flexbuffers.Dumps(options)))
        return outputs

    def finish(self, inputs, outputs):
        codes = [
            schema.OperatorCodeT(
                deprecatedBuiltinCode=code,
                builtinCode=code,
                customCode="TFLite_Detection_PostProcess" if code == _OPERATOR.CUSTOM else None,
            )
            for code in self.codes
        ]
        graph = schema.SubGraphT(self.tensors, inputs, outputs, self.operators, "main")
        model = schema.ModelT(3, codes, [graph], "Finds circles, squares, triangles and stars", self.buffers)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
