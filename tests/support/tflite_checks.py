"""Holds Ulna's answers on a small TFLite model to LiteRT's."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests.support.tflite_models import LiteRT, run_in_order


def assert_close(found, expected, steps=0, error=2e-5):
    """Integers may differ by `steps`, and floats by `error` times the largest expected value."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=error * largest)
    elif steps:
        np.testing.assert_allclose(found.astype(np.int64), expected.astype(np.int64), rtol=0, atol=steps)
    else:
        np.testing.assert_array_equal(found, expected)


def check_case(case, runs=3, **load_options):
    """Several runs in one context, so that state counts too."""
    data = case.data
    peer, model = LiteRT(data, case.mode), ulna.load(data, **load_options)
    context = model.context()
    for _ in range(runs):
        found, expected = run_in_order(model, *case.inputs, on=context), peer(*case.inputs)
        assert len(found) == len(expected)
        for ours, theirs, info in zip(found, expected, model.outputs):
            assert_close(ours, theirs, case.steps if info.quantization else 0, case.error)


def distance(found, expected):
    """The root mean square of the difference."""
    return float(np.sqrt(np.mean(np.square(found.astype(float) - expected.astype(float)))))


def assert_near_litert(outputs, answers, data):
    """A whole model lies about as near to one of LiteRT's modes, whose `answers` are given, as they do to each other.

    Beyond that it gets a quarter of a step or float noise. A dynamic-range model gets 2%, because all of LiteRT's
    modes quantize its activations while it runs, and Ulna keeps them as floats. An int16 result gets 0.1%, because
    the modes share one set of 16-bit kernels, which cut multipliers to 16 bits and interpolate `exp` from a table.
    """
    share = 0.02 if _is_dynamic_range(data) else 1e-4
    for index, found in enumerate(outputs):
        modes = [answer[index] for answer in answers]
        assert (found.shape, found.dtype) == (modes[0].shape, modes[0].dtype)
        spread = max(distance(a, b) for a in modes for b in modes)
        floor = 0.25 if found.dtype.kind in "iu" else share * float(np.abs(modes[0]).max())
        floor = 0.001 * 2**15 if found.dtype == np.int16 else floor
        nearest = min(distance(found, mode) for mode in modes)
        assert nearest <= 1.5 * spread + floor, f"output {index} is {nearest} away, and the modes differ by {spread}"


def _is_dynamic_range(data):
    for subgraph in schema.ModelT.InitFromPackedBuf(data, 0).subgraphs:
        for node in subgraph.operators:
            types = [subgraph.tensors[index].type for index in node.inputs[:2]]
            if types == [schema.TensorType.FLOAT32, schema.TensorType.INT8]:
                return True
    return False
