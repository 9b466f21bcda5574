"""Reads a run's outputs as classes, detections, a segmentation or plain tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulna.api import Model
from ulna.batch.feeds import Feed, Preprocessing, picture_of
from ulna.errors import InputError
from ulna.vision import results
from ulna.vision.preprocess import Prepared
from ulna.vision.results import Category, Detection, Segmentation
from ulna.vision.tasks import required

# Enough for an embedding, and little enough to keep a row short.
_MOST_LISTED_VALUES = 4096


@dataclass(frozen=True)
class Question:
    """What the user wants to know of each input. With no `task`, the outputs' shapes decide."""

    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    task: str | None = None
    labels: Sequence[str] | None = None
    top: int = 5
    threshold: float = 0.5


@dataclass
class Answer:
    """`outputs` are dequantized. At most one of the three readings is set."""

    feed: Feed
    outputs: dict[str, NDArray]
    prepared: Prepared | None
    categories: list[Category] | None = None
    detections: list[Detection] | None = None
    segmentation: Segmentation | None = None


def read_answer(model: Model, feed: Feed, outputs: Mapping[str, NDArray], question: Question) -> Answer:
    real = results.real_outputs(model, outputs)
    prepared, labels = picture_of(feed), question.labels
    answer = Answer(feed, dict(zip(outputs, real)), prepared)
    if question.task in ("detect", "segment") and prepared is None:
        raise InputError(f"to {question.task}, one of the inputs must be a picture")
    reading: object = None
    for task in [question.task] if question.task else _likely_tasks(feed, real, prepared, bool(labels)):
        if task == "classify":
            reading = answer.categories = results.read_categories(model, real, labels, question.top)
        elif task == "detect" and prepared:
            reading = answer.detections = results.read_detections(model, real, prepared, labels, question.threshold)
        elif task == "segment" and prepared:
            reading = answer.segmentation = results.read_segmentation(model, real, prepared, labels, question.threshold)
        if reading is not None:
            break
    if question.task and question.task != "tensors":
        required(reading, model, question.task)
    return answer


def _likely_tasks(feed: Feed, outputs: list[NDArray], prepared: Prepared | None, has_labels: bool) -> Iterator[str]:
    """The readings to try, in order. Labels say that the outputs are classes of some kind."""
    if not feed.prepared and any(map(_is_batch, feed.arrays.values())):
        return
    yield "detect"
    if has_labels or _looks_classified(outputs, prepared):
        yield "classify"
    if prepared and (has_labels or results.looks_segmented(outputs, prepared)):
        yield "segment"


def _is_batch(array: NDArray) -> bool:
    return array.ndim in (2, 4) and len(array) > 1


def _looks_classified(outputs: list[NDArray], prepared: Prepared | None) -> bool:
    if len(outputs) != 1 or not outputs[0].size or outputs[0].dtype.kind != "f":
        return False
    return prepared is not None or results.are_probabilities(outputs[0])


def as_record(answer: Answer) -> dict[str, Any]:
    """The answer in JSON's types."""
    record: dict[str, Any] = {"preprocessing": answer.feed.descriptions}
    if answer.categories is not None:
        record["classes"] = [asdict(category) for category in answer.categories]
    elif answer.detections is not None:
        record["detections"] = [
            asdict(found) | {"box": [round(x, 1) for x in found.box]} for found in answer.detections
        ]
    elif found := answer.segmentation:
        record["segments"] = [{"index": i, "label": found.labels[i], "share": s} for i, s in found.shares.items()]
    else:
        record["outputs"] = {name: _tensor_record(array) for name, array in answer.outputs.items()}
    return _finite(record)


def _tensor_record(array: NDArray) -> dict[str, Any]:
    record: dict[str, Any] = {"dtype": str(array.dtype), "shape": list(array.shape)}
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.size:
        with np.errstate(all="ignore"):
            record |= {"min": array.min().item(), "max": array.max().item(), "mean": array.mean(dtype=float).item()}
    if array.size <= _MOST_LISTED_VALUES:
        record["values"] = array.tolist()
    return record


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
