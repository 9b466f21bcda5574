"""Writes rows as JSON Lines or CSV, one line each, so that a cut-off file can be resumed."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Protocol

from ulna.batch.job import Row
from ulna.errors import InputError
from ulna.text import inert


class RowFormat(Protocol):
    """`opening` is how every file in the format starts."""

    header: str
    opening: bytes

    def line(self, row: Row) -> str: ...

    def key(self, name: str) -> str:
        """An input's name as a line holds it."""

    def read(self, line: str) -> tuple[str, bool]:
        """A line's key, and whether it reports an error. Raises `ValueError` if it is not a row."""


class JsonLines:
    header = ""
    opening = b'{"input": '

    def line(self, row: Row) -> str:
        return json.dumps(row) + "\n"

    def key(self, name: str) -> str:
        return name

    def read(self, line: str) -> tuple[str, bool]:
        row = json.loads(line)
        if not isinstance(row, dict) or not isinstance(row.get("input"), str):
            raise ValueError(line)
        return row["input"], "error" in row


class Csv:
    """The best label and its score have columns of their own. `results` holds all of them, as JSON."""

    header = "input,index,label,score,results,error\n"
    opening = header.encode()

    def line(self, row: Row) -> str:
        results = next((row[key] for key in ("classes", "detections", "segments", "outputs") if key in row), None)
        best = results[0] if results and isinstance(results, list) else {}
        cells = [self.key(row["input"]), best.get("index"), self.key(best.get("label", ""))]
        cells += [best.get("score", best.get("share")), "" if results is None else json.dumps(results)]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow([*cells, self.key(row.get("error", ""))])
        return text.getvalue()

    def key(self, name: str) -> str:
        """A leading quote keeps a spreadsheet from running a name as a formula."""
        return ("'" if name.lstrip().startswith(("=", "+", "-", "@")) else "") + inert(name)

    def read(self, line: str) -> tuple[str, bool]:
        csv.field_size_limit(max(len(line), csv.field_size_limit()))
        name, _, _, _, _, error = next(csv.reader([line]))
        return name, bool(error)


FORMATS: dict[str, RowFormat] = {"jsonl": JsonLines(), "csv": Csv()}


def resume(path: Path, form: RowFormat) -> dict[str, bool]:
    """Drops a cut-off last line, and returns each key in the file with whether its input failed.

    The file may have been through an editor, which is how a failed input is tried again.
    """
    done: dict[str, bool] = {}
    whole = 0
    with path.open("r+b") as file:
        try:
            for line in file:
                if not line.endswith(b"\n"):
                    if not whole and not (line.startswith(form.opening) or form.opening.startswith(line)):
                        raise ValueError(line)
                    break
                text = line.decode("utf-8-sig").rstrip("\r\n")
                if form.header and not whole:
                    if text.replace('"', "") != form.header.strip():
                        raise ValueError(line)
                elif text.strip():
                    done.update([form.read(text)])
                whole += len(line)
        except (ValueError, csv.Error):
            raise InputError(f"cannot resume {path}: it does not hold rows that Ulna wrote in this format") from None
        file.truncate(whole)
    return done
