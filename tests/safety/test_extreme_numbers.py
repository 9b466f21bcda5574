"""Valid models whose attributes are as large as they may be give the same answer natively as in NumPy."""

import numpy as np
import pytest

import ulna
from tests.support.graphs import random_array

MOST = 2**31 - 1
WEIGHTS = np.ones((2, 1, 1, 3))


def thinned(x, step):
    """One pixel, through steps whose product is far past 64 bits."""
    return x[:, ::step, ::step][:, ::step, ::step][:, ::step, ::step]


def detect(b, x, **settings):
    boxes = b.reshape(b.pad(x, [0, 0, 0, (0, 1)]), (1, -1, 4))
    return b.detection_postprocess(boxes, boxes, boxes[0], classes=4, max_detections=3, **settings)[2]


CASES = {
    "stride": lambda b, x: b.conv(x, WEIGHTS, stride=MOST),
    "dilation": lambda b, x: b.depthwise_conv(x, np.ones((1, 1, 3)), dilation=MOST, stride=MOST, padding="same"),
    "pool stride": lambda b, x: b.average_pool(x, 3, stride=MOST, padding="same"),
    "steps": lambda b, x: b.conv(thinned(x, MOST), WEIGHTS, stride=MOST),
    "negative steps": lambda b, x: b.max_pool(thinned(x, -MOST), 1, stride=MOST),
    "resized steps": lambda b, x: b.resize(thinned(x, -MOST), (2, 2)),
    "padding value": lambda b, x: b.pad(x, 1, value=1e300),
    "slope": lambda b, x: b.unary("leaky_relu", x, 1e300),
    "bounds": lambda b, x: b.clamp(b.cast(x, "int64"), -1e300, 2.0**63),
    "tiny scale": lambda b, x: b.quantize(b.quantize(x, ulna.Quantization(1e-45)), ulna.Quantization(3e38)),
    "huge scale": lambda b, x: b.quantize(b.quantize(x, ulna.Quantization(3e38)), ulna.Quantization(1e-45)),
    "detections per class": lambda b, x: detect(b, x, regular=True, detections_per_class=2**62),
}


@pytest.mark.parametrize("shape", [(1, 5, 6, 3), (1, "h", "w", 3)], ids=["fixed", "free"])
@pytest.mark.parametrize("name", CASES)
def test_cpu_agrees_with_reference(name, shape):
    b, x = ulna.Builder(), random_array(np.random.default_rng(0), (1, 5, 6, 3), "float32")
    network = b.build(CASES[name](b, b.input("x", shape)))
    found, expected = (ulna.load(network, backends=[one], optimize=False).run(x) for one in ("cpu", "reference"))
    np.testing.assert_allclose(found["output"], expected["output"], rtol=1e-5)


@pytest.mark.parametrize("settings", [{"score_threshold": 1e300}, {"scales": [1e300] * 4}])
def test_detection_settings_that_float32_cannot_hold(settings):
    b = ulna.Builder()
    with pytest.raises(ulna.ModelError, match=r"1e\+300"):
        detect(b, b.input("x", (1, 2, 2, 3)), **settings)
