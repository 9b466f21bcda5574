"""Every operator against LiteRT, on generated models."""

import itertools

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ulna
from tests.support.tflite_cases import all_cases
from tests.support.tflite_checks import assert_close, check_case
from tests.support.tflite_models import Op, Subgraph, ints, like, options, result, run_in_order, write
from tests.support.tflite_programs import all_programs
from tests.support.tflite_samples import F32, sample
from ulna.importers.tflite import OPERATORS

CASES, PROGRAMS = all_cases(), all_programs()
WITHOUT_A_PEER = {"AveragePool3D", "MaxPool3D", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"}


def name_of(case):
    return case.name


@pytest.mark.parametrize("case", CASES + PROGRAMS, ids=name_of)
def test_reference_agrees_with_litert(case):
    check_case(case, backends=["reference"], optimize=False)


@pytest.mark.parametrize("case", CASES[::5] + PROGRAMS, ids=name_of)
def test_default_backends_agree_with_litert(case):
    check_case(case)


def test_every_operator_has_a_case():
    tested = {op.name for case in CASES + PROGRAMS for subgraph in case.subgraphs for op in subgraph.ops}
    assert tested | WITHOUT_A_PEER == set(OPERATORS)


@pytest.mark.parametrize(
    ("name", "kind", "padding"),
    list(itertools.product(["AveragePool3D", "MaxPool3D"], ["float32", "q8"], ["SAME", "VALID"])),
)
def test_pooling_in_three_dimensions(name, kind, padding):
    """LiteRT's Python build leaves these out, so NumPy states the answer."""
    x = sample(np.random.default_rng(0), kind, (1, 4, 5, 6, 3))
    table = {"data_format": "NDHWC", "padding": padding, "ksize": [1, 2, 3, 2, 1], "strides": [1, 1, 2, 3, 1]}
    (found,) = run_in_order(ulna.load(write(Subgraph([Op(name, [x], [like(x)], flexbuffers.Dumps(table))]))), x.value)
    widths = [(0, 0), (0, 1), (1, 1), (0, 0), (0, 0)] if padding == "SAME" else 0
    padded = np.pad(x.value.astype(F32), widths, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3, 2), (1, 2, 3))[:, :, ::2, ::3]
    expected = (np.nanmax if name == "MaxPool3D" else np.nanmean)(windows, (5, 6, 7))
    assert_close(
        found, (np.rint(expected) if x.quantization else expected).astype(found.dtype), steps=name != "MaxPool3D"
    )


@pytest.mark.parametrize(
    ("name", "mean", "deviation"), [("RANDOM_UNIFORM", 0.5, 12**-0.5), ("RANDOM_STANDARD_NORMAL", 0, 1)]
)
def test_random_numbers_are_seeded_and_well_spread(name, mean, deviation):
    data = write(Subgraph([Op(name, [ints(100, 100)], [result(F32)], options("Random", seed=1, seed2=2))]))
    model = ulna.load(data)
    (first,), (second,), (again,) = run_in_order(model), run_in_order(model), run_in_order(ulna.load(data))
    assert np.array_equal(first, again) and not np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.04)


def test_a_stablehlo_gather_may_leave_out_the_axis_of_its_index_vectors():
    """LiteRT crashes on this, so NumPy states the answer."""
    x, indices = sample(np.random.default_rng(0), F32, (3, 4)), np.int32([[3, 1], [0, 2]])
    layout = {"offsetDims": [0], "collapsedSliceDims": [1], "startIndexMap": [1], "sliceSizes": [3, 1]}
    gather = Op(
        "STABLEHLO_GATHER", [x, ints(indices)], [like(x)], options("StablehloGather", indexVectorDim=2, **layout)
    )
    assert_close(run_in_order(ulna.load(write(Subgraph([gather]))), x.value)[0], x.value[:, indices])
