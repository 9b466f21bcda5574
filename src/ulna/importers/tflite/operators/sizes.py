"""Operators that read shapes, or make tensors from them."""

from __future__ import annotations

import numpy as np

from ulna.importers.tflite.call import ANY, FLOAT, INTEGER, NUMBER, PLAIN, Call, binary, operator, unary
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.quantization import zero_points_of
from ulna.ir.sizes import Shape, ceil_div, larger
from ulna.ir.types import INT64
from ulna.ops import compose
from ulna.ops.elementwise import broadcast_shapes
from ulna.ops.random import Random, RandomStream
from ulna.ops.shapes import Iota


def _size_values(call: Call, sizes: Shape, shape: tuple[int, ...] | None = None) -> Tensor:
    check(call.dtype in (np.int32, np.int64), f"sizes are int32 or int64, not {call.dtype}")
    return call.emit.size_values(sizes, call.dtype, shape)


@operator("SHAPE", ANY)
def _shape(call: Call) -> Tensor:
    return _size_values(call, call.input(0).shape)


@operator("RANK", ANY)
def _rank(call: Call) -> Tensor:
    return _size_values(call, (call.input(0).rank,), ())


@operator("BROADCAST_ARGS", INTEGER)
def _broadcast_args(call: Call) -> Tensor:
    return _size_values(call, broadcast_shapes(call.sizes(0, "a shape", 0), call.sizes(1, "a shape", 0)))


@operator("FILL", ANY)
def _fill(call: Call) -> Tensor:
    return compose.broadcast(call.emit, compose.reshape(call.emit, call.input(1), ()), call.sizes(0, "the shape", 0))


@operator("ZEROS_LIKE", NUMBER)
def _zeros_like(call: Call) -> Tensor:
    zero = zero_points_of(call.encoding.quantization if call.encoding else None)
    return compose.broadcast(call.emit, call.emit.constant(zero, call.dtype), call.input(0).shape)


@operator("RANGE", PLAIN)
def _range(call: Call) -> Tensor:
    emit = call.emit
    start, limit, delta = (compose.reshape(emit, call.plain(position), ()) for position in range(3))
    if start.dtype.kind == "i" and delta.value is not None:
        step = call.integer(2, "the step")
        check(step, "its step is 0")
        first, last = call.sizes(0, "the start")[0], call.sizes(1, "the limit")[0]
        count = larger(ceil_div(last - first if step > 0 else first - last, abs(step)), 0)
    else:
        span, stride = (
            compose.cast(emit, x, x.dtype if x.type.is_float else np.float64)
            for x in (binary(emit, "subtract", limit, start), delta)
        )
        steps = unary(emit, "ceil", binary(emit, "divide", span, stride))
        count = larger(emit.sizes_of(compose.cast(emit, steps, INT64), "the range's length")[0], 0)
    return binary(emit, "add", binary(emit, "multiply", emit.add(Iota(count, start.dtype)), delta), start)


@operator("RANDOM_STANDARD_NORMAL", FLOAT, "Random")
@operator("RANDOM_UNIFORM", FLOAT, "Random")
def _random(call: Call) -> Tensor:
    """A seed makes the draws repeatable. They are not LiteRT's."""
    seed = call.scope.translation.request.seed
    if seed is None and (call.options.seed or call.options.seed2):
        seed = call.options.seed * 2**32 + call.options.seed2
    stream = RandomStream(seed, len(call.emit.graph.nodes))
    shape = call.sizes(0, "the shape", 0)
    return call.emit.add(Random("uniform" if call.name == "RANDOM_UNIFORM" else "normal", shape, call.dtype, stream))
