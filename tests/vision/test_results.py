import numpy as np
import pytest

from tests.support.stand_ins import stand_in
from ulna import InputError, vision

WIDE = np.zeros((100, 200, 3), np.uint8)
SQUARE_INPUT = (1, 8, 8, 3)


def detector(order="bcsn", scores=(0.9, 0.4, 0.8), **metadata):
    """The last row lies past the count."""
    parts = {"b": [[[0.25, 0.1, 0.5, 1.2]] * 3], "c": [[1, 0, 0]], "s": [scores], "n": [2]}
    return stand_in(SQUARE_INPUT, outputs=[np.float32(parts[letter]) for letter in order], **metadata)


@pytest.mark.parametrize("order", ["bcsn", "sbnc", "bscn", "nscb"])
def test_detections_in_any_output_order(order):
    (found,) = vision.detect(detector(order), WIDE, ["cat", "dog"])
    assert (found.index, found.label) == (1, "dog")
    assert (found.score, *found.box) == pytest.approx((0.9, 20, 25, 200, 50))


@pytest.mark.parametrize("order", ["bcsn", "sbnc"])
def test_whole_scores_are_not_taken_for_classes(order):
    assert [found.index for found in vision.detect(detector(order, scores=(1, 1, 0)), WIDE)] == [1, 0]


def test_boxes_come_back_through_a_letterbox():
    model = detector()
    (found,) = vision.detect(model, vision.prepare(model, WIDE, letterbox=True))
    assert found.box == pytest.approx((20, 0, 200, 50))


@pytest.mark.parametrize("metadata", [{}, {"detection_classes": 2}])
def test_a_detector_skips_a_background_line_and_refuses_too_few_labels(metadata):
    assert vision.detect(detector(**metadata), WIDE, ["???", "cat", "dog"])[0].label == "dog"
    with pytest.raises(InputError, match="there are 1 labels"):
        vision.detect(detector(**metadata), WIDE, ["cat"])


def test_logits_get_a_softmax_and_ties_go_to_the_lower_index():
    found = vision.classify(stand_in(SQUARE_INPUT, outputs=[np.log([[[[2.0, 4, 4]]]])]), WIDE, top=2)
    assert [(c.index, c.probability) for c in found] == [(1, pytest.approx(0.4)), (2, pytest.approx(0.4))]


RIGHT_HALF = np.tile(np.arange(8) >= 4, (1, 8, 1))
SCORES = np.stack([~RIGHT_HALF, RIGHT_HALF], axis=-1).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "output"),
    [
        (SQUARE_INPUT, RIGHT_HALF.astype(np.int64)),
        (SQUARE_INPUT, SCORES),
        (SQUARE_INPUT, SCORES[..., 1:]),
        (SQUARE_INPUT, 10 * SCORES[..., 1:] - 5),
        ((1, 3, 8, 8), SCORES.transpose(0, 3, 1, 2)),
    ],
    ids=["classes", "scores", "mask", "logit mask", "channels first"],
)
def test_each_form_of_segmentation_is_scaled_to_the_picture(shape, output):
    found = vision.segment(stand_in(shape, outputs=[output]), WIDE, ["background", "cat"])
    assert np.array_equal(found.classes, np.tile(np.arange(200) >= 100, (100, 1)))
    assert (found.labels, found.shares) == ({0: "background", 1: "cat"}, {0: 0.5, 1: 0.5})


def test_a_segmentation_leaves_out_the_bars_of_a_letterbox():
    rows = np.array([2, 0, 1, 1, 1, 1, 0, 2])
    model = stand_in(SQUARE_INPUT, outputs=[np.tile(rows[:, None], (1, 1, 8))])
    assert vision.segment(model, vision.prepare(model, WIDE, letterbox=True)).shares == {1: 1.0}


@pytest.mark.parametrize("task", [vision.classify, vision.detect, vision.segment])
def test_outputs_of_another_kind_are_refused(task):
    with pytest.raises(InputError, match=r"must give .* but this one gives float32\[1, 100, 4\]"):
        task(stand_in(SQUARE_INPUT, outputs=[np.zeros((1, 100, 4), np.float32)]), WIDE)


def test_a_box_is_drawn_on_its_edges_only():
    drawn = np.asarray(vision.draw_detections(WIDE, [vision.Detection(0, "猫\x1b\n" * 50, 0.9, (50, 40, 150, 90))]))
    assert drawn[90, 50:151].any(axis=1).all() and drawn[40:91, 150].any(axis=1).all()
    assert not drawn[50:85, 55:145].any() and not drawn[92:].any() and not WIDE.any()


def test_a_detection_may_be_made_from_raw_arrays():
    def drawn(index, box):
        return vision.draw_detections(WIDE, [vision.Detection(index, "cat", 0.9, box)])

    assert drawn(np.float32(1), np.float32([50, 40, 150, 90])) == drawn(1, (50, 40, 150, 90))
    with pytest.raises(InputError, match="left, top, right, bottom"):
        drawn(1, (50, 40, 20, 20))


def test_a_path_in_place_of_a_model_gets_the_missing_step():
    with pytest.raises(InputError, match=r"ulna\.load\('ssd\.tflite'\)"):
        vision.detect("ssd.tflite", WIDE)


def test_an_overlay_leaves_the_background_alone():
    drawn = np.asarray(vision.draw_segmentation(WIDE, vision.segment(stand_in(SQUARE_INPUT, outputs=[SCORES]), WIDE)))
    assert drawn[:, 100:].any(axis=2).all() and not drawn[30:, :100].any()
