"""Writes small TFLite models through LiteRT's schema classes, and runs them on LiteRT."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

MODES = {
    "default": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = range(2)


@dataclass(eq=False)
class Spec:
    """A tensor. `role` is "input" (with a sample value), "constant", "variable" or "result".

    A quantization is `(scale, zero_point)` or `(scales, zero_points, axis)`. `stored` replaces a constant's bytes.
    """

    role: str
    value: np.ndarray
    quantization: tuple | None = None
    name: str | None = None
    element: str | None = None
    signature: tuple | None = None
    stored: bytes | None = None
    sparsity: object = None


def given(value, quantization=None, **more):
    return Spec("input", np.asarray(value), quantization, **more)


def constant(value, quantization=None, **more):
    return Spec("constant", np.asarray(value), quantization, **more)


def ints(*values, dtype=np.int32):
    """A constant. `ints(1, 2)` and `ints([1])` are vectors, and `ints(1)` is a scalar."""
    return constant(np.array(values[0] if len(values) == 1 else values, dtype))


def result(dtype, quantization=None, shape=(), **more):
    return Spec("result", np.zeros(shape, dtype), quantization, **more)


def like(spec, **more):
    """A result of the same type as another tensor."""
    return result(spec.value.dtype, spec.quantization, **more)


def variable(dtype, shape, quantization=None):
    return Spec("variable", np.zeros(shape, dtype), quantization)


def options(kind, **fields):
    """An options table, such as `options("Softmax", beta=1.0)`."""
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


@dataclass
class Op:
    """A node. `options` is a table, or the bytes of a custom operator's. An input of None is left out."""

    name: str
    inputs: list
    outputs: list
    options: object = None
    intermediates: tuple = ()


@dataclass
class Subgraph:
    """By default the inputs are the `given` tensors in order of use, and the outputs are the last node's."""

    ops: list
    inputs: list | None = None
    outputs: list | None = None

    def __post_init__(self):
        if self.inputs is None:
            self.inputs = list(dict.fromkeys(x for op in self.ops for x in op.inputs if x and x.role == "input"))
        if self.outputs is None:
            self.outputs = self.ops[-1].outputs


def model_object(*subgraphs, signatures=None):
    """A model as schema objects. `signatures` maps a key to a subgraph's index, input names and output names."""
    model = schema.ModelT()
    model.version, model.operatorCodes, model.buffers = 3, [], [schema.BufferT()]
    model.subgraphs = [_subgraph(model, subgraph) for subgraph in subgraphs]
    model.signatureDefs = []
    for key, (index, input_names, output_names) in (signatures or {}).items():
        subgraph = model.subgraphs[index]
        inputs, outputs = (
            [schema.TensorMapT(name, tensor) for name, tensor in sorted(zip(names, tensors))]
            for names, tensors in ((input_names, subgraph.inputs), (output_names, subgraph.outputs))
        )
        model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, key, index))
    return model


def pack(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write(*subgraphs, signatures=None):
    return pack(model_object(*subgraphs, signatures=signatures))


def _subgraph(model, subgraph):
    table, indices = schema.SubGraphT(tensors=[], operators=[]), {None: -1}

    def index(specs):
        for spec in specs:
            if spec not in indices:
                indices[spec] = len(table.tensors)
                table.tensors.append(_tensor(model, spec, f"t{indices[spec]}"))
        return [indices[spec] for spec in specs]

    table.inputs = index(subgraph.inputs)
    for op in subgraph.ops:
        node = schema.OperatorT(len(model.operatorCodes), index(op.inputs), index(op.outputs))
        node.intermediates = index(op.intermediates)
        code = getattr(schema.BuiltinOperator, op.name, schema.BuiltinOperator.CUSTOM)
        custom_name = op.name if code == schema.BuiltinOperator.CUSTOM else None
        model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), custom_name, 2 if op.name == "BROADCAST_TO" else 1, code)
        )
        kind = type(op.options).__name__.removesuffix("T")
        if isinstance(op.options, bytes | bytearray):
            node.customOptions = np.frombuffer(op.options, np.uint8)
        elif hasattr(schema.BuiltinOptions2, kind):
            node.builtinOptions2Type, node.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), op.options
        elif op.options:
            node.builtinOptionsType, node.builtinOptions = getattr(schema.BuiltinOptions, kind), op.options
        table.operators.append(node)
    table.outputs = index(subgraph.outputs)
    return table


def _tensor(model, spec, name):
    tensor = schema.TensorT(list(spec.value.shape), name=name if spec.name is None else spec.name)
    tensor.type = getattr(schema.TensorType, (spec.element or spec.value.dtype.name).upper())
    tensor.isVariable, tensor.sparsity = spec.role == "variable", spec.sparsity
    tensor.shapeSignature = spec.signature and list(spec.signature)
    if spec.role == "constant":
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(np.frombuffer(spec.stored or spec.value.tobytes(), np.uint8)))
    if spec.quantization:
        scale, zero_point, axis = (*spec.quantization, 0)[:3]
        scales = np.array(scale, np.float32).ravel()
        zero_points = np.broadcast_to(np.array(zero_point, np.int64), scales.shape).copy()
        tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zero_points)
        tensor.quantization.quantizedDimension = axis
    return tensor


class LiteRT:
    """A model on LiteRT. Calling it runs it, on inputs of any shape, and keeps its state."""

    def __init__(self, data, mode="builtin"):
        self.interpreter = Interpreter(model_content=data, experimental_op_resolver_type=MODES[mode], num_threads=1)
        self._shapes = None

    def __call__(self, *arrays):
        interpreter = self.interpreter
        inputs, shapes = interpreter.get_input_details(), [array.shape for array in arrays]
        if shapes != self._shapes:
            for detail, shape in zip(inputs, shapes):
                if tuple(detail["shape"]) != shape:
                    interpreter.resize_tensor_input(detail["index"], shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for detail, array in zip(inputs, arrays):
            if array.size:
                interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [self._read(detail) for detail in interpreter.get_output_details()]

    def _read(self, detail):
        if 0 in detail["shape"]:
            return np.zeros(detail["shape"], detail["dtype"])
        return np.asarray(self.interpreter.get_tensor(detail["index"]))


def run_in_order(model, *arrays, on=None):
    """Runs a loaded Ulna model, or the context `on`, from and to lists of arrays."""
    return list((on or model).run({info.name: array for info, array in zip(model.inputs, arrays)}).values())
