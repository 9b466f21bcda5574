"""Identities, slices and concatenations."""

import numpy as np
import pytest

from tests.passes.rewriting import STORED, Q, apply, optimized, relu, titles, weights
from ulna.ir.quantization import Encoding, Quantization
from ulna.ops.compose import (
    broadcast,
    cast,
    concat,
    reshape,
    reverse,
    slice_axis,
    split,
    squeeze_axes,
    stack,
    transpose,
)
from ulna.ops.conversion import Dequantize, Quantize, Reinterpret
from ulna.ops.elementwise import Binary, Unary
from ulna.ops.indexing import Gather, UpdateSlice
from ulna.ops.movement import Pad, Reshape, Slice, Transpose
from ulna.ops.pooling import AveragePool, MaxPool
from ulna.ops.products import FullyConnected
from ulna.ops.resize import Resize
from ulna.ops.window import Window


def clamp(e, x, low, high):
    return e.add(Unary("clamp", (low, high), x.type.encoding()), x)


FLOAT_CASES = {
    "same shape": (lambda e, x: e.add(Reshape(x.shape), x), ""),
    "same order": (lambda e, x: e.add(Transpose((0, 1, 2)), x), ""),
    "whole slice": (lambda e, x: e.add(Slice((0, 0, 0), x.shape, (1, 1, 1)), x), ""),
    "no padding": (lambda e, x: e.add(Pad(((0, 0),) * 3), x), ""),
    "neutral operands": (lambda e, x: apply(e, "add", 0, apply(e, "multiply", x, np.ones(6))), ""),
    "zero minus": (lambda e, x: apply(e, "subtract", 0, x), "subtract"),
    "zero that broadcasts": (lambda e, x: apply(e, "add", x, np.zeros((2, 1, 1, 1))), "add"),
    "square": (lambda e, x: apply(e, "power", x, 2), "square"),
    "inverse root": (lambda e, x: apply(e, "divide", 1, apply(e, "power", apply(e, "exp", x), 0.5)), "exp rsqrt"),
    "scalings": (lambda e, x: apply(e, "divide", apply(e, "multiply", 3, x), 7), "multiply"),
    "reshapes": (lambda e, x: reshape(e, reshape(e, x, [-1]), [-1, 3]), "Reshape"),
    "inverse transposes": (lambda e, x: transpose(e, transpose(e, x, (1, 2, 0)), (2, 0, 1)), ""),
    "transposes": (lambda e, x: transpose(e, transpose(e, x, (1, 2, 0)), (0, 2, 1)), "Transpose"),
    "transposed ones": (lambda e, x: transpose(e, reshape(e, x, (1, -1)), (1, 0)), "Reshape"),
    "slices": (lambda e, x: slice_axis(e, slice_axis(e, x, 2, 5, 5, -1), 2, 1, 2, 2), "Slice"),
    "reversed twice": (lambda e, x: reverse(e, reverse(e, x, [0, 2]), [0, 2]), ""),
    "clamps": (lambda e, x: apply(e, "minimum", apply(e, "maximum", x, -0.5), 0.5), "clamp"),
    "disjoint clamps": (lambda e, x: clamp(e, clamp(e, x, -1, 0), 1, 2), "clamp"),
    "widening cast": (lambda e, x: cast(e, cast(e, x, np.float64), np.float32), ""),
    "narrowing cast": (lambda e, x: cast(e, cast(e, x, np.float16), np.float32), "Cast Cast"),
    "broadcast": (lambda e, x: apply(e, "add", x, broadcast(e, slice_axis(e, x, 1, 0, 1), x.shape)), "Slice add"),
    "function of a broadcast": (lambda e, x: relu(e, broadcast(e, x, (2, *x.shape))), "clamp Broadcast"),
    "twins": (lambda e, x: apply(e, "add", apply(e, "add", x, 2), apply(e, "add", x, 2)), "add add"),
    "dead node": (lambda e, x: [apply(e, "exp", x), x][1], ""),
    "spaced gather": (lambda e, x: e.add(Gather(2), x, e.constant([4, 2, 0])), "Slice"),
    "gather from the end": (lambda e, x: e.add(Gather(0), x, e.constant(-1)), "Slice Reshape"),
    "gather across the end": (lambda e, x: e.add(Gather(2), x, e.constant([-1, 0, 1])), "Gather"),
    "uneven gather": (lambda e, x: e.add(Gather(2), x, e.constant([0, 1, 3])), "Gather"),
    "rejoined": (lambda e, x: concat(e, split(e, x, 2, [1, 2, 3]), 2), ""),
    "rejoined backwards": (lambda e, x: concat(e, split(e, x, 2, [2, 4])[::-1], 2), "Slice Slice Concat"),
    "nested concats": (lambda e, x: concat(e, [concat(e, [x, relu(e, x)], 1), x], 1), "clamp Concat"),
    "one part": (lambda e, x: slice_axis(e, concat(e, [x, relu(e, x)], 1), 1, 4, 4), "clamp"),
    "folded part": (
        lambda e, x: apply(
            e, "exp", slice_axis(e, concat(e, [slice_axis(e, x, 0, 0, 1), weights(e, 1, 4, 6)], 0), 0, 1, 1)
        ),
        "",
    ),
}


