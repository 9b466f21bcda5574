"""The function that runs a program: what `ProgramRunner` and `CpuRunner` do in Python, as generated code.

    i32 stages(u8 **edges, u8 *memory, i64 *job, u8 *scratch, index threads)

`edges` has the addresses of the inputs, the outputs and then the state. The caller has set the job's words for threads.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.executable import CpuExecutable
from ulna.codegen.driver import Job
from ulna.codegen.function import POINTER, Function
from ulna.codegen.values import CACHE_LINE, Extent, Pointer, Type
from ulna.export.module import Module, symbol
from ulna.ir.graph import Tensor
from ulna.ir.sizes import Sizes
from ulna.ops.control import If, Loop
from ulna.runtime.program import Program, Stage

LEADER = "driver.leader"
STATUS = Type("i32")

_PLANNED_THREADS = 8  # Calls are cut into chunks for each number of threads up to this. More share the last plan.


class Outcome(enum.IntEnum):
    """What an exported run returns. The first two are also a kernel's `Status`."""

    OK = 0
    INDEX_OUT_OF_RANGE = 1
    ENDLESS_LOOP = 3
    BAD_ARGUMENT = 4


def state_offsets(program: Program) -> list[int]:
    """Where each tensor lies in the caller's state, and at last the size of the whole."""
    return np.cumsum([0, *(_rounded(state.initial.nbytes, 16) for state in program.graph.state)]).tolist()


def copy_bytes(f: Function, target: Pointer, source: Pointer, count: int) -> None:
    arguments = target.address, source.address, f.extent(count), f.constant(0, "bool")
    f.call(f"llvm.memcpy.p0.p0.{f.index}", None, *arguments)


def _rounded(count: int, unit: int = 2 * CACHE_LINE) -> int:
    return count + -count % unit


def _bytes(tensor: Tensor) -> int:
    return int(tensor.type.nbytes)


