"""Programs written for PyArmNN. Each takes the module, and returns a list of arrays.

Run as a script, under the Python that has Debian's `pyarmnn`, it saves Arm NN's answers:
`pyarmnn_programs.py SHARED FILE NAME...`. So it imports nothing but NumPy.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

F32, U8, I32 = np.float32, np.uint8, np.int32
NCHW, NHWC = 1, 2
TYPES = {"float16": 0, "float32": 1, "uint8": 2, "int32": 3, "bool": 4, "int16": 5, "int8": 8, "int64": 10}


class Value:
    """A tensor's type, and values that are random unless given."""

    def __init__(self, shape, dtype=F32, scale=0.0, offset=0, values=None):
        self.shape, self.dtype, self.quantization = tuple(shape), np.dtype(dtype), (scale, offset)
        rng = np.random.default_rng([*shape, abs(offset), int(scale * 1000)])
        if values is None:
            values = rng.normal(size=shape) if self.dtype.kind == "f" else rng.integers(0, 256, shape)
        self.array = np.array(values).astype(dtype).reshape(shape)

    def info(self, ann):
        return ann.TensorInfo(ann.TensorShape(self.shape), TYPES[self.dtype.name], *self.quantization)

    def tensor(self, ann):
        return ann.ConstTensor(self.info(ann), self.array.copy())


def describe(ann, kind, *arguments, **fields):
    descriptor = getattr(ann, f"{kind}Descriptor")(*arguments)
    for name, value in fields.items():
        assert hasattr(descriptor, f"m_{name}")
        setattr(descriptor, f"m_{name}", value)
    return descriptor


def execute(ann, network, inputs, arrays, outputs, backend="CpuRef"):
    runtime = ann.IRuntime(ann.CreationOptions())
    backends = [ann.BackendId(backend)]
    optimized, messages = ann.Optimize(network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())
    number, message = runtime.LoadNetwork(optimized)
    assert (messages, number, message) == ((), 0, "")
    tensors = ann.make_output_tensors([(id, runtime.GetOutputTensorInfo(number, id)) for id in outputs])
    runtime.EnqueueWorkload(number, ann.make_input_tensors(inputs, arrays), tensors)
    runtime.UnloadNetwork(number)
    return ann.workload_tensors_to_ndarray(tensors)


def run_layer(ann, network, layer, inputs, outputs, **options):
    """Gives each slot that is still open an input or an output layer."""
    for number, value in enumerate(inputs):
        slot = network.AddInputLayer(number).GetOutputSlot(0)
        slot.SetTensorInfo(value.info(ann))
        slot.Connect(layer.GetInputSlot(number))
    for number, value in enumerate(outputs):
        layer.GetOutputSlot(number).SetTensorInfo(value.info(ann))
        layer.GetOutputSlot(number).Connect(network.AddOutputLayer(number).GetInputSlot(0))
    bindings = [(number, value.info(ann)) for number, value in enumerate(inputs)]
    return execute(ann, network, bindings, [x.array.copy() for x in inputs], range(len(outputs)), **options)


def layer(kind, inputs, outputs, *constants, make=None, **fields):
    """A program of one layer. Its descriptor is `make(ann)`, or has these fields."""

    def program(ann, **options):
        network = ann.INetwork()
        descriptors = [make(ann)] if make else [describe(ann, kind, **fields)] if fields else []
        added = getattr(network, f"Add{kind}Layer")(*descriptors, *(value.tensor(ann) for value in constants))
        return run_layer(ann, network, added, inputs, outputs, **options)

    return program


def splitter(ann, views):
    descriptor = ann.SplitterDescriptor(len(views), len(views[0][0]))
    for view, (origin, size) in enumerate(views):
        for axis in range(len(origin)):
            descriptor.SetViewOriginCoord(view, axis, origin[axis])
            descriptor.SetViewSize(view, axis, size[axis])
    return descriptor


