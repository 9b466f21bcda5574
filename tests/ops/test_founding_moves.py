"""Splitter, stack and batch to space, against plain loops."""

import itertools

import numpy as np
import pytest

import ulna
from tests.support.graphs import random_array, run

TYPES = ["float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool"]
each_backend = pytest.mark.parametrize("backends", [["reference"], ["cpu", "reference"]], ids=["reference", "default"])
each_type = pytest.mark.parametrize("dtype", TYPES)


def declare(b, name, array):
    is_quantized = array.dtype.name in ("uint8", "int8", "int16")
    return b.input(name, array.shape, array.dtype, ulna.Quantization(0.5, 7) if is_quantized else None)


def build(b, tensors):
    return b.build({f"y{index}": tensor for index, tensor in enumerate(tensors)})


@each_backend
@each_type
def test_every_view_is_filled_though_views_overlap_and_leave_gaps(dtype, backends):
    x = random_array(np.random.default_rng(1), (2, 5, 7), dtype)
    views = [((0, 0, 0), (2, 3, 4)), ((1, 2, 3), (1, 3, 3)), ((0, 0, 0), (2, 5, 7)), ((1, 4, 6), (1, 1, 1))]
    b = ulna.Builder()
    results = run(build(b, b.views(declare(b, "x", x), views)), x, backends=backends)
    for (origin, size), result in zip(views, results, strict=True):
        assert (result.shape, result.dtype) == (size, x.dtype)
        for place in np.ndindex(size):
            assert result[place] == x[tuple(np.add(origin, place))]


@each_backend
@each_type
def test_stack_along_every_axis(dtype, backends):
    parts = random_array(np.random.default_rng(2), (3, 2, 5), dtype)
    b = ulna.Builder()
    inputs = [declare(b, f"x{index}", part) for index, part in enumerate(parts)]
    results = run(build(b, [b.stack(inputs, axis) for axis in range(-3, 3)]), *parts, backends=backends)
    for axis, result in zip([0, 1, 2] * 2, results, strict=True):
        assert (result.size, result.dtype) == (parts.size, parts.dtype)
        for place in np.ndindex(result.shape):
            assert result[place] == parts[place[axis]][place[:axis] + place[axis + 1 :]]


def plain_batch_to_space(x, block, crops):
    batches = len(x) // np.prod(block)
    whole = np.zeros((batches, *np.multiply(x.shape[1:-1], block), x.shape[-1]), x.dtype)
    offsets = list(itertools.product(*map(range, block)))
    for batch, *place in np.ndindex(x.shape[:-1]):
        whole[(batch % batches, *(np.multiply(place, block) + offsets[batch // batches]))] = x[(batch, *place)]
    return whole[:, *(slice(before, size - after) for (before, after), size in zip(crops, whole.shape[1:]))]


@each_backend
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int16", "int64", "bool"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("block", "crops"), [((2, 3), [(1, 0), (2, 1)]), ((3,), [(0, 2)])], ids=["rank4", "rank3"])
def test_batch_to_space_and_its_inverse(block, crops, layout, dtype, backends):
    def laid_out(array):
        return np.moveaxis(array, -1, 1) if layout == "NCHW" else array

    x = random_array(np.random.default_rng(3), (2 * np.prod(block), *(3, 4)[: len(block)], 5), dtype)
    expected = plain_batch_to_space(x, block, crops)
    b = ulna.Builder()
    batched, spread = declare(b, "batched", laid_out(x)), declare(b, "spread", laid_out(expected))
    tensors = [
        b.batch_to_space(batched, block, crops, layout=layout),
        b.space_to_batch(spread, block, crops, layout=layout),
    ]
    forward, back = run(build(b, tensors), laid_out(x), laid_out(expected), backends=backends)
    np.testing.assert_array_equal(forward, laid_out(expected), strict=True)

    survives = np.isin(numbers := np.arange(x.size).reshape(x.shape), plain_batch_to_space(numbers, block, crops))
    zero = x.dtype.type(7 if batched.quantization else 0)
    np.testing.assert_array_equal(back, laid_out(np.where(survives, x, zero)), strict=True)
