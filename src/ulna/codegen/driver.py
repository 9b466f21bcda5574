"""The driver: it walks a list of kernel calls, and shares their tiles with any threads that are helping.

    i32 leader(i64 *job)                makes calls `first` to `last`, and returns a `Status`
    i32 helper(i64 *team, index thread) takes tiles from whoever leads the team, and returns when it is idle

The leader cuts a call into chunks and deals each thread a range of them, in a word of its own. A thread claims
chunks from the front of its range, so it tends to meet the same rows in each layer, and then takes from the back
of the others'. The leader waits for finished chunks and never for a thread, so a helper that is asleep, slow or
descheduled costs only the chunk that it holds. What a helper reads after a claim is stable, since the leader
cannot move on before that chunk is counted.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

from ulna.codegen.function import POINTER, Function
from ulna.codegen.isa import Isa
from ulna.codegen.kernel import Status
from ulna.codegen.values import Extent, Pointer, Type, Value

_LINE = 16  # words in two cache lines, which some processors fetch together
_STATUS = Type("i32")
_SPINS_BEFORE_YIELD = 256


class Job(enum.IntEnum):
    """The words of a job. Those that hold addresses are marked."""

    CALLS = 0  # address of the `Call` records
    ARGUMENTS = 1  # address of all calls' arguments
    KERNELS = 2  # address of the table of kernels
    BASES = 3  # address of the table of buffers
    SCRATCH = 4  # address of thread 0's scratch
    SCRATCH_STRIDE = 5
    TEAM = 6  # address, or 0 to work alone
    THREADS = 7
    FIRST = 8
    LAST = 9
    CANCEL = 10  # set from outside to stop between calls
    FAILED = 11  # the call that returned a status
    TIMES = 12  # address of a start and an end for each call and thread, or 0
    CLOCK = 13  # address of `clock_gettime`; used only with TIMES
    CLOCK_ID = 14
    WORDS = 16


class Call(enum.IntEnum):
    """The words of a call's record."""

    KERNEL = 0
    TILES = 1
    CHUNKS = 2  # at most `MOST_CHUNKS`; with fewer than 2 the leader works alone
    ARGUMENTS = 3  # where its arguments start
    WORDS = 4


class Team(enum.IntEnum):
    """The words of a team, spread over cache lines by who writes them. Zeros are a team without a leader."""

    JOB = 0  # address of the leader's job
    CALL = 1
    LED = _LINE  # the threads of the leader's job, or 0 while there is no leader
    CLOCK = _LINE + 1  # address of `clock_gettime`
    CLOCK_ID = _LINE + 2
    YIELD = _LINE + 3  # address of `sched_yield`
    PATIENCE = _LINE + 4  # nanoseconds that a helper waits for a leader
    DONE = 2 * _LINE
    STATUS = 2 * _LINE + 1
    RANGES = 3 * _LINE  # one line for each thread: the next chunk, the end << 16, and the threads << 32


MOST_CHUNKS = 0xFFFF
TIME_WORDS = _LINE  # Each start and end has cache lines of its own, or threads would slow each other by writing them.


def team_words(threads: int) -> int:
    return Team.RANGES + threads * _LINE


