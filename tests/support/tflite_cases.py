"""Small TFLite models that cover every operator, over its types and its awkward attributes."""

import itertools
import zlib

import numpy as np

from tests.support.tflite_models import (
    NONE,
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    VALID,
    constant,
    given,
    ints,
    like,
    options,
    result,
)
from tests.support.tflite_recurrences import lstms, other_recurrences
from tests.support.tflite_samples import F32, I32, I64, MOVED, QUANTIZED, REALS, WEIGHTED, one, sample, weighted, wider
from tests.support.tflite_stablehlo import stablehlo

FAMILIES = [lstms, other_recurrences, stablehlo]


def family(function):
    FAMILIES.append(function)
    return function


def all_cases():
    return [case for make in FAMILIES for case in make(np.random.default_rng(zlib.crc32(make.__name__.encode())))]


def _fixed_range(x, signed):
    """The output quantization that LiteRT demands for results in [0, 1] or [-1, 1]."""
    dtype = x.value.dtype
    if not x.quantization or dtype == np.int16:
        return result(dtype, x.quantization and (2**-15, 0))
    return result(dtype, (2**-7, int(np.iinfo(dtype).min) + 128) if signed else (2**-8, int(np.iinfo(dtype).min)))


@family
def unary(rng):
    shapes = itertools.cycle([(3, 37), (), (2, 1, 3, 2, 5), (19,), (1, 5, 3, 7)])
    kinds = {
        "ABS": "float32 q8 q16 int32 int16", "CEIL": "float32", "COS": "float32", "ELU": "float32 q8",
        "EXP": "float32 q8 q16", "FLOOR": "float32", "HARD_SWISH": "float32 q8 qu8", "LOG": "float32 q8 q16",
        "LOGICAL_NOT": "bool", "NEG": "float32 int32 int64", "RELU": REALS, "RELU6": REALS,
        "RELU_0_TO_1": "float32 q8 qu8", "RELU_N1_TO_1": "float32 q8 qu8", "ROUND": "float32",
        "RSQRT": "float32 q8 q16", "SIGN": "float32 float64 int32", "SIN": "float32", "SQRT": "float32 q8 q16",
        "SQUARE": "float32", "ZEROS_LIKE": "float32 int32 int64",
    }  # fmt: skip
    for name, listed in kinds.items():
        for kind in listed.split():
            x = sample(rng, kind, next(shapes), positive=name in ("LOG", "RSQRT", "SQRT"))
            # LiteRT interpolates 16-bit functions from 513 points.
            yield one(
                name, kind, [x], wider(x, 1.3), steps=24 if kind == "q16" and name in ("EXP", "LOG", "RSQRT") else 1
            )
    for kind in REALS.split():
        x = sample(rng, kind, (5, 11))
        yield one("LOGISTIC", kind, [x], _fixed_range(x, False), steps=4 if kind == "q16" else 1)
        yield one("TANH", kind, [x], _fixed_range(x, True), steps=8 if kind == "q16" else 1)
        yield one("LEAKY_RELU", kind, [x], wider(x, 0.8), options("LeakyRelu", alpha=0.3))
        yield one(
            "SOFTMAX", kind, [x], _fixed_range(x, False), options("Softmax", beta=0.7), steps=8 if kind == "q16" else 1
        )
    for kind, approximate in itertools.product(["float32", "q8", "qu8"], [False, True]):
        x = sample(rng, kind, (40,))
        yield one("GELU", f"{kind}-{approximate}", [x], wider(x, 1), options("Gelu", approximate=approximate))
    for name, kind in itertools.product(["REAL", "IMAG", "COMPLEX_ABS"], ["complex64", "complex128"]):
        yield one(name, kind, [sample(rng, kind, (3, 4))], result(np.finfo(kind).dtype))
    yield one("TANH", "empty", [sample(rng, F32, (2, 0, 3))], result(F32))
    yield one("ROUND", "ties", [given(np.arange(-3, 3, 0.5, F32))], result(F32))
    yield one(
        "FAKE_QUANT", "", [sample(rng, F32, (50,))], result(F32), options("FakeQuant", min=-1.1, max=3, numBits=6)
    )
    for kind in ("float32", "int32"):
        table = options("Bucketize", boundaries=[-2.0, 0.0, 3.0])
        yield one("BUCKETIZE", kind, [sample(rng, kind, (4, 5))], result(I32), table)