def detection(regular, quantized):
    encodings = [0, 0, 0, 0, 0, 1, 0, 0, 0, -1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0]
    scores = [0, 0.9, 0.8, 0, 0.75, 0.72, 0, 0.6, 0.5, 0, 0.93, 0.95, 0, 0.5, 0.4, 0, 0.3, 0.2]
    anchors = [[0.5, x, 1, 1] for x in (0.5, 0.5, 0.5, 10.5, 10.5, 100.5)]

    def value(shape, values, scale):
        stored = np.rint(np.array(values) / scale) + 1
        return Value(shape, U8, scale, 1, stored) if quantized else Value(shape, values=values)

    fields = {"MaxDetections": 3, "NumClasses": 2, "NmsIouThreshold": 0.5, "UseRegularNms": regular}
    fields |= {"ScaleX": 10, "ScaleY": 8, "ScaleW": 5, "ScaleH": 4, "DetectionsPerClass": 2}
    inputs = [value((1, 6, 4), encodings, 1), value((1, 6, 3), scores, 0.01)]
    outputs = [Value((1, 3, 4)), Value((1, 3)), Value((1, 3)), Value((1,))]
    return layer("DetectionPostProcess", inputs, outputs, value((6, 4), anchors, 0.5), **fields)


def lstm(full, ann, **options):
    network, parameters, kept = ann.INetwork(), ann.LstmInputParams(), []
    width = 2 if full else 4
    gates = ["Input"] * full + ["Forget", "Cell", "Output"]
    shapes = {f"InputTo{gate}Weights": (4, 3) for gate in gates}
    shapes |= {f"RecurrentTo{gate}Weights": (4, width) for gate in gates}
    shapes |= {"CellBias" if gate == "Cell" else f"{gate}GateBias": (4,) for gate in gates}
    if full:
        shapes |= {f"CellTo{gate}Weights": (4,) for gate in gates if gate != "Cell"}
        shapes |= {f"{gate}LayerNormWeights": (4,) for gate in gates}
        shapes |= {"ProjectionWeights": (2, 4), "ProjectionBias": (2,)}
    for number, (name, shape) in enumerate(shapes.items()):
        kept.append(Value(shape, values=np.random.default_rng(number).normal(size=shape)).tensor(ann))
        setattr(parameters, f"m_{name}", kept[-1])
    switches = dict.fromkeys(["PeepholeEnabled", "ProjectionEnabled", "LayerNormEnabled"], full)
    clips = {"ClippingThresCell": 0.8, "ClippingThresProj": 0.9}
    descriptor = describe(ann, "Lstm", ActivationFunc=4, CifgEnabled=not full, **switches, **clips)
    inputs = [Value((2, 3)), Value((2, width)), Value((2, 4))]
    outputs = [Value((2, 4 * len(gates))), Value((2, width)), Value((2, 4)), Value((2, width))]
    return run_layer(ann, network, network.AddLstmLayer(descriptor, parameters), inputs, outputs, **options)[1:]


def _founding():
    x, y, bias = Value((3, 8), U8, 0.5, 120), Value((3, 5), U8, 64, 128), Value((5,), I32, 0.125)
    weights, dense = partial(Value, dtype=U8, scale=0.25, offset=131), partial(layer, "FullyConnected")
    ties = Value((4, 1), U8, 1, 4, [1, 3, 5, 9]), Value((4, 1), U8, 2, 10), Value((1, 1), U8, 1, 0, [1])
    views = [((0, 0, 0), (2, 1, 4)), ((0, 2, 1), (2, 3, 2))]
    parts = [Value((2, 3), values=np.arange(6) + 10 * n) for n in range(3)]
    blocks = partial(layer, "BatchToSpaceNd", BlockShape=[2, 3], Crops=[(1, 0), (0, 2)])
    return {
        "fully_connected": dense([x], [y], weights((8, 5)), bias, BiasEnabled=True),
        "fully_connected_transposed": dense([x], [y], weights((5, 8)), TransposeWeightMatrix=True),
        "fully_connected_ties": dense([ties[0]], [ties[1]], ties[2], BiasEnabled=False),
        "fully_connected_float": dense([Value((2, 2, 2, 3))], [Value((2, 5))], Value((12, 5)), BiasEnabled=False),
        "splitter": layer(
            "Splitter", [Value((2, 5, 4))], [Value(size) for _, size in views], make=partial(splitter, views=views)
        ),
        "stack": layer(
            "Stack", parts, [Value((2, 3, 3))], make=lambda ann: ann.StackDescriptor(1, 3, ann.TensorShape((2, 3)))
        ),
        "batch_to_space_nhwc": blocks([Value((12, 2, 3, 2))], [Value((2, 3, 7, 2))], DataLayout=NHWC),
        "batch_to_space_nchw": blocks([Value((6, 2, 2, 3), U8, 1)], [Value((1, 2, 3, 7), U8, 1)], DataLayout=NCHW),
        **{f"detection_{r}_{q}": detection(r, q) for r in (False, True) for q in (False, True)},
    }


