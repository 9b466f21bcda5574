"""A channels-first network pays for one transpose on the way in, and at most one on the way out."""

import numpy as np
import pytest

from tests.passes.rewriting import STORED, Q, apply, conv_first, relu, titles, weights
from ulna.ops.compose import concat, move_axis, pad, reduce, reshape, slice_axis, split, transpose
from ulna.ops.conversion import Dequantize, Quantize
from ulna.ops.products import FullyConnected
from ulna.ops.reduction import Normalize, Softmax


def shuffle(e, x):
    return reshape(e, move_axis(e, reshape(e, x, (x.shape[0], 2, 2, *x.shape[2:])), 1, 2), x.shape)


def squeeze_and_excite(e, x):
    pooled = reduce(e, x, "mean", (2, 3), True)
    return apply(e, "multiply", x, apply(e, "logistic", conv_first(e, relu(e, conv_first(e, pooled, 2, 1)), 4, 1)))


def dense_excite(e, x):
    gate = e.add(FullyConnected(), reduce(e, x, "mean", (2, 3), False), weights(e, 4, 4))
    return apply(e, "multiply", reshape(e, gate, (-1, 4, 1, 1)), x)


def normalize_groups(e, x, groups):
    return reshape(e, e.add(Normalize("layer", 1e-5), reshape(e, x, (x.shape[0], groups, -1))), x.shape)


BETWEEN = {
    "instance norm": lambda e, x: normalize_groups(e, x, 4),
    "group norm": lambda e, x: normalize_groups(e, relu(e, x), 2),
    "activation": relu,
    "per channel": lambda e, x: apply(e, "prelu", x, weights(e, 4, 1, 1)),
    "residual": lambda e, x: apply(e, "add", x, conv_first(e, relu(e, x))),
    "concat": lambda e, x: concat(e, [x, conv_first(e, x)], 1),
    "slice": lambda e, x: slice_axis(e, x, 1, 1, 2),
    "pad": lambda e, x: pad(e, x, [(0, 0), (1, 0), (0, 2), (0, 0)], 1.5),
    "softmax": lambda e, x: e.add(Softmax(1), x),
    "quantized": lambda e, x: e.add(Dequantize(), e.add(Quantize(STORED), apply(e, "multiply", x, 0))),
    "spatial gate": lambda e, x: apply(e, "multiply", reduce(e, x, "max", [1], True), x),
    "excite": squeeze_and_excite,
    "dense excite": dense_excite,
    "one dimension": lambda e, x: reshape(e, conv_first(e, reshape(e, x, (x.shape[0], 4, -1))), x.shape),
}


@pytest.mark.parametrize("shape", [(1, 3, 5, 6), (2, 3, 5, 6), ("n", 3, "h", "w")], ids=str)
@pytest.mark.parametrize("case", BETWEEN)
def test_transposes_cancel(case, shape):
    found = titles(lambda e, x: conv_first(e, BETWEEN[case](e, conv_first(e, x))), shape).split()
    assert found.count("Transpose") == 2
    assert found[0] == found[-1] == "Transpose"


def test_a_residual_from_the_input_reuses_its_transpose():
    found = titles(lambda e, x: conv_first(e, apply(e, "add", x, conv_first(e, x))), (1, 4, 5, 6))
    assert found == "Transpose Conv add Conv Transpose"


@pytest.mark.parametrize("batch", [1, "n"])
def test_a_channel_shuffle_moves_only_channels(batch):
    def build(e, x):
        kept, changed = split(e, shuffle(e, conv_first(e, x)), 1, [2, 2])
        return conv_first(e, shuffle(e, concat(e, [kept, conv_first(e, changed, 2)], 1)))

    assert titles(build, ((batch, 3, 5, 6), np.int8, Q)).count("Transpose") == 4


def test_a_pixel_shuffle_is_one_transpose():
    def build(e, x):
        blocks = reshape(e, conv_first(e, x, 12), (1, 3, 2, 2, 5, 6))
        return conv_first(e, reshape(e, transpose(e, blocks, (0, 1, 4, 2, 5, 3)), (1, 3, 10, 12)))

    assert titles(build, (1, 3, 5, 6)).count("Transpose") == 3


@pytest.mark.parametrize("spec", [(2, 3, 5, 6), (("n", 3, 5, 6), np.int8, Q)], ids=["float", "int8"])
def test_a_transpose_before_flattening_joins_the_weights(spec):
    def build(e, x):
        flat = reshape(e, relu(e, conv_first(e, x)), (-1, 120))
        return e.add(FullyConnected(x.type.encoding()), flat, weights(e, 7, 120, dtype=x.dtype))

    assert titles(build, spec) == "Transpose Conv clamp Reshape FullyConnected"


def test_softmax_stays_on_the_last_axis():
    assert titles(lambda e, x: e.add(Softmax(1), transpose(e, x, (1, 0))), (3, 4)) == "Transpose Softmax"


def test_a_matrix_plus_its_transpose_is_left_alone():
    assert titles(lambda e, x: apply(e, "add", transpose(e, x, (1, 0)), x), (4, 4)) == "Transpose add"
