"""Optimizes a sketched graph, and checks that its answers stay the same."""

import numpy as np

from tests.support.graphs import Sketch, random_array, run
from ulna.importers.source import Request
from ulna.ir.limits import Limits
from ulna.ir.quantization import Encoding, Quantization
from ulna.ir.verify import verify
from ulna.ops.compose import move_axis
from ulna.ops.elementwise import Binary, Unary
from ulna.ops.products import Conv
from ulna.ops.window import Window
from ulna.passes import optimize

Q = Quantization(0.05, -3)
STORED = Encoding(np.int8, Q)


def optimized(build, *inputs):
    """The optimized graph and its declined fusions. An input is a float32 shape, or (shape, dtype, quantization)."""
    model = Sketch(build, *[spec if spec and isinstance(spec[0], tuple) else (spec, np.float32) for spec in inputs])
    graph = model.graph(Request())
    declined = optimize(graph, Limits())
    verify(graph)
    rng = np.random.default_rng(0)
    for free in (6, 7):
        shapes = [[free if isinstance(size, str) else size for size in info.shape] for info in model.inputs]
        arrays = [random_array(rng, shape, info.dtype) for shape, info in zip(shapes, model.inputs)]
        off, on = (run(model, *arrays, backends=["reference"], optimize=flag) for flag in (False, True))
        for expected, actual in zip(off, on, strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
    return graph, declined


def titles(build, *inputs):
    return " ".join(node.op.title for node in optimized(build, *inputs)[0].nodes)


def weights(emit, *shape, dtype=np.float32):
    values = random_array(np.random.default_rng(shape), shape, dtype)
    if dtype == np.float32:
        return emit.constant(values / 2)
    return emit.constant(values, quantization=Quantization(tuple(np.linspace(1e-3, 2e-3, shape[0])), 0, 0))


def apply(emit, name, *operands):
    """An elementwise function, with numbers for constants."""
    tensors = [x if hasattr(x, "producer") else emit.constant(x, np.float32) for x in operands]
    return emit.add(Unary(name) if len(tensors) == 1 else Binary(name), *tensors)


def relu(emit, x):
    return emit.add(Unary("clamp", (0, np.inf), x.type.encoding()), x)


def conv(emit, x, outputs=4, kernel=3, same=True, groups=1):
    window = Window.valid((kernel,) * (x.rank - 2))
    taps = weights(emit, outputs, *window.kernel, x.shape[-1] // groups, dtype=x.dtype)
    return emit.add(Conv(window.same(x.shape[1:-1]) if same else window, groups, x.type.encoding()), x, taps)


def conv_first(emit, x, *arguments):
    """A convolution of channels-first tensors, as the ONNX importer spells it."""
    return move_axis(emit, conv(emit, move_axis(emit, x, 1, -1), *arguments), -1, 1)