def _pictures(layout):
    def picture(batch, height, width, channels, *kind):
        return Value((batch, height, width, channels) if layout == NHWC else (batch, channels, height, width), *kind)

    def on(kind, height, width, channels, *constants, batch=2, **fields):
        output = picture(batch, height, width, channels)
        return layer(kind, [picture(2, 6, 8, 4)], [output], *constants, DataLayout=layout, **fields)

    window = {"StrideX": 2, "StrideY": 1, "PadLeft": 1, "PadBottom": 1}
    pool = partial(on, "Pooling2d", PoolWidth=3, PoolHeight=3, StrideX=2, StrideY=2, PadLeft=1, PadRight=1)
    local = partial(on, "Normalization", 6, 8, 4, NormSize=3, Alpha=0.3, Beta=0.7, K=2)
    statistics = [Value((4,), values=np.arange(1, 5) / n) for n in (1, 2, 3, 4)]
    quantized = [picture(1, 6, 8, 4, U8, 0.5, 128)], [picture(1, 6, 4, 5, U8, 200, 128)]
    resize = partial(on, "Resize", 9, 5, 4, TargetHeight=9, TargetWidth=5)
    programs = {
        "convolution": on(
            "Convolution2d", 5, 4, 5, picture(5, 2, 3, 4), Value((5,)), BiasEnabled=True, DilationY=2, **window
        ),
        "convolution_uint8": layer(
            "Convolution2d", *quantized, picture(5, 2, 3, 4, U8, 0.5, 120), DataLayout=layout, **window
        ),
        "depthwise": on("DepthwiseConvolution2d", 6, 4, 8, Value((2, 4, 2, 3)), **window),
        "depthwise_ambiguous": on("DepthwiseConvolution2d", 4, 3, 4, Value((1, 4, 4, 4)), **window),
        # With a batch of 2, Arm NN 20.08 miscounts the output's channels.
        "transpose_convolution": layer(
            "TransposeConvolution2d",
            [picture(1, 6, 8, 4)],
            [picture(1, 6, 16, 5)],
            picture(5, 2, 3, 4),
            DataLayout=layout,
            **window,
        ),
        **{f"pool_{kind}": pool(2, 4, 4, PoolType=kind) for kind in range(3)},
        **{f"pool_{kind}_ceiling": pool(3, 5, 4, PoolType=kind, OutputShapeRounding=1) for kind in (1, 2)},
        "pool_counting_padding": pool(3, 5, 4, PoolType=1, PaddingMethod=0, OutputShapeRounding=1),
        "pool_global": on("Pooling2d", 1, 1, 4, PoolType=1, PoolWidth=8, PoolHeight=6),
        "normalization_across": local(NormChannelType=0),
        "normalization_within": local(NormChannelType=1),
        "batch_normalization": on("BatchNormalization", 6, 8, 4, *statistics, Eps=0.1),
        "instance_normalization": on("InstanceNormalization", 6, 8, 4, Gamma=2, Beta=1, Eps=0.1),
        "l2_normalization": on("L2Normalization", 6, 8, 4, Eps=2.0),
        **{f"resize_{m}_{c}": resize(Method=m, AlignCorners=c) for m in (0, 1) for c in (False, True)},
        "space_to_batch": on("SpaceToBatchNd", 4, 3, 4, batch=12, BlockShape=[2, 3], PadList=[(1, 1), (0, 1)]),
        "space_to_depth": on("SpaceToDepth", 3, 4, 16, BlockSize=2),
        "depth_to_space": layer(
            "DepthToSpace", [picture(1, 2, 3, 8)], [picture(1, 4, 6, 2)], BlockSize=2, DataLayout=layout
        ),
    }
    return {f"{name}_{'nhwc' if layout == NHWC else 'nchw'}": program for name, program in programs.items()}


