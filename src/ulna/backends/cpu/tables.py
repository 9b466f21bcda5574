"""A schedule as the tables that the driver walks. They hold no addresses, so every runner shares them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ulna.backends.arena import ArenaPlanner
from ulna.backends.common.schedule import Schedule
from ulna.backends.common.views import Buffer
from ulna.codegen.driver import MOST_CHUNKS, Call
from ulna.codegen.isa import Isa
from ulna.codegen.kernel import Kernel, Spec, split_arguments
from ulna.ir.sizes import Dim, Size, Sizes

_SHARED_CYCLES = 4_500  # A shorter call is over before sharing it has paid.
_CHUNK_CYCLES = 24_000
_CHUNKS_PER_THREAD = 16


def _within_a_word(size: int) -> int:
    """Only the stride of an axis with one element, or a size that the memory limit refuses, can be larger."""
    return max(min(size, 2**62), -(2**62))


class _Column:
    """Integers of which some are free sizes. Filling them in evaluates each distinct size once."""

    def __init__(self, values: Sequence[Size]) -> None:
        self._fixed = np.array([0 if isinstance(value, Dim) else value for value in values], np.int64)
        self._places = [place for place, value in enumerate(values) if isinstance(value, Dim)]
        distinct = {value: None for value in values if isinstance(value, Dim)}
        numbers = {size: number for number, size in enumerate(distinct)}
        self._sizes, self._picks = list(distinct), [numbers[values[place]] for place in self._places]  # type: ignore[index]

    def __call__(self, sizes: Sizes) -> NDArray[np.int64]:
        if not self._places:
            return self._fixed
        filled = self._fixed.copy()
        filled[self._places] = np.array([_within_a_word(sizes[size]) for size in self._sizes], np.int64)[self._picks]
        return filled


@dataclass(eq=False)
class Sized:
    """The tables for one set of sizes. `offsets` place the arena's buffers."""

    calls: NDArray[np.int64]
    arguments: NDArray[np.int64]
    cycles: NDArray[np.int64]
    buffer_bytes: list[int]
    offsets: list[int]
    arena_bytes: int
    scratch_bytes: int


class Tables:
    """`buffers` lists the inputs, the outputs, and then the rest. A call names a buffer by its place there."""

    def __init__(self, schedule: Schedule, isa: Isa) -> None:
        self.schedule = schedule
        self._isa = isa
        numbers = {view.buffer: number for number, view in enumerate((*schedule.inputs, *schedule.outputs))}
        kernels: dict[Spec, int] = {}
        prepared: dict[Spec, tuple[int, list[Size], Size, Size]] = {}
        self.lifetimes: dict[Buffer, tuple[int, int]] = {}
        records: list[Size] = []
        arguments: list[Size] = []
        for index, call in enumerate(schedule.calls):
            if (known := prepared.get(call.spec)) is None:
                spec, words = split_arguments(call.spec)
                known = kernels.setdefault(spec, len(kernels)), words, call.spec.tiles, call.spec.scratch_bytes
                prepared[call.spec] = known
            kernel, words, tiles, scratch = known
            records += [kernel, tiles, 0, len(arguments), call.results, call.cycles, scratch]
            arguments += words
            for buffer, offset in call.buffers:
                arguments += [numbers.setdefault(buffer, len(numbers)), offset]
                if buffer.kind == "arena":
                    self.lifetimes[buffer] = self.lifetimes.get(buffer, (index,))[0], index
        self.kernels = list(kernels)
        self.buffers = list(numbers)
        self.arena_numbers = [numbers[buffer] for buffer in self.lifetimes]
        self._records, self._arguments = _Column(records), _Column(arguments)
        self._buffer_bytes = _Column([buffer.nbytes for buffer in self.lifetimes])
        self._planner = ArenaPlanner(list(self.lifetimes.values()))

    def generators(self) -> dict[str, Callable[[], str]]:
        """For each kernel, its description and what writes its IR."""
        return {repr(spec): lambda spec=spec: Kernel(spec, self._isa).module() for spec in self.kernels}  # type: ignore[misc]

    def sized(self, sizes: Sizes, threads: int) -> Sized:
        records = self._records(sizes).reshape(-1, Call.WORDS + 3)
        calls = records[:, : Call.WORDS].copy()
        results, cycles, scratch = records[:, Call.WORDS :].T
        calls[results == 0, Call.TILES] = 0
        if threads > 1:
            shares = np.clip(cycles // (_CHUNK_CYCLES * threads), 1, _CHUNKS_PER_THREAD) * threads
            shares = np.minimum(shares, np.minimum(2 * cycles // _SHARED_CYCLES, MOST_CHUNKS))
            calls[:, Call.CHUNKS] = np.minimum(shares, calls[:, Call.TILES])
        buffer_bytes = self._buffer_bytes(sizes).tolist()
        offsets, arena_bytes = self._planner.plan(buffer_bytes)
        scratch_bytes = int(scratch.max(initial=0))
        scratch_bytes += -scratch_bytes % 128
        return Sized(calls, self._arguments(sizes), cycles, buffer_bytes, offsets, arena_bytes, scratch_bytes)
