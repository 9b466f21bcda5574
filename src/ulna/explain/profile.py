"""Where a model's time goes."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ulna.api import Model
from ulna.backends.protocol import Timing, Trace, Work
from ulna.errors import InputError
from ulna.explain.ceilings import Ceilings, measure_ceilings
from ulna.explain.plan import Plan, plan_for
from ulna.explain.units import duration
from ulna.runtime.inputs import input_arrays
from ulna.runtime.variants import Variants
from ulna.text import inert

_DEFAULT_SECONDS = 0.5
_LEAST_RUNS, _MOST_RUNS = 3, 200


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's part in one run. The figures cover all its calls, of which a loop makes several.

    Attributes:
        kernel: The operators that it computes, joined by "+" where they were fused.
        backend: Where it ran.
        nodes: The model's own nodes that it stands for.
        calls: How often a run calls it.
        seconds: The median over the runs, from its first thread's start to its last thread's end.
        share: Of all kernels' time.
        multiply_adds: Those of convolutions and matrix products.
        bytes_moved: The size of what it reads and writes, weights included.
        arithmetic: The type that it multiplies, such as "float32" or "int8", or else empty.
        share_of_limit: Its multiply-adds over the most that the run's threads could do in that time, if known.
    """

    kernel: str
    backend: str
    nodes: tuple[str, ...]
    calls: int
    seconds: float
    share: float
    multiply_adds: int
    bytes_moved: int
    arithmetic: str
    share_of_limit: float | None


class _Run(NamedTuple):
    """`timings` count from the run's start."""

    nanoseconds: int
    timings: list[Timing]


