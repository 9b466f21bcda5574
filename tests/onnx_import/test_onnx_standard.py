"""Corners of the standard: sizes that are computed from data, older opsets, and what is left out."""

import numpy as np
import pytest

import ulna
from tests.support.onnx_models import assert_agrees, build, floats, imported, integers, ints, single


def computing(node, length, x="2,3,4", **constants):
    """A model whose node reads `t`, which is the largest in each row of the input `rows`."""
    text = f"(float[{x}] x, int64[{length},n] rows) => (float[] y) {{ t = ReduceMax <keepdims=0> (rows, last) {node} }}"
    return build(text, last=ints(1), **constants)


def feed(x, *values):
    return {"x": x, "rows": ints(*values)[:, None]}


@pytest.mark.parametrize("declared", ["2,3,4", "a,b,c"])
def test_a_computed_target_of_a_reshape_may_hold_minus_one_and_zero(declared):
    model = computing("r = Reshape (x, t) y = Softmax (r)", 4, declared)
    targets = [(4, 3, 1, 2), (-1, 2, 2, 2), (0, -1, 2, 1), (1, 0, 0, -1), (0, 0, 0, 1)]
    loaded = assert_agrees(model, *(feed(floats(2, 3, 4), *target) for target in targets))
    for wrong in [(-1, -1, 2, 12), (-1, 5, 1, 1), (-2, 3, 4, 1), (2, 3, 4, 0)]:
        with pytest.raises(ulna.InputError):
            loaded.run(feed(floats(2, 3, 4), *wrong))


def test_sizes_that_are_computed_from_shapes_cancel_and_may_still_be_minus_one():
    model = build(
        """(float[n,8] x) => (float[] y) {
        n = Shape <end=1> (x) d = Sub (n, five) rows = Div (d, two) t = Concat <axis=0> (rows, rest)
        r = Reshape (x, t) y = Softmax (r) }""",
        five=ints(5),
        two=ints(2),
        rest=ints(8),
    )
    assert imported(model).outputs["y"].shape[0].is_symbol
    assert_agrees(model, {"x": floats(3, 8)}, {"x": floats(5, 8)})


def test_a_computed_zero_stays_with_allowzero():
    model = computing("y = Reshape <allowzero=1> (x, t)", 2, "2,0")
    assert_agrees(model, feed(floats(2, 0), 0, 7), feed(floats(2, 0), -1, 7))


def test_the_known_part_of_a_target_stays_known_behind_a_cast():
    nodes = "n = Cast <to=6> (t) j = Concat <axis=0> (n, tail) w = Cast <to=7> (j) y = Reshape (x, w)"
    model = computing(nodes, 1, tail=np.int32([-1, 2]))
    assert imported(model).outputs["y"].shape[2] == 2
    assert_agrees(model, feed(floats(2, 3, 4), 0), feed(floats(2, 3, 4), 6))


def test_a_computed_one_in_the_target_of_an_expand_keeps_the_size():
    x = floats(3, 1)
    loaded = assert_agrees(computing("y = Expand (x, t)", 3, "3,1"), feed(x, 2, 1, 6), feed(x, 1, 3, 1))
    with pytest.raises(ulna.InputError):
        loaded.run(feed(x, 1, 2, 1))


@pytest.mark.parametrize(("step", "open_end"), [(1, 2**63 - 1), (-1, -(2**63))])
def test_a_computed_bound_of_a_slice_may_be_huge(step, open_end):
    model = computing("y = Slice (x, start, t, last, step)", 1, start=ints(1), step=ints(step))
    assert_agrees(model, *(feed(floats(2, 3, 4), end) for end in (open_end, 2, -3)))


def test_computed_pads_may_cut_more_than_there_is():
    found = ulna.load(computing("y = Pad (x, t)", 2, "3")).run(feed(floats(3), -4, 3))
    assert found["y"].tolist() == [0, 0]


@pytest.mark.parametrize("scale", [1 / 300, 0.7, 1.7])
def test_a_computed_length_is_resized_by_any_scale(scale):
    nodes = 'r = Tile (x, t) y = Resize <mode="linear"> (r, , scales)'
    model = computing(nodes, 3, "1,2,10", scales=np.float32([1, 1, scale]))
    assert_agrees(model, *(feed(floats(1, 2, 10), 1, 1, count) for count in (30, 61, 90)), tolerance=1e-4)


