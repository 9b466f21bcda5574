"""The part of `ulna run` that scores many files."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from ulna.batch.answers import Question
from ulna.batch.job import Row, find_inputs, input_suffixes, score_here
from ulna.batch.rows import FORMATS, RowFormat, resume
from ulna.cli.files import check_outputs
from ulna.cli.loading import Loader
from ulna.cli.options import FILE, grouped
from ulna.cli.records import print_record
from ulna.cli.terminal import progress_bar, say
from ulna.errors import InputError
from ulna.native.cores import usable_cores


@dataclass(frozen=True)
class Scoring:
    output: Path | None
    format: str | None
    resume: bool
    scheduler: str | None

    @property
    def is_asked_for(self) -> bool:
        return bool(self.output or self.format or self.resume or self.scheduler)


scoring_options = grouped(
    "scoring",
    Scoring,
    click.option("-o", "--output", type=FILE, help="Write one row for each input file here."),
    click.option("--format", type=click.Choice(list(FORMATS)), help="The rows' format.  [default: by the suffix]"),
    click.option("--resume", is_flag=True, help="Go on from the rows that --output already holds."),
    click.option("--scheduler", metavar="ADDRESS", help="Score on the Dask cluster at this address."),
)


def score_many(loader: Loader, question: Question, given: list[Path], scoring: Scoring, as_json: bool) -> None:
    if not given:
        raise click.UsageError("name a folder or some files to score")
    paths = find_inputs(given)
    check_outputs([scoring.output], paths)
    if scoring.output and scoring.output.suffix.lower() in input_suffixes():
        raise click.UsageError("--output is for rows of JSON or CSV; --draw writes a picture, and --save arrays")
    form = _row_format(scoring, as_json or any(path.is_dir() for path in given))
    done = _done_before(scoring, form) if form else {}
    keys = [form.key(str(path)) if form else str(path) for path in paths]
    waiting = [path for path, key in zip(paths, keys) if key not in done]
    failed = sum(done.get(key, False) for key in keys)
    rows = _rows(loader, question, waiting, scoring.scheduler)
    with _row_writer(scoring.output, form, question) as write, progress_bar("Scoring") as progress:
        for count, row in enumerate(rows, len(paths) - len(waiting) + 1):
            write(row)
            if "error" in row:
                failed += 1
                say(row["error"] if row["input"] in row["error"] else f"{row['input']}: {row['error']}", err=True)
            if scoring.output or not sys.stdout.isatty():
                progress(count, len(paths))
    if scoring.output:
        earlier = f", {len(paths) - len(waiting)} of them from before" if done else ""
        say(f"{scoring.output} has the rows of {len(paths)} input{'s' * (len(paths) > 1)}{earlier}.", err=True)
    if failed:
        raise InputError(f"{failed} of {len(paths)} inputs failed")


def _row_format(scoring: Scoring, wants_rows: bool) -> RowFormat | None:
    """None for tables that a person reads."""
    if scoring.resume and not scoring.output:
        raise click.UsageError("--resume needs --output")
    if scoring.format:
        return FORMATS[scoring.format]
    if scoring.output:
        return FORMATS["csv" if scoring.output.suffix.lower() == ".csv" else "jsonl"]
    return FORMATS["jsonl"] if wants_rows else None


def _done_before(scoring: Scoring, form: RowFormat) -> dict[str, bool]:
    path = scoring.output
    if path is None or not path.is_file() or not path.stat().st_size:
        return {}
    if not scoring.resume:
        raise InputError(f"{path} exists; pass --resume to go on from its rows, or remove it to start again")
    return resume(path, form)


def _rows(loader: Loader, question: Question, paths: list[Path], scheduler: str | None) -> Iterator[Row]:
    # Files side by side use the cores better than threads within one run.
    threads = loader.threads or 1
    if scheduler:
        from ulna.batch.cluster import score_on_cluster

        # Dask logs tracebacks for failures that already reach the user as one message.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        return score_on_cluster(scheduler, loader.file, loader.options() | {"threads": threads}, question, paths)
    return score_here(loader.load(threads=threads), question, paths, max(usable_cores() // threads, 2))


@contextmanager
def _row_writer(path: Path | None, form: RowFormat | None, question: Question) -> Iterator[Callable[[Row], None]]:
    if form is None:
        yield lambda row: None if "error" in row else print_record(row, question.threshold)
        return
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a", encoding="utf-8", newline="")) if path else sys.stdout
        # The header waits for the first row, so that a job that fails before then can simply be started again.
        headers = iter([] if path and path.stat().st_size else [form.header])
        yield lambda row: print(next(headers, "") + form.line(row), end="", file=file, flush=True)
