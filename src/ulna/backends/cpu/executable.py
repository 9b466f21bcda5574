"""A segment's compiled code and packed weights."""

from __future__ import annotations

import ctypes
import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ulna.backends.common.schedule import KernelCall
from ulna.backends.cpu.runner import CpuRunner
from ulna.backends.cpu.schedule import make_schedule
from ulna.backends.cpu.tables import Sized, Tables
from ulna.backends.protocol import Allocation, Outline, Segment, Settings, Work
from ulna.codegen import driver
from ulna.codegen.isa import Isa
from ulna.codegen.repeater import repeater
from ulna.ir.limits import check_limit
from ulna.ir.sizes import Sizes, SizeSpace
from ulna.native.library import Library, images_for
from ulna.native.memory import address_of, aligned
from ulna.native.pool import MOST_THREADS, Pool, join_pool

_KEPT_PLANS = 256
_SLICE_CYCLES = 200_000_000  # A longer run returns to Python now and then, so that Ctrl-C is prompt.


@dataclass(eq=False)
class Plan:
    """What runs with one set of sizes share.

    Attributes:
        bases: The addresses of the constants and the tables.
        shared_cycles: The estimated cost of the calls that threads share.
        slices: Ranges of calls, each of which the driver makes at one go.
        most_turns: How often the driver may make all calls at one go, as a loop's body.
        work: Filled in by the first run that is timed.
    """

    sized: Sized
    bases: NDArray
    tables: list[NDArray]
    memory_bytes: int
    shared_cycles: int
    slices: list[tuple[int, int]]
    most_turns: int
    work: list[Work] | None = None


class CpuExecutable:
    def __init__(self, segment: Segment, isa: Isa, settings: Settings) -> None:
        self.isa = isa
        self.settings = settings
        self.threads = min(settings.threads, MOST_THREADS)
        self.inputs = [tensor.type for tensor in segment.inputs]
        self.outputs = [tensor.type for tensor in segment.outputs]
        with np.errstate(all="ignore"):
            self.tables = Tables(make_schedule(segment, isa, settings.optimize), isa)
        self.pool: Pool | None = None
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._jobs: weakref.WeakValueDictionary[int, NDArray] = weakref.WeakValueDictionary()
        self._is_cancelled = False

    def images(self) -> list[bytes]:
        """The machine code of the leader, the helper, the repeater and each kernel. Asking for it fills the cache."""
        drivers = {
            "leader": lambda: driver.leader(self.isa).module(),
            "helper": lambda: driver.helper(self.isa).module(),
            "repeater": lambda: repeater(self.isa).module(),
        }
        return images_for(self.isa, drivers | self.tables.generators(), self.settings.progress)

    def constants(self) -> dict[int, NDArray]:
        """The content of each constant buffer, by its number."""
        return self._contents("constant", Sizes(SizeSpace()))

    def _contents(self, kind: str, sizes: Sizes) -> dict[int, NDArray]:
        buffers = enumerate(self.tables.buffers)
        with np.errstate(all="ignore"):
            return {number: aligned(b.content(sizes)) for number, b in buffers if b.kind == kind and b.content}

    def compile(self) -> None:
        packed = sum(Sizes(SizeSpace())[buffer.nbytes] for buffer in self.tables.buffers if buffer.kind == "constant")
        check_limit(self.settings.limits, "memory", packed // 2, "half the bytes of the constants")
        leader, helper, *others = self.images()
        self._library = Library([leader, *others])
        self.leader_address, repeater_address, *kernel_addresses = self._library.addresses
        # It takes a ready `byref` of a job. Declaring that would only add a conversion to every run.
        self.lead = ctypes.CFUNCTYPE(ctypes.c_int32)(self.leader_address)
        self.repeat = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(repeater_address)
        self.kernel_addresses = np.array(kernel_addresses, np.uintp)
        self._constants = self.constants()
        self._bases = _with_addresses(np.zeros(len(self.tables.buffers), np.uintp), self._constants)
        if self.threads > 1:
            self.pool = join_pool(helper)
            weakref.finalize(self, self.pool.leave)

    def runner(self) -> CpuRunner:
        return CpuRunner(self)

    def watch(self, job: NDArray) -> None:
        """Lets `cancel` reach a job for as long as it lives."""
        self._jobs[id(job)] = job
        if self._is_cancelled:
            job[driver.Job.CANCEL] = 1

    def cancel(self) -> None:
        self._is_cancelled = True
        for reference in self._jobs.valuerefs():  # a copy, since other threads may be adding jobs
            if (job := reference()) is not None:
                job[driver.Job.CANCEL] = 1

    def plan(self, sizes: Sizes) -> Plan:
        plan = self._plans.get(sizes.key)
        if plan is None:
            plan = self._new_plan(sizes)
            if len(self._plans) >= _KEPT_PLANS:
                self._plans = {}
            self._plans[sizes.key] = plan
        return plan

    def _new_plan(self, sizes: Sizes) -> Plan:
        sized = self.tables.sized(sizes, self.threads)
        memory_bytes = sized.arena_bytes + sized.scratch_bytes * self.threads
        edges = sum(sizes[kind.nbytes] for kind in (*self.inputs, *self.outputs))
        tables_bytes = sum(sizes[buffer.nbytes] for buffer in self.tables.buffers if buffer.kind == "table")
        check_limit(self.settings.limits, "memory", memory_bytes + edges + tables_bytes, "the working memory in bytes")
        tables = self._contents("table", sizes)
        bases = _with_addresses(self._bases.copy(), tables)
        shared_cycles = int(sized.cycles[sized.calls[:, driver.Call.CHUNKS] > 1].sum())
        most_turns = _SLICE_CYCLES // (int(sized.cycles.sum()) + edges + 1)
        return Plan(sized, bases, list(tables.values()), memory_bytes, shared_cycles, _slices(sized.cycles), most_turns)

    def outline(self, sizes: Sizes) -> Outline:
        sized = self.tables.sized(sizes, self.threads)
        pieces = zip(self.tables.lifetimes.items(), sized.offsets, sized.buffer_bytes)
        memory = [Allocation(buffer.name, offset, size, *lifetime) for (buffer, lifetime), offset, size in pieces]
        if sized.scratch_bytes:
            last = len(sized.calls) - 1
            memory.append(Allocation("scratch", sized.arena_bytes, sized.scratch_bytes * self.threads, 0, last))
        return Outline(self.work(sizes), memory, self.tables.schedule.notes)

    def work(self, sizes: Sizes) -> list[Work]:
        return [_work(call, sizes) for call in self.tables.schedule.calls]


def _slices(cycles: NDArray) -> list[tuple[int, int]]:
    ends = (np.flatnonzero(np.diff(np.cumsum(cycles) // _SLICE_CYCLES)) + 1).tolist()
    return list(zip([0, *ends], [*ends, len(cycles)]))


def _with_addresses(bases: NDArray, arrays: dict[int, NDArray]) -> NDArray:
    bases[list(arrays)] = [address_of(array) for array in arrays.values()]
    return bases


def _work(call: KernelCall, sizes: Sizes) -> Work:
    return Work(call.name, "cpu", call.origins, sizes[call.multiply_adds], sizes[call.bytes_moved], call.arithmetic)
