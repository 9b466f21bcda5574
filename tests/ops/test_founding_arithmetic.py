"""Fully connected and detection post-processing, against plain loops."""

import math

import numpy as np
import pytest

import ulna
from tests.support.graphs import random_array, run
from ulna import Quantization

each_backend = pytest.mark.parametrize("backends", [["reference"], ["cpu", "reference"]], ids=["reference", "default"])
f32 = np.float32


def rounded(value, rounding):
    return round(value) if rounding == "even" else int(math.copysign(math.floor(abs(value) + 0.5), value))


@each_backend
@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize("bias_kind", ["none", "plain", "usual scale", "own scale"])
@pytest.mark.parametrize(("dtype", "transposed"), [("uint8", False), ("uint8", True), ("int8", False), ("int8", True)])
def test_quantized_fully_connected(dtype, transposed, bias_kind, rounding, backends):
    rng, limits = np.random.default_rng(4), np.iinfo(dtype)
    middle = limits.min + 128
    # The multiplier is 1/4, so a quarter of the sums are ties.
    q_in, q_weights, q_out = (
        Quantization(0.5, middle + 2),
        Quantization(0.25, middle - 1),
        Quantization(0.5, middle + 9),
    )
    x, weights = (rng.integers(middle - 9, middle + 9, shape).astype(dtype) for shape in ((7, 19), (19, 11)))
    x[0], weights[:, 0], weights[:, 1] = limits.max, limits.max, limits.min
    bias = rng.integers(-99, 99, 11, np.int32)
    b = ulna.Builder()
    scales = {"usual scale": Quantization(0.125), "own scale": Quantization(0.3)}
    y = b.fully_connected(
        b.input("x", x.shape, dtype, q_in),
        b.constant(weights.T if transposed else weights, q_weights),
        None if bias_kind == "none" else b.constant(bias, scales.get(bias_kind)),
        transposed=transposed,
        output=q_out,
    )
    (result,) = run(b.build(y), x, backends=backends, rounding=rounding)
    assert (result.shape, result.dtype) == ((7, 11), dtype)
    for row, column in np.ndindex(7, 11):
        pairs = zip(x[row].tolist(), weights[:, column].tolist())
        total = sum((value - q_in.zero_point) * (weight - q_weights.zero_point) for value, weight in pairs)
        steps = f32(total + (bias[column] if bias_kind in ("plain", "usual scale") else 0)) * f32(0.25)
        if bias_kind == "own scale":
            steps += f32(int(bias[column]) * float(f32(0.3)) / 0.5)
        assert result[row, column] == min(
            max(rounded(float(steps), rounding) + q_out.zero_point, limits.min), limits.max
        )


@each_backend
@pytest.mark.parametrize("transposed", [False, True])
def test_float_fully_connected_flattens_a_picture(transposed, backends):
    rng = np.random.default_rng(5)
    x, weights, bias = (random_array(rng, shape, f32) for shape in ((3, 2, 2, 5), (20, 9), (9,)))
    b = ulna.Builder()
    y = b.fully_connected(b.input("x", x.shape), weights.T if transposed else weights, bias, transposed=transposed)
    expected = [[math.fsum(row.ravel() * column) + term for column, term in zip(weights.T, bias)] for row in x]
    np.testing.assert_allclose(run(b.build(y), x, backends=backends)[0], expected, atol=1e-5)


@each_backend
def test_sums_past_32_bits_stay_exact(backends):
    depth = 40_000
    b = ulna.Builder()
    x = b.input("x", (1, depth), "uint8", Quantization(1.0))
    y = b.fully_connected(
        x, b.constant(np.full((depth, 1), 255, np.uint8), Quantization(1.0)), output=Quantization(2**24)
    )
    (result,) = run(b.build(y), np.full((1, depth), 255, np.uint8), backends=backends)
    assert result.item() == round(depth * 255 * 255 / 2**24)


def overlap(a, b):
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / (sum(areas) - shared) if min(areas) > 0 else 0


def survivors(boxes, scores, most):
    kept = []
    for index in sorted(range(len(boxes)), key=lambda index: (-scores[index], index)):
        if scores[index] >= 0.25 and all(overlap(boxes[index], boxes[other]) <= 0.3 for other in kept):
            kept.append(index)
    return kept[:most]