@family
def binary(rng):
    pairs = [((2, 1, 5), (3, 1)), ((), (7,)), ((2, 3, 4, 5), (5,)), ((4, 9), (4, 9)), ((1, 3, 1, 2), (2, 1, 4, 1))]
    shapes = itertools.cycle(pairs)
    kinds = {
        "ADD": MOVED, "SUB": MOVED, "MUL": MOVED + " complex64 uint32", "DIV": "float32 int32 qu8 q8",
        "FLOOR_DIV": "float32 int32 int16 int8", "FLOOR_MOD": "float32 int32 int64 int16 int8", "POW": "float32 int32",
        "SQUARED_DIFFERENCE": "float32 int32 q8", "PRELU": "float32 q8 qu8", "MAXIMUM": MOVED, "MINIMUM": MOVED,
        "LOGICAL_AND": "bool", "LOGICAL_OR": "bool", "BITWISE_XOR": "int8 uint16 int32", "RIGHT_SHIFT": "int16 uint32",
    }  # fmt: skip
    activations = itertools.cycle([NONE, RELU, RELU6, RELU_N1_TO_1, NONE])
    for name, listed in kinds.items():
        for kind in listed.split():
            left, right = pairs[2] if name == "PRELU" else next(shapes)
            a = sample(rng, kind, left, positive=name == "POW")
            b = sample(rng, kind, right, positive=name in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "POW", "RIGHT_SHIFT"))
            table = None
            if name in ("ADD", "SUB", "MUL", "DIV"):
                table = options(name.title(), fusedActivationFunction=next(activations) * (kind != "complex64"))
                if b.quantization:
                    b.quantization = (b.quantization[0] * 0.7, b.quantization[1])
            yield one(name, kind, [a, b], like(a) if name in ("MAXIMUM", "MINIMUM") else wider(a, 2.1), table)
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        for kind in ["float32", "int32", "int64", "q8", "qu8"] + ["bool"] * (name in ("EQUAL", "NOT_EQUAL")):
            yield one(name, kind, [sample(rng, kind, shape) for shape in next(shapes)], result(bool))
    for name in ("ATAN2", "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"):
        yield one(name, "float32", [sample(rng, F32, (3, 5)) for _ in range(2)], result(F32))
    for name in ("STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT"):
        yield one(name, "int32", [sample(rng, I32, (3, 5), positive=True) for _ in range(2)], result(I32))
    for label, pair in {"rank5": ((2, 1, 3, 1, 2), (4, 1, 5, 1)), "empty": ((0, 3), (3,)), "scalars": ((), ())}.items():
        yield one("ADD", label, [sample(rng, F32, shape) for shape in pair], result(F32), options("Add"))
    for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
        yield one(name, "signs", [given(I32([7, -7, 7, -7, 6])), given(I32([2, 2, -2, -2, -3]))], result(I32))
    for kind, counts in [(I32, [-1, 3, 40]), (np.uint32, [31, 32, 99])]:
        yield one("RIGHT_SHIFT", counts, [given(I32([-77] * 3).astype(kind)), given(kind(counts))], result(kind))
    x = sample(rng, "q8", (9,))
    yield one("MAXIMUM", "plain-constant", [x, constant(np.int8(3))], like(x), steps=0)
    yield one(
        "SELECT", "single", [given([[True]]), sample(rng, F32, (1,)), sample(rng, F32, ())], result(F32, shape=(1,))
    )
    for kind in ("float32", "int32"):
        yield one("ADD_N", kind, [sample(rng, kind, (3, 4)) for _ in range(4)], result(kind))
    for kind in [*MOVED.split(), "bool"]:
        a, b = sample(rng, kind, (3, 3)), sample(rng, kind, (3, 3))
        yield one("SELECT", kind, [sample(rng, bool, (3,)), a, b], like(a))
        yield one("SELECT_V2", kind, [sample(rng, bool, (2, 1, 3)), a, sample(rng, kind, ())], like(a))


