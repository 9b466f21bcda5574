"""From a picture to an answer in one call."""

from __future__ import annotations

from typing import TypeVar

from numpy.typing import NDArray

from ulna.api import Model
from ulna.errors import InputError
from ulna.vision import results
from ulna.vision.labels import LabelsLike
from ulna.vision.pictures import PictureLike
from ulna.vision.preprocess import Prepared, prepare
from ulna.vision.results import Category, Detection, Segmentation

_T = TypeVar("_T")

_EXPECTED_OUTPUTS = {
    "classify": "one row of class scores",
    "detect": "boxes [1, n, 4], classes [1, n], scores [1, n] and a count [1]",
    "segment": "classes or scores on a grid with the input's proportions",
}


def classify(
    model: Model, picture: PictureLike | Prepared, labels: LabelsLike | None = None, *, top: int = 5
) -> list[Category]:
    """The `top` classes of a picture, best first.

    Args:
        model: A model whose output is one score for each class.
        picture: Whatever `open_picture` takes or, to choose the preprocessing, what `prepare` returns.
        labels: A label file's path, a list of names, or a dict of them by number. The default is the model's own.
        top: How many classes to return.
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    _, outputs = _run(model, picture)
    return required(results.read_categories(model, outputs, labels, top), model, "classify")


def detect(
    model: Model, picture: PictureLike | Prepared, labels: LabelsLike | None = None, *, threshold: float = 0.5
) -> list[Detection]:
    """The objects in a picture that score at least `threshold`, best first.

    The model must end in TFLite's detection post-process, or have the same four outputs. See `classify` for the
    other arguments.
    """
    prepared, outputs = _run(model, picture)
    return required(results.read_detections(model, outputs, prepared, labels, threshold), model, "detect")


def segment(
    model: Model, picture: PictureLike | Prepared, labels: LabelsLike | None = None, *, threshold: float = 0.5
) -> Segmentation:
    """The class of each pixel of a picture.

    The model's output holds class numbers, a score for each class, or one mask, which counts as class 1 where it
    passes `threshold`. See `classify` for the other arguments.
    """
    prepared, outputs = _run(model, picture)
    return required(results.read_segmentation(model, outputs, prepared, labels, threshold), model, "segment")


def _run(model: Model, picture: PictureLike | Prepared) -> tuple[Prepared, list[NDArray]]:
    prepared = picture if isinstance(picture, Prepared) else prepare(model, picture)
    return prepared, results.real_outputs(model, model.run(prepared.array))


def required(result: _T | None, model: Model, task: str) -> _T:
    if result is None:
        outputs = ", ".join(map(str, model.outputs))
        raise InputError(f"to {task}, a model must give {_EXPECTED_OUTPUTS[task]}, but this one gives {outputs}")
    return result
