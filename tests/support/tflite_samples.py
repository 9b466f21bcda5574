"""Sample tensors for small TFLite models, and the `Case` that holds one such model."""

from dataclasses import dataclass

import numpy as np

from tests.support.tflite_models import (
    Op,
    Subgraph,
    constant,
    given,
    like,
    result,
    write,
)

F32, I32, I64 = np.float32, np.int32, np.int64
QUANTIZED = {"q8": (np.int8, (0.031, -7)), "qu8": (np.uint8, (0.027, 120)), "q16": (np.int16, (1.1e-4, 0))}
REALS = "float32 q8 qu8 q16"
MOVED = "float32 q8 qu8 q16 int32 int64"


@dataclass
class Case:
    """`steps` is how far a quantized result may lie from LiteRT's, and `error` a float one, as a share of its range."""

    name: str
    subgraphs: list
    mode: str = "builtin"
    steps: int = 1
    error: float = 2e-5

    @property
    def inputs(self):
        return [spec.value for spec in self.subgraphs[0].inputs]

    @property
    def data(self):
        return write(*self.subgraphs)


def one(name, label, inputs, outputs, table=None, intermediates=(), **more):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return Case(
        f"{name}-{label}".replace(" ", ""), [Subgraph([Op(name, inputs, outputs, table, intermediates)])], **more
    )


def sample(rng, kind, shape, positive=False, role=given):
    """A tensor of a NumPy type or of a kind in `QUANTIZED`, with values of a few units."""
    dtype, quantization = QUANTIZED.get(kind, (kind, None))
    dtype = np.dtype(dtype)
    if quantization:
        low = quantization[1] + np.iinfo(dtype).max // 16 if positive else np.iinfo(dtype).min
        value = rng.integers(low, np.iinfo(dtype).max, shape, endpoint=True)
    elif dtype.kind in "iub":
        value = rng.integers(1 if positive else -9 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 10, shape)
    else:
        value = rng.uniform(0.2 if positive else -4, 4, shape) + (1j * rng.random(shape) if dtype.kind == "c" else 0)
    return role(np.asarray(value).astype(dtype), quantization)


def wider(x, factor):
    """A result like `x`, with `factor` times its range."""
    if not x.quantization:
        return like(x)
    return result(x.value.dtype, (x.quantization[0] * factor, x.quantization[1] + 3 * (x.value.itemsize == 1)))


def packed(values, bits):
    """Integers of a few bits each, the first in the low bits."""
    flat = np.unpackbits(values.astype(np.int8).reshape(-1, 1).view(np.uint8), 1, bitorder="little")[:, :bits]
    return np.packbits(flat.ravel(), bitorder="little").tobytes()


WEIGHTED = ["float32", "dynamic", "q8", "qu8", "q16", "int4"]


def weighted(rng, kind, x_shape, weight_shape, axis=0, per_axis=True):
    """The input, weights, bias and result of a product in one of the `WEIGHTED` forms, and how to compare it."""
    x = sample(rng, {"dynamic": "float32", "int4": "q8"}.get(kind, kind), x_shape)
    outputs = weight_shape[axis]
    size = (np.prod(weight_shape) / outputs) ** -0.5
    bias = rng.uniform(-1, 1, outputs)
    if kind == "float32":
        return x, constant(rng.uniform(-size, size, weight_shape).astype(F32)), constant(bias.astype(F32)), like(x), {}
    most = 7 if kind == "int4" else 127
    values = rng.integers(-most, most + 1, weight_shape)
    scales = rng.uniform(0.5, 1, outputs if per_axis and kind != "qu8" else 1).astype(F32) * F32(size / most)
    weights = constant(values.astype(np.int8), (scales, 0, axis))
    if kind == "qu8":
        weights = constant((values + 128).astype(np.uint8), (scales, 131))
    if kind == "int4":
        weights.element, weights.stored = "int4", packed(values, 4)
    if kind == "dynamic":  # LiteRT also quantizes the input while it runs.
        return x, weights, constant(bias.astype(F32)), like(x), {"error": 0.02}
    steps = scales * F32(x.quantization[0])
    bias = constant(np.rint(bias / steps).astype(I64 if kind == "q16" else I32), (steps, 0))
    # With 64-bit sums, LiteRT keeps only 16 bits of the multiplier.
    return x, weights, bias, wider(x, 1.2), {"steps": 2 if kind == "q16" else 1}
