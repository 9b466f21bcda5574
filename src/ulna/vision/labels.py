"""Reads label files, and lines them up with a model's classes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from ulna.errors import InputError

LabelsLike: TypeAlias = str | os.PathLike[str] | Sequence[str]

_NUMBERED = re.compile(r"(\d{1,6})\s*[\s:,;]\s*(\S.*)")
_BACKGROUND = {"", "???", "background", "bg", "dummy", "unlabeled", "unlabelled"}


def read_labels(path: str | os.PathLike[str]) -> list[str]:
    """The names in a UTF-8 file with one label on each line, such as `cat`, or with its index, such as `16 cat`.

    An index that the file skips gets an empty name.

    Raises:
        InputError: The file is missing, empty or not UTF-8.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the labels {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the labels {path} are not UTF-8 text; save the file as UTF-8") from None
    if not text.strip():
        raise InputError(f"the labels {path} are empty")
    lines = [line.strip() for line in text.rstrip().split("\n")]
    return _by_index(lines) or lines


def _by_index(lines: list[str]) -> list[str] | None:
    """None unless every line has an index of its own, from 0 or 1. "20 km/h" and "50 km/h" are names."""
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    names = {int(match[1]): match[2] for match in matches if match}
    if len(names) != len(matches) or min(names) > 1:
        return None
    return [names.get(index, "") for index in range(max(names) + 1)]


def is_background(label: str) -> bool:
    return label.strip("_ ").lower() in _BACKGROUND


def fit_labels(labels: Sequence[str], count: int, *, may_lack_background: bool = True) -> list[str] | None:
    """One label for each of `count` classes, by adding or dropping a background line. None if they do not fit."""
    names = list(labels)
    if len(names) > count and not names[count]:
        del names[count:]  # What follows a blank line after the last class is a remark.
    if len(names) == count:
        return names
    if len(names) == count + 1 and is_background(names[0]):
        return names[1:]
    if len(names) == count - 1 and may_lack_background and not (names and is_background(names[0])):
        return ["background", *names]
    return None


class Namer:
    """Names a model's classes, from the user's labels or else from those packed in the model, if they fit.

    `count` is None where the model does not say how many classes it has. A detector's classes start after the
    background, so its labels never lack that line.
    """

    def __init__(
        self, labels: LabelsLike | None, packed: Sequence[str], count: int | None, *, is_detector: bool = False
    ) -> None:
        self._are_given = labels is not None
        names = read_labels(labels) if isinstance(labels, str | os.PathLike) else packed if labels is None else labels
        if count is None:
            skips_background = is_detector and self._are_given and len(names) > 0 and is_background(names[0])
            self._names = list(names[1:] if skips_background else names)
            return
        fitted = fit_labels(names, count, may_lack_background=not is_detector)
        if fitted is None and self._are_given:
            raise InputError(f"there are {len(names)} labels, but the model has {count} classes")
        self._names = fitted or []

    def __call__(self, index: int) -> str:
        if 0 <= index < len(self._names):
            return self._names[index] or f"class {index}"
        if self._are_given:
            raise InputError(f"there are {len(self._names)} labels, but the model gave the class {index}")
        return f"class {index}"