def test_scales_of_a_free_length():
    model = build("(float[1,1,2,2] x, float[n] scales) => (float[] y) { y = Resize (x, , scales) }")
    assert_agrees(model, {"x": floats(1, 1, 2, 2), "scales": np.float32([1, 1, 2, 3])})


def test_grouped_weights_of_a_free_count():
    model = build("(float[1,2,5] x, float[n,1,3] w) => (float[] y) { y = Conv <group=2> (x, w) }")
    assert_agrees(model, {"x": floats(1, 2, 5), "w": floats(4, 1, 3)})


@pytest.mark.parametrize("turns", ["three", "n"])
def test_a_loop_body_gets_its_counter_in_the_rank_that_it_declares(turns):
    body = "b (int64[1] i, bool[1] c) => (bool[1] go, int64[1] row) { go = Identity (c) row = Identity (i) }"
    text = f"(int64[1] n) => (int64[] y) {{ y = Loop ({turns}, yes) <body = {body}> }}"
    assert_agrees(build(text, three=ints(3), yes=[True]), {"n": ints(2)})


def test_an_initializer_of_one_branch_hides_a_name_that_the_other_reads():
    model = build(
        """(float[1] x, bool c) => (float[1] y) { w = Neg (x)
        y = If (c) <then_branch = a () => (float[1] r) <float[1] w = {7}> { r = Identity (w) },
                    else_branch = b () => (float[1] r) { r = Identity (w) }> }"""
    )
    run = ulna.load(model).run
    assert [run({"x": np.float32([2]), "c": np.array(c)})["y"].item() for c in (True, False)] == [7, -2]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bounds", [(), (0,), (None, 0)])
def test_a_missing_bound_of_a_clip_is_the_largest_number(dtype, bounds):
    ends = [None if end is None else dtype(end) for end in bounds]
    model, given = single("Clip", [dtype([np.inf, -np.inf, 1])], ends)
    low, high = [*ends, None, None][:2]
    expected = np.clip(np.nan_to_num(given["x0"]), low, high)
    np.testing.assert_array_equal(ulna.load(model).run(given)["y0"], expected, strict=True)


def test_the_slopes_of_an_old_prelu_are_per_channel():
    x, slopes = floats(1, 3, 3, 3), floats(3)
    model, given = single("PRelu", [x], [slopes], opset=6)
    np.testing.assert_allclose(ulna.load(model).run(given)["y0"], np.where(x < 0, x * slopes[:, None, None], x))


@pytest.mark.parametrize(("opset", "row"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_counts_from_the_end_from_opset_11(opset, row):
    model, given = single("OneHot", [ints(-1)], [np.int64(3), np.float32([0, 1])], opset=opset)
    assert ulna.load(model).run(given)["y0"].tolist() == [row]


def test_an_empty_attribute_squeezes_every_axis_of_one():
    model = build("(float[1,3,1] x) => (float[] y) { y = Squeeze <axes: ints = []> (x) }", opset=11)
    assert_agrees(model, {"x": floats(1, 3, 1)})


@pytest.mark.parametrize(
    ("operator", "inputs", "constants"),
    [
        ("NonMaxSuppression", [np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), np.float32([[[1, -np.inf]]])], [ints(5)]),
        ("ReduceL2", [np.int32([50_000, 50_000])], []),
        ("LpNormalization", [np.float32([1e-25, 1e-25])], []),
    ],
)
def test_extreme_values(operator, inputs, constants):
    assert_agrees(*single(operator, inputs, constants))


def test_the_spectrum_of_a_steady_signal_is_that_of_the_window():
    window, levels = np.hanning(21)[:20].astype(np.float32), floats(50, 1, 1)
    model, given = single("STFT", [levels.repeat(20, 1)], [np.int64(5), window])
    found = np.linalg.norm(ulna.load(model).run(given)["y0"], axis=-1)
    np.testing.assert_allclose(found, np.abs(levels * np.fft.rfft(window.astype(float))), rtol=1e-5)


def test_a_quantized_softmax_defaults_to_the_last_axis_in_every_opset():
    parameters = [np.float32(0.05), np.uint8(128), np.float32(1 / 256), np.uint8(0)]
    x = integers(np.uint8, 2, 3, 4)
    assert_agrees(*single("com.microsoft.QLinearSoftmax", [x], parameters, attributes={"opset": 11}), steps=1)