def _others():
    x, row, q = Value((2, 3, 4)), Value((1, 1, 4)), Value((2, 3, 4), U8, 0.05, 100)
    positive, half = Value(x.shape, values=np.abs(x.array) + 0.1), Value(x.shape, np.float16)
    binary = ["Addition", "Subtraction", "Multiplication", "Division", "Maximum", "Minimum", "Prelu"]
    bounds = {"Begin": [1, 0, 3], "End": [2, 3, 0], "Stride": [1, 2, -1]}

    def joined(ann):
        return ann.CreateDescriptorForConcatenation([ann.TensorShape(x.shape), ann.TensorShape((2, 1, 4))], 1)

    def permuted(ann):
        return ann.PermuteDescriptor(ann.PermutationVector((1, 2, 0)))

    return {
        **{kind: layer(kind, [x, row], [x]) for kind in binary},
        **{
            f"activation_{n}": layer("Activation", [positive if n == 8 else x], [x], Function=n, A=0.7, B=-0.4)
            for n in range(12)
        },
        **{f"unary_{n}": layer("ElementwiseUnary", [positive], [x], Operation=n) for n in range(5)},
        **{f"arg_{n}": layer("ArgMinMax", [x], [Value((2, 4), I32)], Function=n, Axis=1) for n in range(2)},
        "addition_uint8": layer("Addition", [q, Value((1, 1, 4), U8, 0.03, 7)], [Value(x.shape, U8, 0.11, 60)]),
        "addition_float16": layer("Addition", [half, half], [half]),
        "sigmoid_uint8": layer("Activation", [q], [Value(x.shape, U8, 1 / 256)], Function=0),
        "quantize": layer("Quantize", [x], [q]),
        "requantize": layer("Quantize", [q], [Value(x.shape, np.int8, 0.07, -3)]),
        "dequantize": layer("Dequantize", [q], [x]),
        "floor": layer("Floor", [x], [x]),
        "softmax": layer("Softmax", [x], [x], Beta=2, Axis=1),
        "log_softmax": layer("LogSoftmax", [x], [x], make=lambda ann: ann.SoftmaxDescriptor()),
        "mean": layer("Mean", [x], [Value((3,))], Axis=[0, 2]),
        "mean_of_all": layer("Mean", [x], [Value((1,))], Axis=[]),
        "concat": layer("Concat", [x, Value((2, 1, 4))], [Value((2, 4, 4))], make=joined),
        "permute": layer("Permute", [x], [Value((4, 2, 3))], make=permuted),
        "reshape": layer(
            "Reshape", [x], [Value((6, 4))], make=lambda ann: ann.ReshapeDescriptor(ann.TensorShape((6, 4)))
        ),
        "pad": layer("Pad", [x], [Value((3, 3, 7))], PadList=[(1, 0), (0, 0), (1, 2)], PadValue=1.5),
        "slice": layer("Slice", [x], [Value((1, 2, 2))], Begin=[1, 0, 2], Size=[1, 2, 2]),
        "strided_slice": layer("StridedSlice", [x], [Value((2, 4))], **bounds, ShrinkAxisMask=1, EndMask=4),
        "gather": layer("Gather", [x, Value((3,), I32, values=[1, 0, 1])], [Value((3, 3, 4))], Axis=0),
        "fill": layer("Fill", [Value((3,), I32, values=x.shape)], [x], Value=2.5),
        "lstm": partial(lstm, False),
        "lstm_with_everything": partial(lstm, True),
    }


