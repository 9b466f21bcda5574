"""Trained models on real and generated pictures."""

import hashlib
import importlib.util
import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import ulna
from tests.support.demo import DEMO, DETECTOR, SCENE
from tests.support.shared import SHARED, needs_shared
from ulna import vision

PHOTOS, MODELS = SHARED / "inputs", SHARED / "models"


def overlap(a, b):
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def test_the_demo_detector_finds_shapes_that_it_has_not_seen():
    spec = importlib.util.spec_from_file_location("scenes", DEMO / "scenes.py")
    spec.loader.exec_module(scenes := importlib.util.module_from_spec(spec))
    model, rng, hits = ulna.load(DETECTOR), np.random.default_rng(1), []
    for _ in range(20):
        picture, truth = scenes.scene(rng, 240, 4)
        found = vision.detect(model, picture)
        for row in truth:
            box = row[[2, 1, 4, 3]] * (picture.size * 2)
            hits.append(any(one.index == row[0] and overlap(np.array(one.box), box) > 0.5 for one in found))
    assert np.mean(hits) > 0.9
    assert DETECTOR.stat().st_size < 300_000


def test_the_demo_detector_agrees_with_litert():
    model, peer = ulna.load(DETECTOR), Interpreter(str(DETECTOR))
    array = vision.prepare(model, SCENE).array
    peer.allocate_tensors()
    peer.set_tensor(peer.get_input_details()[0]["index"], array)
    peer.invoke()
    expected = [peer.get_tensor(output["index"]) for output in peer.get_output_details()]
    for found, wanted in list(zip(model.run(array).values(), expected))[:3]:
        np.testing.assert_allclose(found[0, :6], wanted[0, :6], atol=1 / 256)


@needs_shared
def test_the_default_preprocessing_is_that_of_the_recorded_answers():
    models = {}
    for result in json.loads((PHOTOS / "photo_results.json").read_text())["results"]:
        if (name := result["model"]) not in models:
            models[name] = ulna.load(MODELS / name, backends=["reference"], optimize=False)
        array = vision.prepare(models[name], PHOTOS / result["photo"]).array
        if array.dtype == np.uint8:
            assert hashlib.sha256(array.tobytes()).hexdigest() == result["input_sha256"], (name, result["photo"])
        else:
            best = vision.classify(models[name], PHOTOS / result["photo"])[0]
            expected = result["litert_default_xnnpack"]["top5"][0]
            assert (best.index, best.score) == (expected["index"], pytest.approx(expected["raw"], abs=1e-4))


@needs_shared
def test_the_ssd_finds_both_dogs():
    model = ulna.load(MODELS / "tflite/ssd_mobilenet_v1_coco_300_uint8.tflite")
    found = vision.detect(model, PHOTOS / "pets.jpg", PHOTOS / "coco_labels.txt")
    assert [one.label for one in found] == ["dog", "dog"]
    assert [one.score for one in found] == pytest.approx([0.82, 0.74], abs=0.02)


@needs_shared
def test_mobilenet_names_the_uniform_from_its_packed_labels():
    model = ulna.load(MODELS / "tflite/mobilenet_v2_1.0_224_int8.tflite")
    assert vision.classify(model, PHOTOS / "grace_hopper.bmp")[0].label == "military uniform"


@needs_shared
def test_the_selfie_mask_covers_the_person():
    model = ulna.load(MODELS / "tflite/mediapipe_selfie_segmentation_float16.tflite")
    found = vision.segment(model, PHOTOS / "grace_hopper.bmp")
    assert [found.labels[found.classes[at]] for at in [(200, 260), (550, 260), (50, 480)]] == [
        "selfie",
        "selfie",
        "background",
    ]
