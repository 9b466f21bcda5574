"""Reads classes, boxes and masks from a model's outputs.

A file does not say what its outputs mean, so each reader goes by their shapes, and returns None if they do not fit.
Where there is a batch, the readers take its first row.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ulna.api import Model
from ulna.ir.quantization import dequantize
from ulna.vision.labels import LabelsLike, Namer
from ulna.vision.preprocess import Prepared, layout_of


@dataclass(frozen=True)
class Category:
    """One of a classifier's answers.

    Attributes:
        index: The class's place in the output.
        label: Its name, or "class 7" without labels.
        score: The model's own output, dequantized.
        probability: The score if all scores lie between 0 and 1, and otherwise their softmax.
    """

    index: int
    label: str
    score: float
    probability: float


@dataclass(frozen=True)
class Detection:
    """An object that a detector found.

    Attributes:
        index: The class's number, not counting the background.
        label: Its name, or "class 7" without labels.
        score: The model's confidence.
        box: (left, top, right, bottom) in the picture's own pixels, clipped to its edges.
    """

    index: int
    label: str
    score: float
    box: tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A class for each pixel.

    Attributes:
        classes: Class numbers, of the picture's own shape [height, width].
        labels: The name of each class that occurs.
        shares: The fraction of the picture that each of them covers, largest first.
    """

    classes: NDArray[np.int32] = field(repr=False)
    labels: dict[int, str]
    shares: dict[int, float]


def real_outputs(model: Model, outputs: Mapping[str, NDArray]) -> list[NDArray]:
    """The outputs in order, dequantized."""
    return [
        dequantize(outputs[info.name], info.quantization) if info.quantization else outputs[info.name]
        for info in model.outputs
    ]


def _packed_labels(model: Model) -> Sequence[str]:
    packed = model.metadata.get("labels")
    return packed if isinstance(packed, list | tuple) else ()


def read_categories(model: Model, outputs: list[NDArray], labels: LabelsLike | None, top: int) -> list[Category] | None:
    rows = [row for output in outputs if (row := _class_scores(output)) is not None]
    if len(rows) != 1:
        return None
    scores = probabilities = rows[0].astype(np.float64)
    if not are_probabilities(scores):
        with np.errstate(invalid="ignore"):
            probabilities = np.exp(scores - scores.max())
            probabilities /= probabilities.sum()
    name = Namer(labels, _packed_labels(model), len(scores))
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    return [Category(index, name(index), float(scores[index]), float(probabilities[index])) for index in best]


def _class_scores(output: NDArray) -> NDArray | None:
    row = (output[0] if output.ndim > 1 and len(output) else output).squeeze()
    return row if row.ndim == 1 and row.size > 1 and row.dtype.kind == "f" else None


def are_probabilities(values: NDArray) -> bool:
    return bool(values.min() >= -1e-6 and values.max() <= 1 + 1e-6)


def read_detections(
    model: Model, outputs: list[NDArray], prepared: Prepared, labels: LabelsLike | None, threshold: float
) -> list[Detection] | None:
    parts = _detection_parts(outputs)
    if parts is None:
        return None
    boxes, classes, scores = parts
    left, top, right, bottom = prepared.window
    fractions = (boxes[:, [1, 0, 3, 2]] - [left, top] * 2) / ([right - left, bottom - top] * 2)
    pixels = fractions.clip(0, 1) * (prepared.picture.size * 2)
    count = model.metadata.get("detection_classes")
    name = Namer(labels, _packed_labels(model), count if isinstance(count, int) else None, is_detector=True)
    is_kept = (scores >= threshold) & np.isfinite(classes) & (pixels[:, 2:] > pixels[:, :2]).all(axis=1)
    return [
        Detection(int(classes[row]), name(int(classes[row])), float(scores[row]), tuple(pixels[row].tolist()))
        for row in np.argsort(-scores, kind="stable")
        if is_kept[row]
    ]


