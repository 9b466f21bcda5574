"""Prints one input's result for a person to read."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulna.cli.terminal import say, table

_SHOWN_VALUES = 8


def print_record(record: dict[str, Any], threshold: float) -> None:
    if record["input"]:
        say(record["input"], bold=True)
    steps = record["preprocessing"]
    for name, description in steps.items():
        say(f"Preprocessing{f' of {name}' if len(steps) > 1 else ''}: {description}", dim=True)
    if "classes" in record:
        _print_classes(record["classes"])
    elif record.get("detections"):
        rows = [
            (found["label"], found["index"], _number(found["score"], ".2f"), *(round(x) for x in found["box"]))
            for found in record["detections"]
        ]
        table(["label", ">class", ">score", ">left", ">top", ">right", ">bottom"], rows)
    elif "detections" in record:
        say(f"  No detection scores {threshold:g} or more. A lower --threshold shows weaker ones.")
    elif "segments" in record:
        rows = [(part["label"], part["index"], f"{part['share']:.1%}") for part in record["segments"]]
        table(["label", ">class", ">share"], rows)
    else:
        table(["output", "type", ">min", ">max", ">mean", "values"], map(_tensor_row, record["outputs"].items()))


def _print_classes(classes: list[dict[str, Any]]) -> None:
    rows = [(c["label"], c["index"], _number(c["score"], ".3f"), _number(c["probability"], ".1%")) for c in classes]
    columns = 3 if all(c["score"] == c["probability"] for c in classes) else 4
    table(["label", ">class", ">score", ">softmax"][:columns], [row[:columns] for row in rows])


def _tensor_row(item: tuple[str, dict[str, Any]]) -> list[str]:
    name, tensor = item
    figures = [_number(tensor[key]) if key in tensor else "" for key in ("min", "max", "mean")]
    values = np.array(tensor.get("values", []), object).ravel()
    shown = [*map(_number, values[:_SHOWN_VALUES]), *["..."] * (len(values) > _SHOWN_VALUES or "values" not in tensor)]
    return [name, f"{tensor['dtype']}{tensor['shape']}", *figures, " ".join(shown)]


def _number(value: float | None, style: str = ".4g") -> str:
    """A record holds None for NaN and infinity."""
    return "not finite" if value is None else format(value, style) if isinstance(value, float) else str(value)
