"""The `onnx` package's node tests. Each passes or is refused, and those in the list must pass."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import ulna

PASSING = set((Path(__file__).parent / "passing_node_tests.txt").read_text().split())
PARTS = 16


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Making the cases overflows on purpose.
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check_case(case):
    model = ulna.load(case.model.SerializeToString(), threads=1)
    for inputs, outputs in case.data_sets:
        results = model.run({info.name: as_array(value) for info, value in zip(model.inputs, inputs, strict=True)})
        for found, expected in zip(results.values(), map(as_array, outputs), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            if "bernoulli" in case.name:
                assert np.isin(found, [0, 1]).all()
            elif expected.dtype.kind in "fc":
                np.testing.assert_allclose(found, expected, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("part", range(PARTS))
def test_no_answer_is_wrong_and_no_listed_case_is_refused(cases, part):
    faults = []
    for case in cases[len(cases) * part // PARTS : len(cases) * (part + 1) // PARTS]:
        try:
            check_case(case)
        except (AssertionError, ulna.UlnaError) as error:
            if case.name in PASSING or not isinstance(error, ulna.UnsupportedError):
                faults.append(f"{case.name}: {error}")
    assert not faults, "\n".join(faults)


def test_the_list_only_grows(cases):
    assert len(PASSING) >= 1903
    assert len(PASSING & {case.name for case in cases}) >= 1500