class _Driver(Function):
    """What the leader and the helpers share."""

    def __init__(self, name: str, isa: Isa, parameters: list[Type]) -> None:
        super().__init__(name, parameters, isa.index)
        self.isa = isa

    def number(self, words: Pointer, word: Extent) -> Value:
        return (words + word).load().to(self.index.element)

    def address(self, words: Pointer, word: int, element: str = "i64") -> Pointer:
        return Pointer((words + word).to("ptr").load(), element)

    def atomic_load(self, at: Pointer, order: str = "acquire") -> Value:
        return self.emit(Type("i64"), f"load atomic i64, {at.address} {order}, align 8")

    def atomic_store(self, at: Pointer, value: Extent, order: str = "release") -> None:
        self.statement(f"store atomic {self.extent(value).to('i64')}, {at.address} {order}, align 8")

    def exchange(self, at: Pointer, old: Extent, new: Extent) -> Value:
        """Stores `new` if the word still holds `old`, and says whether it did."""
        old, new = (self.extent(value).to("i64") for value in (old, new))
        pair = self.emit(Type("i64"), f"cmpxchg {at.address}, {old}, {new} acq_rel acquire")
        return self.emit(Type("bool"), f"extractvalue {{i64, i1}} {pair.name}, 1")

    def now(self, words: Pointer, clock: int) -> Value:
        """Nanoseconds, from the clock whose address and id are at `clock`."""
        time = self.array(self.index.element, 2)
        self.call(self.address(words, clock).base, _STATUS, (words + clock + 1).load().to("i32"), time.base)
        return time.load().to("i64") * 1_000_000_000 + (time + 1).load().to("i64")

    def run_tiles(self, job: Pointer, call: Value, thread: Extent, first: Extent, last: Extent) -> Value:
        record = self.address(job, Job.CALLS) + call * Call.WORDS
        kernel = (self.address(job, Job.KERNELS, "ptr") + self.number(record, Call.KERNEL)).load()
        arguments = self.address(job, Job.ARGUMENTS) + self.number(record, Call.ARGUMENTS)
        scratch = self.address(job, Job.SCRATCH, "u8") + thread * self.number(job, Job.SCRATCH_STRIDE)
        pointers = arguments.address, self.address(job, Job.BASES).base, scratch.address
        return self.call(kernel, _STATUS, *pointers, self.extent(first), self.extent(last))

    def note_start(self, job: Pointer, call: Value, thread: Extent) -> None:
        """Only the first one counts, since a thread may come back to a call."""
        with self.when(self.number(job, Job.TIMES).differs(0)):
            start = self._times(job, call, thread)
            with self.when(start.load().equals(0)):
                start.store(self.now(job, Job.CLOCK))

    def note_end(self, job: Pointer, call: Value, thread: Extent) -> None:
        with self.when(self.number(job, Job.TIMES).differs(0)):
            (self._times(job, call, thread) + 1).store(self.now(job, Job.CLOCK))

    def _times(self, job: Pointer, call: Value, thread: Extent) -> Pointer:
        return self.address(job, Job.TIMES) + (call * self.number(job, Job.THREADS) + thread) * TIME_WORDS

    def work(self, team: Pointer, thread: Extent, threads: Value) -> None:
        """Runs chunks until none is left, and then counts them as done."""
        finished = self.variable(self.constant(0, "i64"))
        for turn in self.loop(0, threads):
            owner = self.select(thread + turn < threads, thread + turn, thread + turn - threads)
            for chunk in self._claims(team + Team.RANGES + owner * _LINE, thread, turn.equals(0)):
                job, call = self.address(team, Team.JOB), self.number(team, Team.CALL)
                record = self.address(job, Job.CALLS) + call * Call.WORDS
                tiles, chunks = (record + Call.TILES).load(), (record + Call.CHUNKS).load()
                first, last = ((tiles * (chunk + end) // chunks).to(self.index.element) for end in (0, 1))
                self.note_start(job, call, thread)
                status = self.run_tiles(job, call, thread, first, last)
                with self.when(status.differs(Status.OK)):
                    self.atomic_store(team + Team.STATUS, status, "monotonic")
                finished.value += 1
        with self.when(finished.value.differs(0)):
            self.note_end(self.address(team, Team.JOB), self.number(team, Team.CALL), thread)
            self.emit(Type("i64"), f"atomicrmw add {(team + Team.DONE).address}, {finished.value} release")

    def _claims(self, dealt: Pointer, thread: Extent, is_own: Value) -> Iterator[Value]:
        with self.forever() as leave_if:
            word = self.atomic_load(dealt)
            front, end = word & MOST_CHUNKS, word >> 16 & MOST_CHUNKS
            # A late helper may find the range of a later job, which has no scratch for a thread beyond its own.
            leave_if((front >= end) | (word >> 32 <= self.extent(thread).to("i64")))
            with self.when(self.exchange(dealt, word, self.select(is_own, word + 1, word - (1 << 16)))):
                yield self.select(is_own, front, end - 1)

    def spin(self, team: Pointer) -> Iterator[tuple]:
        """A waiting loop, as `(leave_if, is_slow)`. Now and then it gives way to threads that have no core."""
        spins = self.variable(0)
        with self.forever() as leave_if:
            spins.value += 1
            is_slow = (spins.value % _SPINS_BEFORE_YIELD).equals(0)
            yield leave_if, is_slow
            self.isa.relax(self)
            with self.when(is_slow):
                self.call(self.address(team, Team.YIELD).base, _STATUS)


def leader(isa: Isa, name: str = "kernel") -> Function:
    f = _Driver(name, isa, [POINTER])
    job = Pointer(f.parameters[0], "i64")
    team, leads = f.address(job, Job.TEAM), f.variable(f.constant(0, "bool"))
    with f.when(f.number(job, Job.TEAM).differs(0)):
        # A team that has a leader leaves this job to work alone.
        leads.value = f.exchange(team + Team.LED, 0, f.number(job, Job.THREADS))
    status = f.variable(f.constant(Status.OK, "i32"))
    call = f.variable(f.number(job, Job.FIRST))
    with f.forever() as leave_if:
        leave_if(call.value >= f.number(job, Job.LAST))
        record = f.address(job, Job.CALLS) + call.value * Call.WORDS
        tiles, chunks = f.number(record, Call.TILES), f.number(record, Call.CHUNKS)
        is_shared = leads.value & (chunks > 1)
        with f.when(is_shared):
            status.value = _share(f, team, job, call.value, chunks)
        with f.when(~is_shared & (tiles > 0)):
            f.note_start(job, call.value, 0)
            status.value = f.run_tiles(job, call.value, 0, 0, tiles)
            f.note_end(job, call.value, 0)
        status.value = f.select(f.atomic_load(job + Job.CANCEL, "monotonic").equals(0), status.value, Status.CANCELLED)
        leave_if(status.value.differs(Status.OK))
        call.value += 1
    with f.when(status.value.differs(Status.OK)):
        (job + Job.FAILED).store(call.value)
    with f.when(leads.value):
        f.atomic_store(team + Team.LED, 0)
    f.give_back(status.value)
    return f


def _share(f: _Driver, team: Pointer, job: Pointer, call: Value, chunks: Value) -> Value:
    threads = f.number(job, Job.THREADS)
    (team + Team.JOB).to("ptr").store(job.address)
    (team + Team.CALL).store(call)
    for word in (Team.DONE, Team.STATUS):
        f.atomic_store(team + word, 0, "monotonic")
    for thread in f.loop(0, threads):
        front, end = ((chunks * (thread + edge) // threads).to("i64") for edge in (0, 1))
        f.atomic_store(team + Team.RANGES + thread * _LINE, front | end << 16 | threads.to("i64") << 32)
    f.work(team, 0, threads)
    for leave_if, _ in f.spin(team):
        leave_if(f.atomic_load(team + Team.DONE).equals(chunks.to("i64")))
    return f.atomic_load(team + Team.STATUS, "monotonic").to("i32")


def helper(isa: Isa, name: str = "kernel") -> Function:
    f = _Driver(name, isa, [POINTER, Type(isa.index)])
    team, thread = Pointer(f.parameters[0], "i64"), f.parameters[1]
    dealt = team + Team.RANGES + thread * _LINE
    with f.forever():
        idle_since = f.variable(f.constant(0, "i64"))
        for leave_if, is_slow in f.spin(team):
            word = f.atomic_load(dealt)
            leave_if(word & MOST_CHUNKS < word >> 16 & MOST_CHUNKS)
            with f.when(is_slow):
                now = f.now(team, Team.CLOCK)
                is_wanted = f.atomic_load(team + Team.LED, "monotonic") > thread.to("i64")
                idle_since.value = f.select(is_wanted | idle_since.value.equals(0), now, idle_since.value)
                with f.when(now - idle_since.value > f.atomic_load(team + Team.PATIENCE, "monotonic")):
                    f.give_back(Status.OK)
        f.work(team, thread, (f.atomic_load(dealt) >> 32).to(isa.index))
    return f
