"""Single operators against ONNX Runtime, in forms that the node suite leaves out."""

import itertools

import numpy as np
import pytest

import ulna
from tests.support.onnx_models import assert_agrees, build, floats, imported, integers, ints, single, titles


def agree(*arguments, **attributes):
    return assert_agrees(*single(*arguments, **attributes))


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 3], "pads": [1, 0, 2, 1]},
        {"strides": [2, 2], "dilations": [2, 3], "output_padding": [1, 0]},
        {"strides": [4, 2], "auto_pad": "VALID"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 2], "output_shape": [10, 7]},
    ],
)
def test_transposed_convolution(groups, attributes):
    weights, bias = floats(4, 3, 3, 2), floats(3 * groups)
    agree("ConvTranspose", [floats(2, 4, 5, 4)], [weights, bias], group=groups, **attributes)


@pytest.mark.parametrize("space", [(9,), (7, 6), (4, 5, 6)])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_convolution(space, auto_pad):
    weights = floats(6, 2, *[2] * len(space))
    agree("Conv", [floats(1, 4, *space)], [weights, floats(6)], group=2, auto_pad=auto_pad, strides=[2] * len(space))


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (3, 3, 1), (2, 3, 1)])
@pytest.mark.parametrize("operator", ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad=1,"])
def test_ceil_mode_on_a_free_length(operator, kernel, stride, pad):
    node = f"{operator} ceil_mode=1, kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad},{pad}]>"
    model = build(f"(float[1,2,n] x) => (float[1,2,m] y) {{ y = {node} (x) }}", opset=22)
    assert_agrees(model, *({"x": floats(1, 2, length)} for length in range(3, 10)))
    assert_agrees(model, {"x": floats(1, 2, 8)}, shapes={"x": (1, 2, 8)})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
def test_resize(mode, coordinates):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    agree("Resize", [floats(1, 2, 5, 7)], [None, np.float32([1, 1, 1.7, 0.6])], **options)
    agree("Resize", [floats(1, 2, 5, 7)], [None, None, ints(1, 2, 13, 3)], **options)
    if mode != "cubic":
        agree("Resize", [floats(1, 2, 7)], [None, np.float32([1, 1, 3])], **options)
        agree("Resize", [floats(1, 1, 3, 4, 5)], [None, np.float32([1, 1, 2, 2, 2])], **options)


@pytest.mark.parametrize("scales", [(2.0, 1.5), (0.6, 0.4), (2.5, 0.6)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_opset_10(mode, scales):
    agree("Resize", [floats(1, 2, 7, 9)], [np.float32([1, 1, *scales])], opset=10, mode=mode)


@pytest.mark.parametrize("nearest", ["floor", "round_prefer_floor"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "pytorch_half_pixel"])
def test_nearest_resize_between_free_sizes_settles_ties_as_the_peer_does(coordinates, nearest):
    node = f'Resize <nearest_mode="{nearest}", coordinate_transformation_mode="{coordinates}"> (x, , , s)'
    model = build(f"(float[1,2,h,w] x, float[1,2,a,b] t) => (float[] y) {{ s = Shape (t) \n y = {node} }}")
    sizes = [(2, 14, 82, 4), (6, 5, 74, 1), (3, 7, 6, 13)]
    assert_agrees(model, *({"x": floats(1, 2, h, w), "t": floats(1, 2, a, b)} for h, w, a, b in sizes))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_of_a_free_length(step):
    ends = [-(2**63), -9, -2, 0, 3, 2**31 + 5]
    for start, end in itertools.product(ends, ends):
        text = "(float[n] x) => (float[m] y) { y = Slice (x, start, end, axis, step) }"
        model = build(text, start=ints(start), end=ints(end), axis=ints(0), step=ints(step))
        assert_agrees(model, *({"x": floats(length)} for length in (1, 3, 12)), backends=["reference"])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("i,j", [(3,), (4,)]),
    ],
)
def test_einsum(equation, shapes):
    agree("Einsum", [floats(*shape) for shape in shapes], equation=equation)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("RNN", 1, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_with_ragged_lengths(operator, gates, attributes, direction):
    count, rows, is_lstm = 1 + (direction == "bidirectional"), gates * 4, operator == "LSTM"
    constants = [floats(count, rows, 5), floats(count, rows, 4), floats(count, 2 * rows), np.int32([3, 1, 2])]
    constants += [floats(count, 3, 4), *[floats(count, 3, 4, seed=1), floats(count, 12)] * is_lstm]
    options = {"hidden_size": 4, "direction": direction, **attributes}
    agree(operator, [floats(3, 3, 5)], constants, outputs=2 + is_lstm, **options)


def test_recurrent_activations():
    options = {"activations": ["HardSigmoid", "LeakyRelu"], "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    agree("GRU", [floats(3, 2, 5)], [floats(1, 12, 5), floats(1, 12, 4)], outputs=2, hidden_size=4, **options)


def test_a_recurrent_layer_of_free_length_has_two_products():
    text = "(float[t,b,5] x) => (float[t,1,b,4] y) { y = LSTM <hidden_size=4> (x, w, r) }"
    model = build(text, w=floats(1, 16, 5), r=floats(1, 16, 4))
    assert titles(imported(model)).count("FullyConnected") == 2
    assert_agrees(model, {"x": floats(1, 1, 5)}, {"x": floats(9, 3, 5)})


@pytest.mark.parametrize(
    ("operator", "inputs", "constants", "attributes"),
    [
        ("Softmax", [floats(2, 3, 4)], [], {"opset": 11}),
        ("Clip", [floats(9)], [], {"opset": 7, "min": -0.5}),
        ("Pad", [floats(3, 4)], [], {"opset": 7, "pads": [1, -1, 0, 2], "value": 2.0}),
        ("Upsample", [floats(1, 2, 3, 4)], [], {"opset": 7, "scales": [1.0, 1.0, 2.0, 3.0]}),
        ("Split", [floats(3, 5)], [], {"opset": 11, "split": [2, 3], "axis": -1, "outputs": 2}),
        ("TopK", [floats(3, 5)], [], {"opset": 9, "k": 2, "outputs": 2}),
        ("Gemm", [floats(4, 3)], [floats(4, 5), floats(3, 1)], {"transA": 1, "alpha": 0.5}),
        ("MaxPool", [floats(2, 3, 5, 6)], [], {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0], "outputs": 2}),
        ("DepthToSpace", [floats(1, 18, 2, 3)], [], {"blocksize": 3, "mode": "CRD"}),
    ],
)
def test_older_and_rarer_forms(operator, inputs, constants, attributes):
    agree(operator, inputs, constants, **attributes)


def test_a_seed_repeats_the_stream_of_random_numbers():
    model = build("""() => (float[4000] a, float[4000] b) {
        a = RandomNormal <shape=[4000], mean=3.0, scale=2.0> ()
        b = RandomUniform <shape=[4000], low=-1.0, high=3.0> () }""")
    first, second = ulna.load(model, seed=7), ulna.load(model, seed=7)
    draws = first.run({})
    np.testing.assert_equal(second.run({}), draws)
    assert not np.array_equal(first.run({})["a"], draws["a"])
    assert not np.array_equal(ulna.load(model, seed=8).run({})["a"], draws["a"])
    np.testing.assert_allclose([draws["a"].mean(), draws["a"].std(), draws["b"].mean()], [3, 2, 1], atol=0.15)
    assert -1 <= draws["b"].min() < draws["b"].max() <= 3


def test_multinomial_follows_its_weights():
    model, feed = single("Multinomial", [np.log(np.float32([[0.1, 0.6, 0.3]]))], sample_size=4000)
    draws = ulna.load(model, seed=0).run(feed)["y0"]
    np.testing.assert_allclose(np.bincount(draws[0]) / 4000, [0.1, 0.6, 0.3], atol=0.03)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(opset, samples, mode):
    boxes = np.float32([[1, 2, 13, 9], [-9, -7, 30, 25], [4, 4, 4.5, 4.2], [3, 3, 3, 3], [40, 40, 50, 50]])
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": samples, "mode": mode}
    agree("RoiAlign", [floats(2, 3, 6, 8), boxes, ints(1, 0, 0, 1, 1)], opset=opset, **options)


@pytest.mark.parametrize(("right", "picture"), [(1e30, 0), (np.nan, 0), (np.inf, 0), (2, 1), (2, -1)])
def test_a_region_that_cannot_be_sampled(right, picture):
    model, feed = single("RoiAlign", [floats(1, 3, 6, 8), np.float32([[0, 0, right, 2]]), ints(picture)])
    with pytest.raises(ulna.InputError, match="region"):
        ulna.load(model).run(feed)


@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": -1}, {"axis": 1, "sorted": 0}])
def test_unique(attributes):
    x = integers(np.int8, 2, 9, 2) >> 7
    agree("Unique", [x], outputs=4, **attributes)
    agree("Unique", [x.astype(np.float32)], **attributes)