@family
def conversions(rng):
    kinds = ["float32", "float16", "float64", "int32", "int64", "uint8", "int8", "int16", "uint32", "bool", "complex64"]
    for source, target in zip(kinds * 2, kinds[1:] + kinds[:1] + kinds[4:] + kinds[:4]):
        yield one("CAST", f"{source}-{target}", [sample(rng, source, (9,), positive=source != "bool")], result(target))
    yield one("CAST", "negative", [sample(rng, F32, (9,))], result(I32))
    for source, target in [("float32", "uint8"), ("float32", "int8"), ("float16", "int16"), ("float64", "uint16")]:
        far = given(np.array([-6e4, -300, -1.5, 1.5, 300, 6e4, np.inf], source))
        yield one("CAST", f"{source}-{target}-saturating", [far], result(target))
    yield one("QUANTIZE", "wide-constant", [constant(I32([5, -9]), (0.5, 0))], result(np.int8, (0.25, 0)))
    for kind in QUANTIZED:
        yield one("QUANTIZE", kind, [sample(rng, F32, (4, 9))], result(*QUANTIZED[kind]))
        yield one("DEQUANTIZE", kind, [sample(rng, kind, (4, 9))], result(F32))
    for source, target in [("q8", "qu8"), ("qu8", "q8"), ("q16", "q8"), ("q8", "q16")]:
        yield one("QUANTIZE", f"{source}-{target}", [sample(rng, source, (33,))], result(*QUANTIZED[target]))
    yield one("QUANTIZE", "q16-q32", [sample(rng, "q16", (33,))], result(I32, (3e-5, 0)))
    per_axis = ([0.02, 0.03, 0.05], [1, 0, -4], 1)
    yield one("QUANTIZE", "per-axis", [sample(rng, F32, (2, 3, 4))], result(np.int8, per_axis, (2, 3, 4)))
    yield one("DEQUANTIZE", "per-axis", [given(sample(rng, "q8", (2, 3, 4)).value, per_axis)], result(F32))
    yield one("DEQUANTIZE", "float16", [sample(rng, "float16", (7,))], result(F32))


