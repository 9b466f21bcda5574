"""A small model that asks for a great deal is refused, or left to run time, without allocating it."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.support.graphs import Sketch
from tests.support.greedy_models import GREEDY
from tests.support.onnx_models import build, imported, integers, titles
from ulna.ops.elementwise import Binary, Unary
from ulna.ops.reduction import Accumulate


@pytest.fixture(scope="module")
def outcomes():
    """A model that passes the cap on time ends the process, and so has no outcome."""
    command = [sys.executable, "-m", "tests.support.greedy_models"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    return {outcome["name"]: outcome for outcome in map(json.loads, result.stdout.splitlines())}


@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_model_under_a_cap_on_memory_and_time(outcomes, name):
    message, expected = outcomes[name]["message"], GREEDY[name][1]
    assert expected in (message or "") if expected else message is None
    assert outcomes[name]["growth"] < 256 << 20


def test_weights_that_are_really_stored_still_fold():
    body = "f = Cast <to=1> (w) \n n = Neg (f) \n a = Abs (n) \n y = Add (x, a)"
    model = build(f"(float[1] x) => (float[] y) {{ {body} }}", w=integers(np.int8, 2**22))
    assert titles(imported(model, limits=ulna.Limits(memory=1 << 26))) == ["add"]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "make",
    [lambda b, x: b.broadcast(x, (4096, *x.shape)), lambda b, x: b.max_pool(x, 2, stride=9000, padding=[4000, 0])],
    ids=["output", "padding"],
)
def test_memory_is_checked_for_each_new_shape(backend, make):
    b = ulna.Builder()
    network = b.build(make(b, b.input("x", (1, 2, "width", 1))))
    model = ulna.load(network, backends=[backend], limits=ulna.Limits(memory=1 << 20))
    with pytest.raises(ulna.InputError, match=r"past the limit of 1,048,576.*Limits\(memory="):
        model.run(np.ones((1, 2, 1000, 1), np.float32))
    assert model.run(np.ones((1, 2, 2, 1), np.float32))["output"].size


@pytest.mark.parametrize(
    "limit", [{"memory": -1}, {"memory": 2**70}, {"rank": 100}, {"nodes": "many"}, {"window": None}]
)
def test_a_limit_that_makes_no_sense(limit):
    with pytest.raises(ulna.InputError, match=next(iter(limit))):
        ulna.Limits(**limit)


def test_nesting_past_pythons_own_depth_is_a_model_error():
    head = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    levels = " ".join(f"{head} F{n} (a) => (b) {{ b = local.F{n + 1} (a) }}" for n in range(1200))
    model = build(
        f"(float[1] x) => (float[] y) {{ y = local.F0 (x) }} {levels} {head} F1200 (a) => (b) {{ b = Neg (a) }}"
    )
    with pytest.raises(ulna.ModelError, match="depth of function calls"):
        ulna.load(model)
    with pytest.raises(ulna.ModelError):
        ulna.load(model, limits=ulna.Limits(nesting=10_000))


def test_a_size_with_a_deep_formula_is_still_right():
    model = ulna.load(GREEDY["onnx size formulas"][0](), backends=["reference"])
    np.testing.assert_array_equal(model.run(np.float32([7, 8, 9]))["y"], [7])


def test_size_arithmetic_wraps_around_like_any_integers():
    body = "n = Shape (x) \n m = Mul (n, big) \n y = Mul (m, big)"
    model = ulna.load(build(f"(float[N] x) => (int64[] y) {{ {body} }}", big=np.int64(2**40 + 1)))
    assert model.run(np.ones(3, np.float32))["y"].tolist() == [3 * (2**41 + 1)]


def across_backends(size, is_kept):
    """Twenty tensors of the input's size, each from `reference`. They are all kept, or each replaces the last."""

    def build(emit, x):
        results = [x]
        for _ in range(20):
            results.append(emit.add(Accumulate("sum", 0), emit.add(Unary("abs"), results[-1])))
        return functools.reduce(functools.partial(emit.add, Binary("add")), results) if is_kept else results[-1]

    return Sketch(build, ((size,), "i4"))


@pytest.mark.parametrize("size", [1 << 16, "n"])
def test_tensors_between_backends_count_while_they_are_kept(size):
    x, limits = np.zeros(1 << 16, np.int32), ulna.Limits(memory=2 << 20)
    with pytest.raises(ulna.UlnaError, match=r"working memory in bytes is .* past the limit"):
        ulna.load(across_backends(size, is_kept=True), limits=limits).run(x)
    assert not ulna.load(across_backends(size, is_kept=False), limits=limits).run(x)["y0"].any()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_inputs_count_as_working_memory(backend):
    model = build("(float[n] x) => (float[1] y) { y = ReduceMax (x) }")
    with pytest.raises(ulna.InputError, match="past the limit"):
        ulna.load(model, backends=[backend], limits=ulna.Limits(memory=1 << 20)).run(np.ones(1 << 19, np.float32))
