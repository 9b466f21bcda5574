"""Reads label files, and lines them up with a model's classes."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TypeAlias

from ulna.errors import InputError

LabelsLike: TypeAlias = str | os.PathLike[str] | Sequence[str] | Mapping[int, str]

_NUMBERED = re.compile(r'"?(\d{1,6})(?:\.0?)?"?\s*[\s:,;]\s*(\S.*)')
_HEADER = re.compile(r'"?(id|index|class|class[ _]?id)"?\s*[\t,;].*', re.IGNORECASE)
_LIST_OR_DICT = re.compile(r"""[\[{]\s*(\d+\s*:|["'])""")
_BACKGROUND = {"", "???", "background", "bg", "dummy", "unlabeled", "unlabelled"}


def read_labels(path: str | os.PathLike[str]) -> list[str]:
    """The names in a UTF-8 file with one label on each line, such as `cat`, or with its index, such as `16 cat`.

    An index that the file skips gets an empty name.

    Raises:
        InputError: The file is missing, empty, not UTF-8, or JSON.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the labels {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the labels {path} are not UTF-8 text; save the file as UTF-8") from None
    if not text.strip():
        raise InputError(f"the labels {path} are empty")
    if _LIST_OR_DICT.match(text.lstrip()):
        raise InputError(f"the labels {path} are written as JSON or Python; put one name on each line")
    lines = [line.strip() for line in text.rstrip().split("\n")]
    if len(lines) > 1 and all(line.endswith((",", ";")) for line in lines[:-1]):  # A comma alone may be a name.
        lines = [line.rstrip(",;") for line in lines]
    names = _by_index(lines[1:] if _HEADER.fullmatch(lines[0]) else lines) or lines
    return [_unquoted(name) for name in names]


def _by_index(lines: list[str]) -> list[str] | None:
    """None unless every line has an index of its own, from 0 or 1. "20 km/h" and "50 km/h" are names."""
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    names = {int(match[1]): match[2] for match in matches if match}
    return _listed(names) if len(names) == len(matches) and names.keys() & {0, 1} else None


def _listed(names: Mapping[int, str]) -> list[str]:
    return [names.get(index, "") for index in range(max(names, default=-1) + 1)]


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that holds a comma."""
    return name[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', name) else name


def _given_names(labels: LabelsLike) -> Sequence[str]:
    if isinstance(labels, str | os.PathLike):
        return read_labels(labels)
    if not isinstance(labels, Mapping):
        return labels
    if not all(isinstance(index, Integral) for index in labels):
        raise InputError("a dict of labels must map each class's number, as an int, to its name")
    return _listed(labels)


def is_background(label: str) -> bool:
    return label.strip("_ ").lower() in _BACKGROUND


def _fitted(labels: Sequence[str], count: int, *, may_lack_background: bool) -> list[str] | None:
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
        names = packed if labels is None else _given_names(labels)
        if count is None:
            skips_background = is_detector and self._are_given and len(names) > 0 and is_background(names[0])
            self._names = list(names[1:] if skips_background else names)
            return
        fitted = _fitted(names, count, may_lack_background=not is_detector)
        if fitted is None and self._are_given:
            raise InputError(f"there are {len(names)} labels, but the model has {count} classes")
        self._names = fitted or []

    def __call__(self, index: int) -> str:
        if 0 <= index < len(self._names):
            return self._names[index] or f"class {index}"
        if self._are_given:
            raise InputError(f"there are {len(self._names)} labels, but the model gave the class {index}")
        return f"class {index}"