@family
def convolutions(rng):
    windows = [
        {"padding": SAME, "strideH": 2, "strideW": 1, "fusedActivationFunction": RELU6},
        {"padding": VALID, "strideH": 1, "strideW": 3},
        {"padding": SAME, "strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3},
    ]
    for kind, (number, window) in itertools.product(WEIGHTED, enumerate(windows)):
        *inputs, y, more = weighted(rng, kind, (2, 8, 7, 6), (10, 3, 2, 6))
        yield one("CONV_2D", f"{kind}-{number}", inputs, y, options("Conv2D", **window), **more)
        *inputs, y, more = weighted(rng, kind, (2, 8, 7, 5), (1, 3, 2, 5 * (number + 1)), axis=3)
        table = options("DepthwiseConv2D", depthMultiplier=number + 1, **window)
        yield one("DEPTHWISE_CONV_2D", f"{kind}-{number}", inputs, y, table, **more)
    for kind in ("float32", "q8"):
        *inputs, y, more = weighted(rng, kind, (1, 5, 5, 6), (9, 3, 3, 2))
        yield one("CONV_2D", f"{kind}-groups", inputs, y, options("Conv2D", **windows[0]), **more)
    spreads = [(SAME, 2, 3, (8, 10)), (SAME, 2, 4, (7, 9)), (VALID, 3, 2, (11, 14)), (VALID, 2, 3, (10, 11))]
    for kind, (padding, stride, taps, space) in itertools.product(WEIGHTED[:5], spreads):
        x, weights, bias, y, more = weighted(rng, kind, (2, 4, 5, 3), (5, taps, taps, 3))
        table = options(
            "TransposeConv", padding=padding, strideH=stride, strideW=stride, fusedActivationFunction=padding
        )
        yield one("TRANSPOSE_CONV", f"{kind}-{space}", [ints(2, *space, 5), weights, x, bias], y, table, **more)
    for padding, space in ((SAME, (6, 4, 9)), (VALID, (6, 6, 9))):
        table = options("Conv3D", padding=padding, strideD=2, strideH=1, strideW=2, dilationHFactor=2)
        *inputs, y, _ = weighted(rng, "float32", (2, 5, 6, 7, 3), (2, 2, 3, 3, 4), axis=4)
        yield one("CONV_3D", padding, inputs, y, table)
        x, weights, bias, y, _ = weighted(rng, "float32", (1, 3, 4, 5 - padding, 3), (2, 2, 3, 4, 3), axis=3)
        yield one("CONV_3D_TRANSPOSE", padding, [ints(1, *space, 4), weights, x, bias], y, table)
    x, weights, bias, _, _ = weighted(rng, "float32", (1, 5, 4, 3), (2, 2, 2, 3))
    y = result(F32, shape=(1, 10, 8, 2))
    yield one("Convolution2DTransposeBias", "", [x, weights, bias], y, I32([1, 2, 2]).tobytes(), mode="default")


@family
def products(rng):
    for kind, per_axis in itertools.product(WEIGHTED, [False, True]):
        x, weights, bias, y, more = weighted(rng, kind, (2, 3, 20), (7, 20 if per_axis else 30), per_axis=per_axis)
        table = options("FullyConnected", keepNumDims=per_axis, fusedActivationFunction=RELU * per_axis)
        yield one("FULLY_CONNECTED", f"{kind}-{per_axis}", [x, weights, None if per_axis else bias], y, table, **more)
    table = options("FullyConnected")
    yield one(
        "FULLY_CONNECTED", "computed", [sample(rng, F32, shape) for shape in [(2, 5), (3, 5), (3,)]], result(F32), table
    )
    for kind, left, right in itertools.product(["float32", "q8", "q16"], [False, True], [False, True]):
        a = sample(rng, kind, (2, 1, 6, 5) if left else (2, 1, 5, 6))
        b = sample(rng, kind, (3, 4, 6) if right else (3, 6, 4), role=constant if left else given)
        b.quantization = b.quantization and (b.quantization[0], 0)
        yield one(
            "BATCH_MATMUL",
            f"{kind}-{left}-{right}",
            [a, b],
            wider(a, 12),
            options("BatchMatMul", adjX=left, adjY=right),
            steps=1 + (kind == "q16"),
        )
    x, weights, _, y, more = weighted(rng, "dynamic", (2, 3, 20), (20, 7), axis=1, per_axis=False)
    yield one("BATCH_MATMUL", "dynamic", [x, weights], y, options("BatchMatMul"), **more)
    a, b = (given(sample(rng, "q8", shape).value, (1.0, 3)) for shape in [(2, 3, 4), (4, 5)])
    yield one("BATCH_MATMUL", "sums", [a, b], result(I32, (1.0, 0)), options("BatchMatMul"), steps=0)


@family
def pictures(rng):
    windows = [(SAME, 3, 2, 2, RELU), (VALID, 2, 4, 1, NONE), (SAME, 40, 15, 3, NONE)]
    for name, kinds in {"AVERAGE_POOL_2D": REALS, "MAX_POOL_2D": REALS, "L2_POOL_2D": "float32"}.items():
        for kind, (padding, height, width, stride, activation) in itertools.product(kinds.split(), windows):
            x = sample(rng, kind, (2, 7, 6, 5))
            table = options(
                "Pool2D", padding=padding, filterHeight=height, filterWidth=width, strideH=stride, strideW=2
            )
            table.fusedActivationFunction = activation
            yield one(name, f"{kind}-{height}", [x], like(x), table)
    for name, kind in itertools.product(["ResizeBilinear", "ResizeNearestNeighbor"], REALS.split()):
        for size, corners, centres in [((9, 4), False, False), ((11, 1), True, False), ((3, 14), False, True)]:
            x, table = sample(rng, kind, (2, 5, 7, 3)), options(name, alignCorners=corners, halfPixelCenters=centres)
            builtin = "RESIZE_BILINEAR" if name == "ResizeBilinear" else "RESIZE_NEAREST_NEIGHBOR"
            # LiteRT's 16-bit kernel has positions with 10 bits after the point.
            steps = 400 if kind == "q16" and name == "ResizeBilinear" else 1
            yield one(builtin, f"{kind}-{size}", [x, ints(size)], like(x), table, mode="reference", steps=steps)
    for kind in ("float32", "q8", "qu8"):
        x = sample(rng, kind, (2, 3, 11))
        yield one("L2_NORMALIZATION", kind, [x], _fixed_range(x, True), options("L2Norm"))
        y = result(x.value.dtype, x.quantization and (1 / 16, np.iinfo(x.value.dtype).max))
        yield one("LOG_SOFTMAX", kind, [x], y)
    for radius in (0, 2, 20):
        table = options("LocalResponseNormalization", radius=radius, bias=1.5, alpha=0.2, beta=0.75)
        yield one("LOCAL_RESPONSE_NORMALIZATION", radius, [sample(rng, F32, (2, 2, 3, 9))], result(F32), table)
    for shape, lengths in [((3, 1, 16), (1, 16)), ((2, 5, 6), (8, 4)), ((4, 4), (2, 8))]:
        yield one("RFFT2D", lengths, [sample(rng, F32, shape), ints(lengths)], result(np.complex64))


@family
def reductions(rng):
    choices = itertools.cycle([([1, 2], True), ([-1], False), ([0, -4, 3], False), ([0, 1, 2, 3], False), (1, True)])
    kinds = {
        "MEAN": MOVED, "SUM": MOVED, "REDUCE_MAX": MOVED, "REDUCE_MIN": MOVED, "REDUCE_PROD": "float32 int32 int64",
        "REDUCE_ANY": "bool", "REDUCE_ALL": "bool",
    }  # fmt: skip
    for name, listed in kinds.items():
        for kind in listed.split():
            (axes, keep), x = next(choices), sample(rng, kind, (2, 3, 2, 3))
            y = wider(x, 4 if name == "SUM" else 0.7) if name in ("MEAN", "SUM") else like(x)
            yield one(name, kind, [x, ints(axes)], y, options("Reducer", keepDims=keep))
    x = sample(rng, "q8", (6, 2))
    yield one("REDUCE_PROD", "q8", [x, ints([1])], wider(x, 4), options("Reducer"))
    for label, shape, axes in [("no-axes", (2, 3), []), ("scalar", (), []), ("empty", (2, 0), [1])]:
        yield one("SUM", label, [sample(rng, F32, shape), ints(axes)], result(F32), options("Reducer"))
    for name, kind in itertools.product(["ArgMax", "ArgMin"], ["float32", "q8", "qu8", "int32", "bool"]):
        axis, dtype, code = (-1, I32, 2) if kind in ("float32", "qu8") else (1, I64, 4)
        table = options(name, outputType=code)
        yield one(f"ARG_{name[3:].upper()}", kind, [sample(rng, kind, (2, 9, 4)), ints([axis])], result(dtype), table)
    for kind, exclusive, reverse in itertools.product(["float32", "int64"], [False, True], [False, True]):
        table = options("Cumsum", exclusive=exclusive, reverse=reverse)
        yield one(
            "CUMSUM", f"{kind}-{exclusive}-{reverse}", [sample(rng, kind, (2, 5, 3)), ints(-2)], result(kind), table
        )
    for kind in MOVED.split():
        x = sample(rng, kind, (3, 12))
        yield one("TOPK_V2", kind, [x, ints(5)], [like(x), result(I32)])


@family
def movement(rng):
    for kind in MOVED.split():

        def moved(name, shape, *others, table=None, outputs=1, kind=kind):
            x = sample(rng, kind, shape)
            return one(name, kind, [x, *others], [like(x) for _ in range(outputs)], table, steps=0)

        yield moved("RESHAPE", (2, 3, 4), ints(4, -1))
        yield moved("SQUEEZE", (1, 3, 1, 2), table=options("Squeeze", squeezeDims=[-2] if "q" in kind else []))
        yield moved("EXPAND_DIMS", (2, 3), ints(-1))
        yield moved("TRANSPOSE", (2, 3, 4, 1, 5), ints(4, 0, -2, 2, 1))
        yield moved("REVERSE_V2", (2, 3, 4), ints(1, 2))
        if kind != "int64":
            yield moved("UNPACK", (2, 3, 4), table=options("Unpack", num=3, axis=-2), outputs=3)
        yield moved("SPLIT_V", (2, 7), ints(2, -1, 0), ints(-1), table=options("SplitV", numSplits=3), outputs=3)
        yield moved("SLICE", (3, 4, 5), ints(1, 0, 2), ints(2, -1, -1))
        yield moved("PAD", (2, 3, 2), ints([[0, 1], [2, 0], [1, 1]]))
        yield moved(
            "PADV2",
            (2, 3),
            ints([[1, 0], [2, 3]], dtype=I64),
            sample(rng, kind, (), role=given if "8" in kind else constant),
        )
        yield moved("MIRROR_PAD", (3, 4), ints([[2, 1], [0, 3]]), table=options("MirrorPad", mode=int("q" in kind)))
        yield moved("TILE", (2, 1, 3), ints(2, 3, 1))
        yield moved("BROADCAST_TO", (3, 1), ints(2, 3, 4))
        yield moved("BATCH_TO_SPACE_ND", (12, 2, 3, 2), ints(2, 3), ints([[1, 0], [2, 1]]))
        yield moved("SPACE_TO_BATCH_ND", (2, 5, 3), ints([3]), ints([[1, 3]]))
        yield moved("GATHER", (3, 4, 2), given(I32([[3, 0], [1, 1]])), table=options("Gather", axis=-2))
        yield moved("GATHER_ND", (3, 4, 2), given(I64([[2, 3], [0, 1]])))
        if kind != "q16":
            yield moved("DEPTH_TO_SPACE", (2, 2, 3, 8), table=options("DepthToSpace", blockSize=2))
            yield moved("SPACE_TO_DEPTH", (2, 6, 3, 2), table=options("SpaceToDepth", blockSize=3))
        x = sample(rng, kind, (2, 6))
        yield one("SPLIT", kind, [ints(-1), x], [like(x) for _ in range(3)], options("Split", numSplits=3), steps=0)
        parts = [sample(rng, kind, (2, size, 3)) for size in (1, 0, 4)]
        yield one("CONCATENATION", kind, parts, like(x), options("Concatenation", axis=-2), steps=0)
        parts = [sample(rng, kind, (2, 3)) for _ in range(3)]
        yield one("PACK", kind, parts, like(x), options("Pack", valuesCount=3, axis=-1), steps=0)
    a, b = sample(rng, "qu8", (2, 3)), given(sample(rng, "qu8", (2, 5)).value, (0.011, 9))
    yield one("CONCATENATION", "scales", [a, b], wider(a, 1.5), options("Concatenation", axis=1))
    parts = [given(I32([1, 2]), (0.5, 0)), constant(I32([3]), (0.5, 0))]
    for label, quantization in {"wide": (0.5, 0), "wide-to-plain": None}.items():
        yield one("CONCATENATION", label, parts, result(I32, quantization), options("Concatenation"), steps=0)
    yield one("RESHAPE", "empty", [sample(rng, F32, (0, 4, 3)), ints(0, -1, 2)], result(F32))
    inputs = [sample(rng, F32, (6,)), constant(F32([2, 3]))]
    yield one("RESHAPE", "option-over-floats", inputs, result(F32), options("Reshape", newShape=[3, 2]))
    yield one("RESHAPE", "option", [sample(rng, F32, (6,))], result(F32), options("Reshape", newShape=[2, -1]))
    yield one("RESHAPE", "scalar", [sample(rng, F32, (1, 1)), ints([])], result(F32))
    yield one("RESHAPE", "given", [sample(rng, F32, (6,)), given(I32([-1, 2]))], result(F32))
    yield one("TRANSPOSE", "empty", [sample(rng, F32, (2, 0)), ints(1, 0)], result(F32))


@family
def strided_slices(rng):
    masks = [
        {},
        {"beginMask": 5, "endMask": 2},
        {"shrinkAxisMask": 2},
        {"ellipsisMask": 1, "endMask": 4},
        {"newAxisMask": 2, "shrinkAxisMask": 1},
        {"ellipsisMask": 2, "newAxisMask": 4},
    ]
    bounds = [
        ([1, -3, 0], [3, 9, -1], [1, 1, 2]),
        ([2, 1, -1], [-9, 2, 0], [-1, 1, -2]),
        ([0, 2, 3], [1, 3, 1], [1, 1, 1]),
    ]
    kinds = itertools.cycle([*MOVED.split(), "bool"])
    for (first, mask), (second, (begin, end, strides)) in itertools.product(enumerate(masks), enumerate(bounds)):
        if mask.get("shrinkAxisMask") == 1:
            strides = [1, *strides[1:]]
        x, table = sample(rng, next(kinds), (3, 4, 5, 4)), options("StridedSlice", **mask)
        yield one(
            "STRIDED_SLICE", f"{first}-{second}", [x, ints(begin), ints(end), ints(strides)], like(x), table, steps=0
        )
    inputs = [sample(rng, F32, (5, 6)), ints(1, -3), ints(3, 3), ints(2, 1)]
    yield one("STRIDED_SLICE", "offset", inputs, result(F32), options("StridedSlice", offset=True))


@family
def indexing(rng):
    x = sample(rng, F32, (2, 3, 4))
    yield one("GATHER", "batch", [x, given(I32([[3, 0], [1, 2]]))], like(x), options("Gather", axis=2, batchDims=-1))
    yield one("GATHER", "scalar", [x, ints(2)], like(x), options("Gather", axis=1))
    ids = given(I32([4, 0, 4, 2]))
    yield one("EMBEDDING_LOOKUP", "float32", [ids, sample(rng, F32, (5, 2, 3), role=constant)], result(F32))
    for kind, per_axis in itertools.product(["q8", "int4"], [False, True]):
        table = weighted(rng, kind, (), (5, 6), per_axis=per_axis)[1]
        yield one("EMBEDDING_LOOKUP", f"{kind}-{per_axis}", [ids, table], result(F32))
    for kind in ("float32", "int32", "int64", "int8", "uint8"):
        yield one(
            "SCATTER_ND", kind, [given(I32([[1], [3], [1]])), sample(rng, kind, (3, 2)), ints(5, 2)], result(kind)
        )
        inputs = [given(I32([[0, 1], [2, 2]])), ints(3, 4), sample(rng, kind, (2,)), sample(rng, kind, ())]
        yield one("SPARSE_TO_DENSE", kind, inputs, result(kind), options("SparseToDense"))
        on, off, axis = sample(rng, kind, ()), sample(rng, kind, ()), {"float32": -1, "int32": 0}.get(kind, 1)
        yield one(
            "ONE_HOT",
            kind,
            [given(I32([[0, 3], [-1, 7]])), ints(4), on, off],
            result(kind),
            options("OneHot", axis=axis),
        )
        yield one("MATRIX_DIAG", kind, [sample(rng, kind, (2, 3))], result(kind))
        yield one("MATRIX_SET_DIAG", kind, [sample(rng, kind, (2, 4, 3)), sample(rng, kind, (2, 3))], result(kind))
    for kind in ("float32", "int32", "int64", "int8", "bool"):
        inputs = [sample(rng, kind, (4, 5)), sample(rng, kind, (2, 3)), given(I32([1, 9]))]
        yield one("DYNAMIC_UPDATE_SLICE", kind, inputs, result(kind))
        yield one("WHERE", kind, [sample(rng, kind, (3, 4, 2))], result(I64))
        yield one("FILL", kind, [ints(2, 3), sample(rng, kind, ())], result(kind))
    for kind in ("int32", "float32"):
        yield one(
            "UNIQUE", kind, [given(np.array([4, 1, 4, 7, 1, 0], kind))], [result(kind), result(I32)], options("Unique")
        )
    table = weighted(rng, "q8", (), (5, 6), axis=1)[1]
    yield one("GATHER", "per-axis", [table, ids], like(table, shape=(4, 6)), options("Gather"), steps=0)
    yield one("SEGMENT_SUM", "empty", [sample(rng, F32, (0, 2)), given(I32([]))], result(F32))
    yield one("WHERE", "none", [given(np.zeros(5, bool))], result(I64))
    for kind in ("float32", "int32"):
        yield one("SEGMENT_SUM", kind, [sample(rng, kind, (5, 2)), given(I32([0, 0, 1, 2, 2]))], result(kind))
        for name in ("SUM", "PROD", "MAX", "MIN"):
            inputs = [sample(rng, kind, (5, 2)), given(I32([3, 0, -1, 3, 1])), ints([4])]
            yield one(f"UNSORTED_SEGMENT_{name}", kind, inputs, result(kind))
        table = options("ReverseSequence", seqDim=0, batchDim=2)
        yield one("REVERSE_SEQUENCE", kind, [sample(rng, kind, (4, 2, 3)), given(I32([4, 1, 3]))], result(kind), table)
    for kind, numbers in [
        ("int32", (2, 11, 3)),
        ("int64", (5, -4, -2)),
        ("float32", (0.5, 3, 0.75)),
        ("int32", (3, 3, 1)),
    ]:
        for role in (given, constant):
            yield one("RANGE", f"{numbers}-{role.__name__}", [role(np.array(n, kind)) for n in numbers], result(kind))
    yield one("SHAPE", "int64", [x], result(I64), options("Shape", outType=4))
    yield one("RANK", "", [x], result(I32))
    yield one("BROADCAST_ARGS", "", [given(I32([2, 1, 4])), ints(3, 1)], result(I32))
    corners = rng.random((30, 2))
    boxes, scores = given(np.hstack([corners, corners + 0.4]).astype(F32)), given(rng.random(30, F32))
    settings = [boxes, scores, ints(25), constant(F32(0.4)), constant(F32(0.2))]
    yield one("NON_MAX_SUPPRESSION_V4", "", settings, [result(I32), result(I32)])
    for sigma in (0, 0.5):
        yield one(
            "NON_MAX_SUPPRESSION_V5", sigma, [*settings, constant(F32(sigma))], [result(t) for t in (I32, F32, I32)]
        )