@pytest.mark.parametrize("first", [3, "n"])
@pytest.mark.parametrize("case", FLOAT_CASES)
def test_float_rewrites(case, first):
    build, expected = FLOAT_CASES[case]
    assert titles(build, (first, 4, 6)) == expected


OTHER = Encoding(np.int8, Quantization(0.3, 1))
QUANTIZED_CASES = {
    "same parameters": (lambda e, x: e.add(Quantize(STORED), x), ""),
    "through float": (lambda e, x: e.add(Quantize(STORED), e.add(Dequantize(), x)), ""),
    "through a coarser scale": (lambda e, x: e.add(Quantize(STORED), e.add(Quantize(OTHER), x)), "Quantize Quantize"),
    "reinterpreted": (lambda e, x: e.add(Reinterpret(Q), e.add(Reinterpret(None), x)), ""),
    "clamp past the range": (lambda e, x: clamp(e, x, -6.25, 6.5), ""),
    "clamp one step short": (lambda e, x: clamp(e, x, -6.25, 6.45), "clamp"),
    "stored zero": (lambda e, x: e.add(Binary("add", STORED), x, e.constant(0, np.int8, Q)), "add"),
    "average": (lambda e, x: e.add(AveragePool(Window.valid((9, 7)), (), OTHER), x), "reduce_mean"),
    "same size": (lambda e, x: e.add(Resize((9, 7), "linear", "align_corners"), x), ""),
    "same size, shifted": (lambda e, x: e.add(Resize((9, 7), "linear", "tf_half_pixel"), x), "Resize"),
    "one pixel": (
        lambda e, x: e.add(Resize((3, 4), "linear", "half_pixel"), e.add(MaxPool(Window.valid((9, 7))), x)),
        "reduce_max Broadcast",
    ),
    "largest": (lambda e, x: e.add(MaxPool(Window.valid((9, 7))), x), "reduce_max"),
    "padded average": (lambda e, x: e.add(AveragePool(Window.valid((9, 7)).same((9, 7)), (), OTHER), x), "AveragePool"),
}


@pytest.mark.parametrize("case", QUANTIZED_CASES)
def test_quantized_rewrites(case):
    build, expected = QUANTIZED_CASES[case]
    assert titles(build, (("n", 9, 7, 8), np.int8, Q)) == expected


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2, -4])
def test_every_slice_of_a_concat(step):
    def build(e, *parts):
        whole = concat(e, parts, 0)
        counts = {start: len(range(9)[start::step]) for start in range(9)}
        return [slice_axis(e, whole, 0, start, n, step) for start, most in counts.items() for n in range(1, most + 1)]

    optimized(build, (2, 3), (4, 3), (3, 3))


@pytest.mark.parametrize("as_update", [False, True])
def test_an_unrolled_loop_gets_one_list_and_one_input_product(as_update):
    def build(e, x):
        rows = broadcast(e, e.constant(0, np.float32), (6, x.shape[1], 5))
        state = None
        for turn in range(6):
            row = e.add(FullyConnected(), e.add(Gather(0), x, e.constant(turn)), weights(e, 5, 3))
            state = apply(e, "tanh", apply(e, "add", row, state) if state else row)
            row = reshape(e, state, (1, *state.shape))
            if as_update:
                rows = e.add(UpdateSlice(), rows, row, e.constant([turn, 0, 0]))
            else:
                rows = concat(e, [slice_axis(e, rows, 0, 0, turn), row, slice_axis(e, rows, 0, turn + 1, 5 - turn)], 0)
        return rows

    found = titles(build, (6, "n", 3)).split()
    assert (found.count("FullyConnected"), found.count("Concat"), found.count("Broadcast")) == (1, 1, 0)


def test_a_product_is_not_hoisted_for_a_few_rows():
    def build(e, x):
        return [e.add(FullyConnected(), slice_axis(e, x, 0, row, 1), weights(e, 5, 3)) for row in (0, 7)]

    assert titles(build, (8, 3)).count("FullyConnected") == 2


def test_a_row_of_a_stack_is_the_row_itself():
    def build(e, a, b):
        return squeeze_axes(e, slice_axis(e, reshape(e, stack(e, [a, b], 0), (2, -1)), 0, 1, 1), [0])

    graph, _ = optimized(build, (3, 4), (3, 4))
    assert [node.inputs for node in graph.nodes] == [(graph.inputs["x1"],)]


@pytest.mark.parametrize(("dtype", "expected"), [(np.int32, ""), (np.int64, "Cast Cast")])
def test_a_cast_to_complex_is_undone_only_if_the_real_part_holds_every_value(dtype, expected):
    assert titles(lambda e, x: cast(e, cast(e, x, np.complex128), dtype), ((9,), dtype)) == expected