def _quantized():
    """Layers in uint8, with another scale going out than coming in."""
    x, other = Value((1, 4, 6, 3), U8, 0.047, 100), Value((1, 4, 6, 3), U8, 0.031, 7)
    window = {"StrideX": 2, "StrideY": 2, "DataLayout": NHWC}

    def on(kind, shape, *constants, inputs=(x,), **fields):
        return layer(kind, inputs, [Value(shape, U8, 0.061, 90)], *constants, **fields)

    def joined(ann):
        return ann.CreateDescriptorForConcatenation([ann.TensorShape(x.shape)] * 2, 3)

    pool = partial(on, "Pooling2d", (1, 2, 3, 3), PoolWidth=3, PoolHeight=3, PadLeft=1, PadTop=1, **window)
    weights, binary = (
        partial(Value, dtype=U8, scale=0.003, offset=128),
        ["Subtraction", "Multiplication", "Division", "Maximum", "Prelu"],
    )
    programs = {
        **{kind: on(kind, x.shape, inputs=(x, other)) for kind in binary},
        **{f"activation_{n}": on("Activation", x.shape, Function=n, A=2, B=-0.4) for n in (1, 2, 3, 4, 6, 11)},
        **{f"pool_{kind}": pool(PoolType=kind, PaddingMethod=0) for kind in range(3)},
        "softmax": on("Softmax", x.shape, Beta=0.5),
        "mean": on("Mean", (1, 3), Axis=[1, 2]),
        "resize": on("Resize", (1, 7, 5, 3), TargetHeight=7, TargetWidth=5, Method=0, DataLayout=NHWC),
        "concat": on("Concat", (1, 4, 6, 6), inputs=(x, other), make=joined),
        "l2_normalization": on("L2Normalization", x.shape, DataLayout=NHWC),
        "depthwise": on("DepthwiseConvolution2d", (1, 2, 3, 6), weights((2, 3, 2, 2)), **window),
        "transpose_convolution": on("TransposeConvolution2d", (1, 8, 12, 2), weights((2, 2, 2, 3)), **window),
    }
    return {f"requantized_{name}": program for name, program in programs.items()}


LAYERS = _founding() | _pictures(NHWC) | _pictures(NCHW) | _others() | _quantized()
FOUNDING = list(_founding())


def parsed(model, photo, ann, shared, **options):
    """The outputs, after the binding ids and the descriptions of all inputs and outputs."""
    parser = ann.ITfLiteParser()
    network = parser.CreateNetworkFromBinaryFile(str(shared / "models/tflite" / model))
    graph = parser.GetSubgraphCount() - 1
    input_names, output_names = parser.GetSubgraphInputTensorNames(graph), parser.GetSubgraphOutputTensorNames(graph)
    inputs = [parser.GetNetworkInputBindingInfo(graph, name) for name in input_names]
    outputs = [parser.GetNetworkOutputBindingInfo(graph, name) for name in output_names]
    words = [input_names, output_names, *((id, str(info), str(info.GetShape())) for id, info in inputs + outputs)]
    arrays = [np.load(shared / "inputs" / photo)]
    return [np.array(repr(words)), *execute(ann, network, inputs, arrays, [id for id, _ in outputs], **options)]


MODELS = {
    "classification": partial(parsed, "mobilenet_v2_1.0_224_uint8.tflite", "grace_hopper_224_uint8.npy"),
    "ssd": partial(parsed, "ssd_mobilenet_v1_coco_300_uint8.tflite", "pets_300_uint8.npy"),
}

if __name__ == "__main__":
    import pyarmnn

    shared, destination, *names = sys.argv[1:]
    answers = {name: MODELS[name](pyarmnn, Path(shared)) if name in MODELS else LAYERS[name](pyarmnn) for name in names}
    np.savez(destination, **{f"{name}/{n}": x for name, arrays in answers.items() for n, x in enumerate(arrays)})
