"""Chains of operators, where one is folded into the next, with the optimizer on and off."""

import numpy as np
import pytest

import ulna
from tests.support.tflite_checks import assert_close
from tests.support.tflite_models import (
    RELU,
    RELU6,
    SAME,
    VALID,
    LiteRT,
    Op,
    Subgraph,
    constant,
    ints,
    like,
    options,
    run_in_order,
    write,
)
from tests.support.tflite_samples import F32, sample, weighted, wider


def convolution(rng, kind, x, shape):
    _, weights, bias, _, _ = weighted(rng, kind, (), (4, 3, 3, shape[3]))
    if x.quantization:
        bias.quantization = (weights.quantization[0] * F32(x.quantization[0]), 0)
    padding = VALID if min(shape[1:3]) > 4 else SAME
    table = options(
        "Conv2D", padding=padding, strideH=1, strideW=1, fusedActivationFunction=int(rng.choice([0, RELU, RELU6]))
    )
    sides = [size - 2 * (padding == VALID) for size in shape[1:3]]
    return Op("CONV_2D", [x, weights, bias], [wider(x, 1.1)], table), (shape[0], *sides, 4)


def padding(rng, kind, x, shape):
    inputs = [x, ints([[0, 0], [1, 1], [0, 1], [0, 0]]), sample(rng, kind, (), role=constant)]
    inputs[2].quantization = x.quantization
    name, inputs = ("PADV2", inputs) if rng.random() < 0.3 else ("PAD", inputs[:2])
    return Op(name, inputs, [like(x)]), (shape[0], shape[1] + 2, shape[2] + 1, shape[3])


def pooling(rng, kind, x, shape):
    table = options("Pool2D", padding=SAME, filterHeight=3, filterWidth=2, strideH=1, strideW=1)
    return Op(str(rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"])), [x], [like(x)], table), shape


def arithmetic(rng, kind, x, shape):
    name, other = str(rng.choice(["ADD", "SUB", "MUL"])), sample(rng, kind, shape[rng.integers(2, 5) :], role=constant)
    table = options(name.title(), fusedActivationFunction=RELU * int(rng.random() < 0.3))
    return Op(name, [x, other][:: rng.choice([1, -1])], [wider(x, 4 if name == "MUL" else 1.5)], table), shape


def activation(rng, kind, x, shape):
    return Op(str(rng.choice(["RELU", "RELU6", "HARD_SWISH"])), [x], [wider(x, 1)]), shape


def transposition(rng, kind, x, shape):
    order = [0, *rng.permutation([1, 2, 3])]
    return Op("TRANSPOSE", [x, ints(order)], [like(x)]), tuple(shape[axis] for axis in order)


def crop(rng, kind, x, shape):
    kept = (shape[0], max(shape[1] - 1, 1), *shape[2:])
    return Op("SLICE", [x, ints(0, shape[1] - kept[1], 0, 0), ints(kept)], [like(x)]), kept


LINKS = [convolution, convolution, padding, pooling, arithmetic, arithmetic, activation, transposition, crop]


@pytest.mark.parametrize("kind", ["float32", "q8", "qu8"])
@pytest.mark.parametrize("seed", range(40))
def test_chain(kind, seed):
    rng = np.random.default_rng(seed)
    shape = (2, 6, 7, 3)
    first = x = sample(rng, kind, shape)
    ops = []
    for _ in range(4):
        op, shape = LINKS[rng.integers(len(LINKS))](rng, kind, x, shape)
        ops.append(op)
        x = op.outputs[0]
    data = write(Subgraph(ops))
    (plain,) = run_in_order(ulna.load(data, backends=["reference"], optimize=False), first.value)
    (optimized,) = run_in_order(
        ulna.load(data, backends=["cpu", "reference"] if seed < 4 else ["reference"]), first.value
    )
    assert_close(optimized, plain)
    # Each of LiteRT's kernels may round a step the other way, and the next link carries that on.
    assert_close(plain, LiteRT(data)(first.value)[0], steps=3)
