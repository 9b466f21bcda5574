"""The operators that ONNX Runtime's optimizer and quantizers write, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ulna
from tests.support.onnx_models import assert_agrees, build, floats, integers, ints, peer_session, single

INT4, UINT4 = map(helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))
LENGTHS, KEYS = np.int32([5, 2]), np.int32([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]])


def agree(operator, *arguments, **attributes):
    return assert_agrees(*single(f"com.microsoft.{operator}", *arguments, **attributes))


@pytest.mark.parametrize(
    ("operator", "inputs", "constants", "attributes"),
    [
        ("Gelu", [floats(3, 8)], [], {}),
        ("FastGelu", [floats(3, 8)], [floats(8)], {}),
        ("BiasGelu", [floats(3, 8)], [floats(8)], {}),
        ("QuickGelu", [floats(3, 8)], [], {"alpha": 1.5}),
        ("FusedMatMul", [floats(3, 2, 4), floats(2, 5, 4)], [], {"transBatchA": 1, "transB": 1}),
        ("SkipLayerNormalization", [floats(2, 3, 8), floats(2, 3, 8, seed=1)], [*floats(3, 8)], {}),
        ("SkipSimplifiedLayerNormalization", [floats(1, 3, 8)] * 2, [*floats(2, 8)], {}),
    ],
)
def test_fused_floats(operator, inputs, constants, attributes):
    agree(operator, inputs, constants, **attributes)


@pytest.mark.parametrize(
    ("name", "parameters"), [("Relu", None), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])]
)
def test_convolution_with_a_sum_and_an_activation(name, parameters):
    constants = [floats(4, 2, 3, 3), floats(4), floats(1, 4, 3, 3)]
    agree("FusedConv", [floats(1, 2, 5, 5)], constants, activation=name, activation_params=parameters)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Tanh", {}), ("Selu", {"alpha": 1.2, "gamma": 0.7}), ("HardSigmoid", {"alpha": 0.3, "beta": 0.4})],
)
def test_product_with_an_activation(name, parameters):
    attributes = {f"activation_{letter}": value for letter, value in parameters.items()}
    agree("FusedGemm", [floats(3, 4)], [floats(5, 4), floats(5)], transB=1, activation=name, **attributes)


def test_fused_embedding():
    ids = np.int32([[3, 1, 4], [1, 5, 0]])
    tables = [floats(6, 8), floats(7, 8), floats(2, 8), *floats(2, 8, seed=1), np.int32([[1, 1, 1], [1, 1, 0]])]
    agree("EmbedLayerNormalization", [ids, ids % 2], tables, outputs=2)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", [None, LENGTHS, KEYS])
def test_attention(mask, causal):
    agree("Attention", [floats(2, 5, 8)], [floats(8, 24) / 2, floats(24), mask], num_heads=2, unidirectional=causal)


def test_attention_with_a_past_of_free_length():
    model = build(
        """(float[b,n,8] x, float[2,b,2,p,4] past) => (float[] y, float[] present) {
        y, present = com.microsoft.Attention <num_heads=2, unidirectional=1> (x, w, bias, , past) }""",
        w=floats(8, 24) / 2,
        bias=floats(24),
    )
    assert_agrees(model, *({"x": floats(2, n, 8), "past": floats(2, 2, 2, p, 4)} for n, p in [(3, 0), (1, 3), (2, 4)]))


@pytest.mark.parametrize("scales", [(), (24,)])
def test_quantized_attention(scales):
    weights = [integers(np.uint8, 8, 24), floats(24), np.float32(0.01), np.abs(floats(*scales)) / 200, KEYS]
    zero_points = [np.uint8(120), integers(np.uint8, *scales)]
    agree("QAttention", [integers(np.uint8, 2, 5, 8)], [*weights, *zero_points], num_heads=2)


@pytest.mark.parametrize(("queries", "causal"), [(3, 0), (1, 1), (5, 1)])
def test_multi_head_attention(queries, causal):
    query, options = floats(2, queries, 8), {"num_heads": 2, "unidirectional": causal}
    extras = [floats(22), KEYS, floats(1, 2, queries, 5)]
    agree("MultiHeadAttention", [query, floats(2, 5, 8), floats(2, 5, 6)], extras, scale=0.3, **options)
    agree("MultiHeadAttention", [query, *floats(2, 2, 2, 5, 4)], [floats(24), LENGTHS], **options)
    past = [floats(24), None, None, *floats(2, 2, 2, 6, 4)]
    agree("MultiHeadAttention", [*floats(3, 2, queries, 8)], past, outputs=3, **options)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("places", [ints(2), ints(0, 1, 2, 6, 4, 5).reshape(2, 3)])
def test_rotary_embedding(places, interleaved):
    whole, partial = floats(2, 7, 4), floats(2, 7, 2)
    agree("RotaryEmbedding", [floats(2, 3, 16), places], [*whole], interleaved=interleaved)
    options = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 4}
    for x in floats(2, 3, 16), floats(2, 2, 3, 8):
        agree("RotaryEmbedding", [x, places], [*partial], **options)


@pytest.mark.parametrize("scales", [(2,), (2, 16)])
def test_lstm_with_quantized_weights(scales):
    steps = [integers(np.int8, 2, depth, 16) // 2 for depth in (5, 4)]
    scale, zero_point = np.abs(floats(*scales)) / 100, np.zeros(scales, np.int8)
    options = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    constants = [*steps, floats(2, 32), *[None] * 4, *[scale, zero_point] * 2]
    model, feed = single("com.microsoft.DynamicQuantizeLSTM", [floats(3, 2, 5)], constants, **options)
    loaded = assert_agrees(model, feed, tolerance=0.02)  # ONNX Runtime also rounds the input and the state to 8 bits.
    widened = [(weights * scale.reshape(2, 1, -1)).transpose(0, 2, 1) for weights in steps]
    plain, _ = single("LSTM", [floats(3, 2, 5)], [*widened, floats(2, 32)], **options)
    np.testing.assert_allclose(loaded.run(feed)["y0"], peer_session(plain).run(None, feed)[0], atol=1e-5)


@pytest.mark.parametrize("zero_points", [None, integers(np.uint8, 5, 2)])
def test_product_with_four_bit_weights(zero_points):
    constants = [integers(np.uint8, 5, 3, 8), floats(5, 3), zero_points, None, floats(5)]
    agree("MatMulNBits", [floats(2, 40)], constants, K=40, N=5, bits=4, block_size=16)


def test_weights_that_are_prepacked_for_another_processor_are_refused():
    constants, sizes = [integers(np.uint8, 4, 1, 8), floats(4)], {"K": 16, "N": 4, "block_size": 16}
    model, _ = single("com.microsoft.MatMulNBits", [floats(2, 16)], constants, weight_prepacked=1, **sizes)
    with pytest.raises(ulna.UnsupportedError, match="prepacked"):
        ulna.load(model)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "width", "zero_points"),
    [(INT4, 4, 40, 3), (UINT4, 4, 40, 3), (np.uint8, 4, 20, 2), (np.uint8, 8, 40, 3)],
)
def test_rows_of_a_packed_table(dtype, bits, width, zero_points, has_zero_points):
    inputs = "table, x, scales" + ", z" * has_zero_points
    node = f"com.microsoft.GatherBlockQuantized <bits={bits}, block_size=16> ({inputs})"
    table, z = (integers(np.uint8, 5, count).astype(dtype) for count in (width, zero_points))
    model = build(f"(int64[b,n] x) => (float[] y) {{ y = {node} }}", table=table, scales=floats(5, 3), z=z)
    assert_agrees(model, {"x": ints(4, 0, -2, 5, -6, 1).reshape(2, 3)})
