"""Runs a compiled segment in working memory of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char
from time import monotonic
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import NDArray

from ulna.backends.protocol import Closed, Staging, Timing, Trace, Turn, Work
from ulna.codegen.driver import TIME_WORDS, Job
from ulna.codegen.kernel import Status
from ulna.codegen.repeater import Repeat
from ulna.errors import InputError
from ulna.ir.sizes import Sizes
from ulna.native.library import libc_address
from ulna.native.memory import address_of, aligned_zeros
from ulna.native.pool import clock_words

if TYPE_CHECKING:
    from ulna.backends.cpu.executable import CpuExecutable, Plan

_KEPT_BINDINGS = 64
_STAGED_BYTES = 16 << 10  # Copying less than this is quicker than asking for an array's address.
_WAKING_CYCLES = 700_000  # A shorter run gains too little from helpers that must first wake up.
_STREAK_SECONDS = 60e-6  # Runs that follow each other this closely keep the helpers awake, and so gain anyway.


class CpuRunner:
    """One block of memory, as large as the largest run so far, and a binding to it for each recent set of sizes."""

    def __init__(self, executable: CpuExecutable) -> None:
        self._executable = executable
        self._memory = aligned_zeros(0)
        self._bindings: dict[tuple[int, ...], Binding] = {}

    def run(
        self,
        inputs: Sequence[NDArray],
        sizes: Sizes,
        out: Sequence[NDArray | None] | None = None,
        trace: Trace | None = None,
    ) -> list[NDArray]:
        return (self._bindings.get(sizes.key) or self.bind(sizes)).run(inputs, out, trace)

    def bind(self, sizes: Sizes) -> Binding:
        if sizes.key not in self._bindings:
            plan = self._executable.plan(sizes)
            if len(self._memory) < plan.memory_bytes:
                self._bindings, self._memory = {}, aligned_zeros(0)  # The old block goes before the new one comes.
                self._memory = aligned_zeros(plan.memory_bytes, alignment=4096)
            elif len(self._bindings) >= _KEPT_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[sizes.key] = Binding(self._executable, plan, sizes, self._memory)
        return self._bindings[sizes.key]


class Binding:
    """A job that points at the tables and the memory for one set of sizes, and holds all that native code touches.

    A small input or output is staged: it is copied through an array here. A large one is lent: used where it lies.
    """

    def __init__(self, executable: CpuExecutable, plan: Plan, sizes: Sizes, memory: NDArray) -> None:
        self._executable, self._plan, self._sizes, self._memory = executable, plan, sizes, memory
        self._lead, self._threads = executable.lead, executable.threads
        self._pool = executable.pool if plan.shared_cycles else None
        self._is_plain = self._pool is None and len(plan.slices) == 1
        self._last_end = 0.0
        self.can_repeat = plan.most_turns > 1
        start, sized = address_of(memory), plan.sized
        bases = plan.bases.copy()
        bases[executable.tables.arena_numbers] = np.array(sized.offsets, np.uintp) + np.uintp(start)
        self._bases = bases.data
        self._stage_small_arrays()
        self._job = job = aligned_zeros(Job.WORDS, np.uint64)
        tables = sized.calls, sized.arguments, executable.kernel_addresses, bases
        job[[Job.CALLS, Job.ARGUMENTS, Job.KERNELS, Job.BASES]] = [address_of(table) for table in tables]
        job[[Job.SCRATCH, Job.SCRATCH_STRIDE]] = start + sized.arena_bytes, sized.scratch_bytes
        job[[Job.THREADS, Job.FIRST, Job.LAST]] = self._threads, 0, len(sized.calls)
        job[Job.TEAM] = self._pool.team_address if self._pool else 0
        self._job_address = byref(c_char.from_buffer(job.data))
        executable.watch(job)

    def _stage_small_arrays(self) -> None:
        executable = self._executable
        self._types = [(self._sizes.shape(t.shape), t.dtype) for t in (*executable.inputs, *executable.outputs)]
        edges = [(number, self._staged(number)) for number in range(len(self._types))]
        self._inputs, self._outputs = edges[: len(executable.inputs)], edges[len(executable.inputs) :]
        self._lent_outputs = [number for number, staged in self._outputs if staged is None]

    def _staged(self, number: int) -> NDArray | None:
        shape, dtype = self._types[number]
        if math.prod(shape) * dtype.itemsize > _STAGED_BYTES:
            return None
        array = aligned_zeros(math.prod(shape), dtype).reshape(shape)
        self._bases[number] = address_of(array)
        return array

    def staging(self) -> Staging | None:
        arrays = [staged for _, staged in self._inputs + self._outputs if staged is not None]
        if len(arrays) < len(self._types):
            return None
        start = functools.partial(self._lead, self._job_address) if self._is_plain else self._run_slices
        return Staging(arrays[: len(self._inputs)], arrays[len(self._inputs) :], start, self._fail)

    def run(
        self,
        inputs: Sequence[NDArray],
        out: Sequence[NDArray | None] | None = None,
        trace: Trace | None = None,
    ) -> list[NDArray]:
        """Written out, since each call or comprehension would add a tenth of a microsecond."""
        lent = {}
        for number, staged in self._inputs:
            if staged is None:
                lent[number] = self._lend(number, inputs[number])
            else:
                staged[...] = inputs[number]
        for number in self._lent_outputs:
            lent[number] = self._lend(number, self._target(number, out))
        if trace is not None:
            status = self._run_timed(trace)
        else:
            status = self._lead(self._job_address) if self._is_plain else self._run_slices()
        if status:
            self._fail(status)
        results = []
        for number, staged in self._outputs:
            results.append(lent[number] if staged is None else staged.copy())
        return results

    def repeat(self, turn: Turn, stacks: Sequence[NDArray], most: int) -> int:
        arrays, most = [*turn.inputs, *turn.outputs], min(most, self._plan.most_turns)
        words = [self._executable.leader_address, address_of(self._job), libc_address("memmove"), address_of(turn.flag)]
        words += [len(stacks) + len(turn.copies), most, 0]
        for row, stack in zip(turn.rows, stacks):
            words += address_of(row), address_of(stack), row.nbytes, row.nbytes
        for source, target in turn.copies:
            words += address_of(source), address_of(target), source.nbytes, 0
        loop, staged = np.array(words, np.uint64), self._bases[: len(arrays)].tobytes()
        if self._pool and self._pool.ready < self._threads:
            self._pool.wake(self._threads)
        try:
            for number, array in enumerate(arrays):
                arrays[number] = self._lend(number, array)
            if status := self._executable.repeat(address_of(loop)):
                self._fail(status)
        finally:
            self._bases.cast("B")[: len(staged)] = staged
        return int(loop[Repeat.TURNS])

    def _target(self, number: int, out: Sequence[NDArray | None] | None) -> NDArray:
        (shape, dtype), place = self._types[number], number - len(self._inputs)
        target = out[place] if out and place < len(out) else None
        return np.empty(shape, dtype) if target is None or target.shape != shape else target

    def _lend(self, number: int, array: NDArray) -> NDArray:
        """Shows native code an array, or a dense copy of it, which the caller must hold until the run ends."""
        shape, dtype = self._types[number]
        if array.shape != shape or array.dtype != dtype:
            raise InputError(f"an array is {array.dtype}{list(array.shape)} where {dtype}{list(shape)} is expected")
        if not array.flags.carray:
            array = np.require(array, requirements=["C", "A"])
        self._bases[number] = address_of(array)
        return array

    def _run_slices(self) -> int:
        pool, slices = self._pool, self._plan.slices
        status = 0
        for first, last in slices:
            if len(slices) > 1:
                self._job[[Job.FIRST, Job.LAST]] = first, last
            if pool and pool.ready < self._threads and self._is_worth_waking():
                pool.wake(self._threads)
            if status := self._lead(self._job_address):
                break
        self._last_end = monotonic()
        return status

    def _is_worth_waking(self) -> bool:
        return self._plan.shared_cycles >= _WAKING_CYCLES or monotonic() - self._last_end < _STREAK_SECONDS

    def _run_timed(self, trace: Trace) -> int:
        job, times = self._job.data, np.zeros((len(self._plan.sized.calls), self._threads, TIME_WORDS), np.int64)
        work = self._plan.work = self._plan.work or self._executable.work(self._sizes)
        trace.defer(functools.partial(_timings, work, times))
        try:
            job[Job.CLOCK], job[Job.CLOCK_ID] = clock_words()
            job[Job.TIMES] = address_of(times)
            return self._run_slices()
        finally:
            job[Job.TIMES] = 0

    def _fail(self, status: int) -> NoReturn:
        if status == Status.CANCELLED:
            raise Closed
        call = self._executable.tables.schedule.calls[int(self._job[Job.FAILED])]
        raise InputError(f"node {', '.join(map(repr, call.origins))} ({call.name}): an index is out of range")


def _timings(work: list[Work], times: NDArray) -> Iterator[Timing]:
    for call, thread in np.argwhere(times[..., 0]).tolist():
        start, end = times[call, thread, :2].tolist()
        yield Timing(work[call], start, end, thread)