class Profile:
    """The times of a model's kernels. Make one with `Model.profile`.

    Attributes:
        kernels: In the order in which they first run.
        seconds: The median time of a run.
        runs: How many runs were timed.
        threads: The threads that a run may use.
    """

    def __init__(self, runs: list[_Run], threads: int, ceilings: Ceilings | None, plan: Plan) -> None:
        typical = sorted(runs, key=lambda run: run.nanoseconds)[len(runs) // 2]
        self.seconds: float = typical.nanoseconds / 1e9
        self.runs: int = len(runs)
        self.threads: int = threads
        self._timings, self._ceilings, self._plan = typical.timings, ceilings, plan
        counts = Counter(work for work, _ in _calls(typical.timings))
        totals = [_seconds_by_work(run.timings) for run in runs]
        medians = {work: statistics.median(total[work] for total in totals if work in total) for work in counts}
        whole = sum(medians.values()) or 1
        self.kernels: list[KernelProfile] = [
            self._kernel(work, counts[work], seconds, seconds / whole) for work, seconds in medians.items()
        ]

    def _kernel(self, work: Work, calls: int, seconds: float, share: float) -> KernelProfile:
        multiply_adds, moved = calls * work.multiply_adds, calls * work.bytes_moved
        is_on_processor = work.backend in ("cpu", "reference")
        limit = self._ceilings.multiply_adds.get(work.arithmetic) if self._ceilings and is_on_processor else None
        reached = multiply_adds / (seconds * limit * self.threads) if limit and seconds and multiply_adds else None
        figures = calls, seconds, share, multiply_adds, moved
        return KernelProfile(work.kernel, work.backend, work.origins, *figures, work.arithmetic, reached)

    def to_dict(self) -> dict[str, Any]:
        """Every figure, and the limits of one core, in a form that `json.dump` takes."""
        return {
            "seconds": self.seconds,
            "runs": self.runs,
            "threads": self.threads,
            "limits": self._ceilings and dataclasses.asdict(self._ceilings),
            "kernels": [dataclasses.asdict(kernel) | {"nodes": list(kernel.nodes)} for kernel in self.kernels],
        }

    def chrome_trace(self) -> dict[str, Any]:
        """The median run with a row for each thread. Perfetto opens what `json.dump` makes of it."""
        rows = {row: number for number, row in enumerate(rows_of(self._timings), 1)}
        names = [
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": number, "args": {"name": row}}
            for row, number in rows.items()
        ]
        return {"traceEvents": names + [_event(timing, rows[row_of(timing)]) for timing in self._timings]}

    def html(self, title: str = "Profile") -> str:
        """A self-contained page with the timeline, the kernels, a roofline, the memory plan and the graph."""
        from ulna.explain.report import profile_page

        return profile_page(self, title)

    def __repr__(self) -> str:
        slowest = sorted(self.kernels, key=lambda kernel: -kernel.seconds)[:3]
        shares = "".join(f", {kernel.share:.0%} in {inert(kernel.kernel)}" for kernel in slowest)
        return f"<profile of {len(self.kernels)} kernels: {duration(self.seconds)} a run{shares}>"


def profile(model: Model, inputs: Any, runs: int | None = None) -> Profile:
    """Times `runs` runs, or by default as many as fit half a second, after one that warms up."""
    if runs is not None and not (isinstance(runs, int) and runs >= 1):
        raise InputError(f"runs must be None or at least 1, not {runs!r}")
    variants, arrays = model._variants, input_arrays(model.inputs, inputs)
    _timed_run(variants, arrays)
    least, most = (runs, runs) if runs else (_LEAST_RUNS, _MOST_RUNS)
    traces: list[tuple[int, int, Trace]] = []
    end = time.monotonic() + _DEFAULT_SECONDS
    while len(traces) < least or (len(traces) < most and time.monotonic() < end):
        traces.append(_timed_run(variants, arrays))
    timed = [_run_from(start, returned, list(trace)) for start, returned, trace in traces]
    recipe = variants.recipe
    ceilings = measure_ceilings() if any(backend.name == "cpu" for backend in recipe.backends) else None
    return Profile(timed, recipe.settings.threads, ceilings, plan_for(variants, arrays))


def _timed_run(variants: Variants, arrays: list[NDArray]) -> tuple[int, int, Trace]:
    """When it starts and returns, and a trace that is read after the last run, so that runs follow closely."""
    trace, start = Trace(), time.monotonic_ns()
    variants.run(arrays, trace=trace)
    return start, time.monotonic_ns(), trace


def _run_from(start: int, returned: int, timings: list[Timing]) -> _Run:
    end = max((timing.end for timing in timings), default=returned)
    return _Run(end - start, [Timing(t.work, t.start - start, t.end - start, t.thread) for t in timings])


def _calls(timings: Sequence[Timing]) -> Iterator[tuple[Work, int]]:
    """Each call with its nanoseconds. Its threads' timings are neighbours, in the order of their numbers."""
    first = 0
    for index, (timing, following) in enumerate(zip(timings, [*timings[1:], None]), 1):
        if following is None or following.work != timing.work or following.thread <= timing.thread:
            parts, first = timings[first:index], index
            yield timing.work, max(part.end for part in parts) - min(part.start for part in parts)


def _seconds_by_work(timings: Sequence[Timing]) -> dict[Work, float]:
    totals: dict[Work, float] = {}
    for work, nanoseconds in _calls(timings):
        totals[work] = totals.get(work, 0) + nanoseconds / 1e9
    return totals


def row_of(timing: Timing) -> str:
    if timing.work.backend not in ("cpu", "reference"):
        return f"{timing.work.backend} device"
    return f"helper {timing.thread}" if timing.thread else "caller"


def rows_of(timings: Sequence[Timing]) -> list[str]:
    return sorted(set(map(row_of, timings)), key=lambda row: (len(row), row))


def _event(timing: Timing, row: int) -> dict[str, Any]:
    work = timing.work
    details = {"nodes": list(work.origins), "multiply_adds": work.multiply_adds, "bytes_moved": work.bytes_moved}
    span = {"ts": timing.start / 1000, "dur": (timing.end - timing.start) / 1000}
    return {"name": work.kernel, "cat": work.backend, "ph": "X", "pid": 1, "tid": row, **span, "args": details}
