import numpy as np
import pytest

from tests.support.stand_ins import stand_in
from ulna import InputError, Quantization, vision

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
NHWC = (1, 6, 8, 3)


def prepared(model, **options):
    return vision.prepare(model, PIXELS, **options).array


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (stand_in(NHWC, "uint8", Quantization(1 / 128, 128), mean=[5], std=[2]), PIXELS),
        (stand_in(NHWC, "int8", Quantization(1 / 255, -128)), PIXELS - 128.0),
        (stand_in(NHWC, "int8", Quantization(1 / 255, -128), mean=[0], std=[255]), PIXELS - 128.0),
        (stand_in(NHWC, "int32"), PIXELS),
        (stand_in(NHWC), PIXELS / 127.5 - 1),
        (stand_in(NHWC, mean=[1, 2, 3], std=[255]), (PIXELS - [1, 2, 3]) / 255),
        (stand_in((1, 3, 6, 8)), ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)),
    ],
)
def test_the_default_follows_the_input(model, expected):
    array = prepared(model)
    assert array.dtype == model.inputs[0].dtype
    np.testing.assert_allclose(array, expected[None], atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 6, 8, 1), (1, 1, 6, 8), (1, 6, 8), (6, 8, 1)])
def test_one_channel_is_grey_from_zero_to_one(shape):
    luma = PIXELS @ [0.299, 0.587, 0.114] / 255
    np.testing.assert_allclose(prepared(stand_in(shape)), luma.reshape(shape), atol=0.51 / 255)


def test_a_given_normalization_is_quantized_and_clamped():
    model = stand_in(NHWC, "int8", Quantization(0.25, 3), mean=[0], std=[255])
    expected = np.clip(np.rint((PIXELS - 100.0) / 2 / 0.25) + 3, -128, 127)
    assert np.array_equal(prepared(model, mean=100, std=2)[0], expected)


def test_bgr_and_a_fixed_batch():
    assert np.array_equal(prepared(stand_in((2, 6, 8, 3), "uint8"), bgr=True), [PIXELS[..., ::-1]] * 2)


def test_a_letterbox_centres_the_picture_between_grey_bars():
    result = vision.prepare(stand_in((1, 10, 8, 3), "uint8"), PIXELS, letterbox=True)
    assert np.array_equal(result.array[0], np.pad(PIXELS, [(2, 2), (0, 0), (0, 0)], constant_values=114))
    assert result.window == (0, 0.2, 1, 0.8)
    assert result.description == "8x6 letterboxed to 8x10, RGB, NHWC, uint8 pixels as they are"


@pytest.mark.parametrize(
    ("shape", "own", "size", "expected"),
    [
        (("n", 3, "h", "w"), (100, 200), None, (1, 3, 96, 192)),
        (("n", 3, "h", "w"), (1500, 3000), None, (1, 3, 640, 1280)),
        (("n", 3, "h", "w"), (100, 200), (30, 20), (1, 3, 20, 30)),
        ((1, 48, "w", 3), (24, 160), None, (1, 48, 320, 3)),
    ],
)
def test_free_sizes_follow_the_picture(shape, own, size, expected):
    assert vision.prepare(stand_in(shape), np.zeros(own, np.uint8), size=size).array.shape == expected


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (stand_in((1, 640)), {}, "not a picture"),
        (stand_in(NHWC), {"mean": (1, 2)}, "3 channel"),
        (stand_in(NHWC), {"std": 0}, "positive"),
        (stand_in(NHWC), {"mean": 0.485, "std": 0.229}, "by 255"),
        (stand_in(NHWC), {"size": (6, 8)}, "takes 8 by 6"),
        (stand_in(NHWC), {"input": "other"}, r"\['x'\]"),
        (stand_in(NHWC, "uint8"), {"mean": 1}, "no scale"),
    ],
)
def test_options_that_do_not_fit_are_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        prepared(model, **options)


@pytest.mark.parametrize("size", [320, (32.5, 32), (1, 2, 3)])
def test_a_size_is_two_whole_numbers(size):
    with pytest.raises(InputError, match="width, height"):
        vision.prepare(stand_in((1, "h", "w", 3)), np.zeros((4, 4, 3), np.uint8), size=size)