def plain_detection(encodings, scores, anchors, regular, each):
    """Rows of (*box, class, score), and the count."""
    boxes = []
    for (y, x, h, w), (anchor_y, anchor_x, anchor_h, anchor_w) in zip(encodings.tolist(), anchors.tolist()):
        y, x = y / 10 * anchor_h + anchor_y, x / 8 * anchor_w + anchor_x
        h, w = math.exp(h / 5) * anchor_h, math.exp(w / 4) * anchor_w
        boxes.append((y - h / 2, x - w / 2, y + h / 2, x + w / 2))
    if regular:
        found = [(box, label) for label in range(3) for box in survivors(boxes, scores[:, label], 2)]
        found = sorted(found, key=lambda pair: -scores[pair])[:7]
        count = len(found)
    else:
        kept = survivors(boxes, scores.max(1), 7)
        found = [(box, label) for box in kept for label in sorted(range(3), key=lambda c: -scores[box, c])[:each]]
        count = len(kept)
    rows = [(*boxes[box], label, scores[box, label]) for box, label in found]
    return rows + [(0,) * 6] * (7 * each - len(rows)), count


@each_backend
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize(("regular", "each", "background"), [(False, 1, 1), (False, 2, 0), (True, 1, 0), (True, 2, 1)])
def test_detection(regular, each, background, dtype, backends):
    def stored(real, scale):
        """Real values that are whole steps, as `dtype`, with their quantization."""
        if dtype == "float32":
            return real.astype(f32), None
        zero = np.iinfo(dtype).min + 100
        return (real / scale + zero).astype(dtype), Quantization(scale, zero)

    rng = np.random.default_rng(6)
    anchors = rng.integers(10, 60, (24, 4)) / 64
    b = ulna.Builder()
    tensors = [
        b.input("encodings", (1, 24, 4), dtype, stored(anchors, 1 / 32)[1]),
        b.input("scores", (1, 24, 3 + background), dtype, stored(anchors, 1 / 8)[1]),
        b.constant(*stored(anchors, 1 / 64)),
    ]
    settings = {"score_threshold": 0.25, "overlap_threshold": 0.3, "scales": (10, 8, 5, 4), "detections_per_class": 2}
    outputs = b.detection_postprocess(
        *tensors, classes=3, max_detections=7, max_classes_per_detection=each, regular=regular, **settings
    )
    model = ulna.load(b.build(dict(zip(["boxes", "classes", "scores", "count"], outputs))), backends=backends)
    for top in (2, 3, 3, 9, 9):  # Few distinct scores give many ties, and some right at the threshold.
        encodings, scores = rng.integers(-90, 90, (1, 24, 4)) / 32, rng.integers(0, top, (1, 24, 3 + background)) / 8
        found = model.run({"encodings": stored(encodings, 1 / 32)[0], "scores": stored(scores, 1 / 8)[0]})
        rows, count = plain_detection(encodings[0], scores[0, :, background:], anchors, regular, each)
        np.testing.assert_allclose(np.column_stack([found[name][0] for name in list(found)[:3]]), rows, atol=1e-6)
        assert found["count"].tolist() == [count]


@each_backend
@pytest.mark.parametrize(
    ("anchors", "threshold", "kept"),
    [
        pytest.param([(0, 0, 1, 4), (0, 1, 1, 4), (0, 2, 1, 4)], 0.5, [0, 2], id="a suppressed box suppresses nothing"),
        pytest.param([(0, 0, 1, 4), (0, 0, 1, 2), (0, 0, 1, 3)], 0.5, [0, 1], id="an overlap at the threshold"),
        pytest.param([(0, 0, 0, 4), (0, 0, 0, 4), (0, 0, 1, 4)], 0.0, [0, 1, 2], id="no area"),
    ],
)
def test_edges_of_suppression(anchors, threshold, kept, backends):
    scores = np.array([0.75, 0.5, 0.25], f32)
    b = ulna.Builder()
    inputs = b.input("encodings", (1, 3, 4)), b.input("scores", (1, 3, 1)), np.array(anchors, f32)
    outputs = b.detection_postprocess(*inputs, classes=1, max_detections=3, overlap_threshold=threshold)
    (found,) = run(b.build(outputs[2]), np.zeros((1, 3, 4), f32), scores.reshape(1, 3, 1), backends=backends)
    assert found[0].tolist() == [*scores[kept], *[0] * (3 - len(kept))]
