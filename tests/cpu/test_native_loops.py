"""A loop whose body is one segment turns in native code. ONNX Runtime says what it should give."""

from unittest import mock

import numpy as np
import pytest

import ulna
from tests.support.onnx_models import assert_agrees, build, floats
from ulna.backends.cpu.runner import Binding


@pytest.fixture
def native_calls():
    with mock.patch.object(Binding, "repeat", autospec=True, side_effect=Binding.repeat) as spy:
        yield spy


def loop(body, results="p, q"):
    """Carries `a` and `b`, and collects `r`."""
    return build(
        f"""(float[n] x, float[n] z, int64 most) => (float[] one, float[] two, float[] rows) {{
        one, two, rows = Loop (most, yes, x, z) <body = g (int64 i, bool c, float[n] a, float[n] b)
            => (bool go, {", ".join(f"float[n] {name}" for name in results.split(", "))}, float[n] r) {{
                go = Identity (c) \n {body} }}> }}""",
        yes=np.True_,
        half=np.float32(0.5),
    )


def feeds(size, *turns):
    return [{"x": floats(size), "z": floats(size, seed=1), "most": np.array(count)} for count in turns]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_of_free_length_takes_one_call_for_each_direction(kind, gates, threads, native_calls):
    model = build(
        f"""(float[t,b,8] x) => (float[] y, float[] h) {{
        y, h = {kind} <hidden_size=128, direction="bidirectional"> (x, w, r) }}""",
        w=floats(2, gates * 128, 8) / 4,
        r=floats(2, gates * 128, 128) / 16,
    )
    assert_agrees(model, {"x": floats(50, 1, 8)}, {"x": floats(1, 2, 8)}, {"x": floats(7, 3, 8)}, threads=threads)
    assert native_calls.call_count == 6


@pytest.mark.parametrize(
    "body",
    [
        "p = Mul (b, half) \n q = Add (a, p) \n r = Sub (p, q)",
        "p = Add (a, b) \n q = Identity (b) \n r = Identity (a)",
        "p = Tanh (b) \n q = Identity (p) \n r = Identity (p)",
    ],
    ids=["crossed", "passed on", "one tensor"],
)
def test_carried_and_collected_values(body, native_calls):
    assert_agrees(loop(body), *feeds(5, 1, 2, 9), *feeds(6000, 3))
    assert native_calls.call_count == 4


def test_a_value_that_moves_to_another_place_is_read_before_it_is_replaced():
    assert_agrees(loop("p = Add (a, b) \n q = Identity (a) \n r = Identity (b)"), *feeds(5, 1, 8))


def test_many_rows_are_collected_block_by_block(native_calls):
    assert_agrees(loop("p = Add (a, b) \n q = Neg (b) \n r = Mul (p, half)"), *feeds(3000, 300))
    assert native_calls.call_count > 2


def test_read_only_and_strided_inputs_are_left_alone(native_calls):
    (feed,) = feeds(12, 4)
    feed["x"], feed["z"] = feed["x"][::2], feed["z"][:6]
    feed["z"].flags.writeable = False
    before = {name: array.copy() for name, array in feed.items()}
    assert_agrees(loop("p = Add (a, z) \n q = Mul (b, x) \n r = Neg (a)"), feed)
    assert native_calls.called and all(np.array_equal(feed[name], before[name]) for name in feed)


def test_the_limit_on_turns_is_exact():
    model = ulna.load(loop("p = Add (a, b) \n q = Neg (b) \n r = Neg (a)"), limits=ulna.Limits(iterations=10))
    allowed, refused = feeds(4, 10, 11)
    with pytest.raises(ulna.InputError, match="limit of 10 turns"):
        model.run(refused)
    assert len(model.run(allowed)["rows"]) == 10


def test_an_index_out_of_range_stops_the_loop(native_calls):
    model = ulna.load(loop("e = Gather (b, i) \n p = Add (a, e) \n q = Neg (b) \n r = Neg (a)"))
    with pytest.raises(ulna.InputError, match="out of range"):
        model.run(*feeds(4, 5))
    assert model.run(*feeds(4, 4))["rows"].shape == (4, 4) and native_calls.call_count == 2