class Stages(Function):
    """`memory_bytes` and, for each thread, `scratch_bytes` are what it needs."""

    def __init__(self, module: Module, program: Program) -> None:
        super().__init__("program.stages", [POINTER] * 4 + [Type(module.isa.index)], module.isa.index)
        edges, memory, job, self._scratch, self._threads = self.parameters
        self._module, self._data = module, module.data(self)
        self._memory, self._job = Pointer(memory, "u8"), Pointer(job, "i64")
        self.memory_bytes = self.scratch_bytes = self._top = 0
        graph = program.graph
        inputs, outputs = len(graph.inputs), len(graph.outputs)
        places = [Pointer((Pointer(edges, "ptr") + n).load(), "u8") for n in range(inputs + outputs + 1)]
        state = [places[-1] + offset for offset in state_offsets(program)[:-1]]
        # The next state waits aside, since the old one is still being read, and must survive a run that fails.
        following = [self._allocate(_bytes(one.after)) for one in graph.state]
        self._program(program, [*places[:inputs], *state], [*places[inputs:-1], *following])
        self._copy([one.after for one in graph.state], following, state)

    def _allocate(self, count: int) -> Pointer:
        """Memory is a stack. A stage gives back what it took by restoring `_top`."""
        place = self._memory + self._top
        self._top += _rounded(count)
        self.memory_bytes = max(self.memory_bytes, self._top)
        return place

    def _copy(self, tensors: Sequence[Tensor], sources: Sequence[Pointer], targets: Sequence[Pointer]) -> None:
        for tensor, source, target in zip(tensors, sources, targets):
            if source is not target:
                copy_bytes(self, target, source, _bytes(tensor))

    def _program(self, program: Program, sources: Sequence[Pointer], results: Sequence[Pointer]) -> None:
        places = dict(zip(program.results, results)) | dict(zip(program.sources, sources))

        def read(tensor: Tensor) -> Pointer:
            return places[tensor] if tensor.value is None else self._data + self._module.add_data(tensor.value)

        for stage in program.stages:
            places |= {tensor: self._allocate(_bytes(tensor)) for tensor in stage.outputs if tensor not in places}
            inputs, outputs = [read(tensor) for tensor in stage.inputs], [places[tensor] for tensor in stage.outputs]
            top, op = self._top, stage.nodes[0].op
            if isinstance(stage.executable, CpuExecutable):
                self._segment(stage.executable, program.no_sizes, [*inputs, *outputs])
            elif isinstance(op, If):
                is_true = inputs[0].load().differs(0)
                for condition, branch in zip((is_true, ~is_true), stage.programs):
                    with self.when(condition):
                        self._program(branch, inputs[1:], outputs)
            else:
                self._loop(stage, inputs, outputs)
            self._top = top
        self._copy(program.results, [read(tensor) for tensor in program.results], results)

    def _loop(self, stage: Stage, inputs: list[Pointer], outputs: list[Pointer]) -> None:
        op, (body,) = stage.nodes[0].op, stage.programs
        assert isinstance(op, Loop)
        count, kinds = op.carried, body.results[1:]
        carried, steady = outputs[:count], inputs[count + 1 :]
        flag, *results = (self._allocate(_bytes(tensor)) for tensor in body.results)
        self._copy(body.results, inputs[: count + 1], [flag, *carried])
        most = min([body.limits.iterations, *(int(tensor.shape[0]) for tensor in stage.outputs[count:])])
        turn = self.variable(self.constant(0, "i64"))
        with self.forever() as leave_if:
            leave_if(flag.load().equals(0))
            with self.when(turn.value >= most):
                self.give_back(Outcome.ENDLESS_LOOP)
            self._program(body, [*carried, *steady], [flag, *results])
            index = turn.value.to(self.index.element)
            rows = [stacked + index * _bytes(row) for stacked, row in zip(outputs[count:], kinds[count:])]
            self._copy(kinds, results, [*carried, *rows])
            turn.value += 1

    def _segment(self, executable: CpuExecutable, sizes: Sizes, edges: list[Pointer]) -> None:
        module, tables = self._module, executable.tables
        plans = [tables.sized(sizes, threads) for threads in range(1, _PLANNED_THREADS + 1)]
        sized = plans[0]
        self.scratch_bytes = max(self.scratch_bytes, sized.scratch_bytes)
        bases = self._allocate(8 * len(tables.buffers)).to("ptr")
        for number, place in enumerate(edges):
            (bases + number).store(place.address)
        constants = {number: module.add_data(array) for number, array in executable.constants().items()}
        self._point(bases, self._data, constants)
        self._point(bases, self._allocate(sized.arena_bytes), dict(zip(tables.arena_numbers, sized.offsets)))
        calls = self._data + module.add_data(np.stack([plan.calls for plan in plans]))
        words: dict[Job, Extent] = {
            Job.CALLS: (calls + (self.smaller(self._threads, len(plans)) - 1) * sized.calls.nbytes).address,
            Job.ARGUMENTS: (self._data + module.add_data(sized.arguments)).address,
            Job.KERNELS: symbol(self, module.kernel_table(tables.kernels)),
            Job.BASES: bases.address,
            Job.SCRATCH: self._scratch,
            Job.SCRATCH_STRIDE: sized.scratch_bytes,
            Job.LAST: len(sized.calls),
        }
        for word, value in words.items():
            (self._job + word).to("i64" if isinstance(value, int) else "ptr").store(value)
        status = self.call(symbol(self, LEADER), STATUS, self._job.address)
        with self.when(status.differs(Outcome.OK)):
            self.give_back(status)

    def _point(self, bases: Pointer, start: Pointer, offsets: dict[int, int]) -> None:
        """Gives the buffers with these numbers their addresses."""
        pairs = (self._data + self._module.add_data(np.array(list(offsets.items()), np.int64))).to("i64")
        for index in self.loop(0, len(offsets)):
            number, offset = ((pairs + index * 2 + word).load().to(self.index.element) for word in (0, 1))
            (bases + number).store((start + offset).address)