def _detection_parts(outputs: list[NDArray]) -> tuple[NDArray, NDArray, NDArray] | None:
    """The written rows of the boxes, classes and scores.

    TensorFlow 1 orders the outputs boxes, classes, scores, count, and TensorFlow 2 scores, boxes, count, classes.
    """
    if sorted(output.ndim for output in outputs) != [1, 2, 2, 3]:
        return None
    count, classes, scores, boxes = sorted(outputs, key=lambda output: output.ndim)
    if not count.size or not boxes.shape == (*classes.shape, 4) == (*scores.shape, 4) or len(boxes) != len(count):
        return None
    is_whole = [bool((values == np.round(values)).all()) for values in (classes, scores)]
    if is_whole == [False, True] or (is_whole[0] == is_whole[1] and outputs[0] is not boxes):
        classes, scores = scores, classes
    written = np.arange(boxes.shape[1]) < count[0]
    return boxes[0, written], classes[0, written], scores[0, written].astype(np.float32)


def read_segmentation(
    model: Model, outputs: list[NDArray], prepared: Prepared, labels: LabelsLike | None, threshold: float
) -> Segmentation | None:
    grid = _first_grid(outputs, prepared)
    if grid is None:
        return None
    if grid.shape[2] > 1:
        count, planes = grid.shape[2], {index: grid[..., index] for index in np.unique(grid.argmax(2)).tolist()}
    elif grid.dtype.kind != "f":
        count, planes = None, {int(index): grid[..., 0] == index for index in np.unique(grid).tolist()}
    else:
        mask = grid[..., 0] if are_probabilities(grid) else 0.5 + 0.5 * np.tanh(grid[..., 0] / 2)
        count, planes = 2, {0: np.full_like(mask, threshold), 1: mask}
    classes = _best_plane(planes, prepared)
    packed = _packed_labels(model) or (["foreground"] if count == 2 else [])
    name = Namer(labels, packed, count)
    found, pixels = np.unique(classes, return_counts=True)
    shares = {int(found[at]): float(pixels[at] / classes.size) for at in np.argsort(-pixels, kind="stable")}
    return Segmentation(classes, {index: name(index) for index in shares}, shares)


def looks_segmented(outputs: list[NDArray], prepared: Prepared) -> bool:
    """Tells masks from the other grids that models give: pictures, depth maps and coarse features."""
    grid = _first_grid(outputs, prepared)
    if grid is None or grid[..., 0].size * 256 < prepared.array.size:
        return False
    if grid.dtype.kind != "f":
        return grid.shape[2] == 1
    if grid.shape[2] == 3:
        return bool(np.allclose(grid.sum(2), 1, atol=0.02))
    return grid.shape[2] > 1 or are_probabilities(grid)


def _first_grid(outputs: list[NDArray], prepared: Prepared) -> NDArray | None:
    return next((grid for output in outputs if (grid := _pixel_grid(output, prepared)) is not None), None)


def _pixel_grid(output: NDArray, prepared: Prepared) -> NDArray | None:
    """The output as [height, width, channels], if it has the input's proportions."""
    axes = layout_of(prepared.array.shape)
    if axes is None or output.ndim not in (3, 4) or not output.size or output.dtype.kind == "c":
        return None
    height, width = (prepared.array.shape[axes.index(axis)] for axis in "HW")
    first = output[0]
    grids = [first[..., None]] if first.ndim == 2 else [first, first.transpose(1, 2, 0)]
    for grid in grids[::-1] if axes.endswith("CHW") else grids:
        rows, columns = grid.shape[:2]
        if min(rows, columns) > 1 and abs(rows * width - columns * height) <= max(width, height):
            return grid
    return None


def _best_plane(planes: dict[int, NDArray], prepared: Prepared) -> NDArray[np.int32]:
    """Scales the scores before it compares them, which gives smooth outlines where the picture is the larger."""
    size = prepared.picture.size
    best, classes = np.full(size[::-1], -np.inf, np.float32), np.full(size[::-1], min(planes), np.int32)
    for index, plane in planes.items():
        left, top, right, bottom = np.multiply(prepared.window, plane.shape[::-1] * 2).tolist()
        scores = Image.fromarray(plane.astype(np.float32))
        scaled = np.asarray(scores.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom)))
        classes[scaled > best] = np.int64(index).astype(np.int32)
        np.fmax(best, scaled, out=best)
    return classes
