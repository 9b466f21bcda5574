"""Runs a compiled segment in working memory of its own."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ulna.backends.protocol import Timing
from ulna.codegen.driver import Call, Job
from ulna.errors import InputError
from ulna.ir.sizes import Sizes
from ulna.native.memory import address_of, aligned_zeros
from ulna.native.pool import clock_words

if TYPE_CHECKING:
    from ulna.backends.cpu.executable import CpuExecutable

_STAGED_BYTES = 24 << 10  # Copying less than this is quicker than asking NumPy for an array's address.
_SLICE_CYCLES = 200_000_000  # A longer run returns to Python now and then, so that Ctrl-C is prompt.
_WAKING_CYCLES = 700_000  # A shorter run gains too little from helpers that must first wake up.
_STREAK_SECONDS = 60e-6  # Runs that follow each other this closely keep the helpers awake, and so gain anyway.


class CpuRunner:
    def __init__(self, executable: CpuExecutable) -> None:
        self._executable = executable
        self._lead, self._pool, self._threads = executable.lead, executable.pool, executable.threads
        self._job = aligned_zeros(Job.WORDS, np.uint64)
        self._job_address = address_of(self._job)
        self._memory = aligned_zeros(0)
        self._sizes: Sizes | None = None
        self._last_end = 0.0

    def _bind(self, sizes: Sizes) -> None:
        """Points the job at the tables and the memory for these sizes."""
        self._sizes = None
        executable, job = self._executable, self._job
        self._plan = plan = executable.plan(sizes)
        sized = plan.sized
        scratch_bytes = sized.scratch_bytes * self._threads
        if len(self._memory) < sized.arena_bytes + scratch_bytes:
            self._memory = aligned_zeros(0)  # The old block goes before the new one comes.
            self._memory = aligned_zeros(sized.arena_bytes + scratch_bytes, alignment=4096)
        start = address_of(self._memory)
        self._bases = plan.bases.copy()
        self._bases[executable.tables.arena_numbers] = np.array(sized.offsets, np.uintp) + np.uintp(start)
        self._stage_small_arrays(sizes)
        self._shared_cycles = int(sized.cycles[sized.calls[:, Call.CHUNKS] > 1].sum())
        ends = np.flatnonzero(np.diff(np.cumsum(sized.cycles) // _SLICE_CYCLES)) + 1
        self._slices = list(zip([0, *ends.tolist()], [*ends.tolist(), len(sized.calls)])) if len(ends) else None
        tables = sized.calls, sized.arguments, executable.kernel_addresses, self._bases
        job[[Job.CALLS, Job.ARGUMENTS, Job.KERNELS, Job.BASES]] = [address_of(table) for table in tables]
        job[[Job.SCRATCH, Job.SCRATCH_STRIDE]] = start + sized.arena_bytes, sized.scratch_bytes
        job[[Job.THREADS, Job.FIRST, Job.LAST]] = self._threads, 0, len(sized.calls)
        job[Job.TEAM] = self._pool.team_address if self._pool and self._shared_cycles else 0
        self._sizes = sizes

    def _stage_small_arrays(self, sizes: Sizes) -> None:
        """A small input or output has an array here that it is copied through. A large one is used where it lies."""
        executable = self._executable
        edges = [(sizes.shape(kind.shape), kind.dtype) for kind in (*executable.inputs, *executable.outputs)]
        staged: list[NDArray | None] = []
        for number, (shape, dtype) in enumerate(edges):
            count = int(np.prod(shape))
            array = aligned_zeros(count, dtype).reshape(shape) if count * dtype.itemsize <= _STAGED_BYTES else None
            staged.append(array)
            self._bases[number] = 0 if array is None else address_of(array)
        count = len(executable.inputs)
        self._staged_inputs, self._staged_outputs, self._output_types = staged[:count], staged[count:], edges[count:]
        self._is_all_staged = all(array is not None for array in staged)

    def run(
        self,
        inputs: Sequence[NDArray],
        sizes: Sizes,
        out: Sequence[NDArray | None] | None = None,
        trace: list[Timing] | None = None,
    ) -> list[NDArray]:
        if sizes is not self._sizes:
            self._bind(sizes)
        held = []
        for number, staged in enumerate(self._staged_inputs):
            if staged is None:
                held.append(self._lend(number, np.require(inputs[number], requirements="CA")))
            else:
                staged[...] = inputs[number]
        results = self._staged_outputs if self._is_all_staged else self._result_arrays(out)
        if self._shared_cycles:
            self._wake_helpers()
        status = self._lead(self._job_address) if trace is None and not self._slices else self._run_slowly(trace)
        if self._shared_cycles:
            self._last_end = time.monotonic()
        if status:
            call = self._executable.tables.schedule.calls[int(self._job[Job.FAILED])]
            raise InputError(f"node {', '.join(map(repr, call.origins))} ({call.name}): an index is out of range")
        return [result if staged is None else staged.copy() for result, staged in zip(results, self._staged_outputs)]  # type: ignore[misc]

    def _lend(self, number: int, array: NDArray) -> NDArray:
        self._bases[number] = address_of(array)
        return array

    def _result_arrays(self, out: Sequence[NDArray | None] | None) -> list[NDArray | None]:
        results = list(self._staged_outputs)
        for index, staged in enumerate(results):
            if staged is None:
                array = out[index] if out else None
                array = np.empty(*self._output_types[index]) if array is None else array
                results[index] = self._lend(len(self._staged_inputs) + index, array)
        return results

    def _wake_helpers(self) -> None:
        pool = self._pool
        if pool and pool.ready < self._threads:
            if self._shared_cycles >= _WAKING_CYCLES or time.monotonic() - self._last_end < _STREAK_SECONDS:
                pool.wake(self._threads)

    def _run_slowly(self, trace: list[Timing] | None) -> int:
        """In slices, or with each call timed, or both."""
        job, count = self._job, len(self._plan.sized.calls)
        times = np.zeros((count if trace is not None else 0, self._threads, 2), np.int64)
        job[[Job.TIMES, Job.CLOCK, Job.CLOCK_ID]] = address_of(times) if trace is not None else 0, *clock_words()
        try:
            for first, last in self._slices or [(0, count)]:
                job[[Job.FIRST, Job.LAST]] = first, last
                self._wake_helpers()
                if status := self._lead(self._job_address):
                    return status
        finally:
            job[Job.TIMES] = 0
        if trace is not None and self._sizes is not None:
            work, spans = self._executable.work(self._sizes), times.tolist()
            trace += [
                Timing(work[call], *spans[call][thread], thread) for call, thread in np.argwhere(times[..., 0]).tolist()
            ]
        return 0
