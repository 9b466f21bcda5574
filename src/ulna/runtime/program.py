"""A placed graph as a list of stages, and the runner that walks them."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulna.backends.protocol import Bound, Closed, Executable, Runner, Trace
from ulna.ir.graph import Graph, Node, Tensor
from ulna.ir.limits import Limits
from ulna.ir.sizes import Dim, GuardFailed, Sizes
from ulna.ops.control import If, Loop
from ulna.ops.shapes import ReadSizes
from ulna.runtime.control import run_if, run_loop
from ulna.runtime.placement import Placement, partition

Outs: TypeAlias = Sequence[NDArray | None] | None
_Step: TypeAlias = Callable[[Sequence[NDArray], Sizes, Outs, Trace | None], list[NDArray]]

_KEPT_SIZES = 256


@dataclass(eq=False)
class Stage:
    """A segment's executable, or one node that the runtime drives, with the programs of its subgraphs."""

    nodes: list[Node]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    executable: Executable | None = None
    programs: list[Program] = field(default_factory=list)
    last_used: list[Tensor] = field(default_factory=list)


class Program:
    """What all runs of a graph share. `notes` say why the optimizer declined fusions."""

    def __init__(
        self, graph: Graph, placements: dict[Node, Placement], limits: Limits, notes: Sequence[str] = ()
    ) -> None:
        self.notes = list(notes)
        self.graph = graph
        self.limits = limits
        self.sources, self.results = graph.sources, graph.results
        self.stages = [self._stage(part, placements) for part in partition(graph, placements)]
        last_reader = {tensor: stage for stage in self.stages for tensor in stage.inputs if tensor.value is None}
        for tensor in last_reader.keys() - set(self.results):
            last_reader[tensor].last_used.append(tensor)
        self.no_sizes = Sizes(graph.space)
        self.has_free_inputs = any(isinstance(size, Dim) for tensor in self.sources for size in tensor.shape)
        self.is_cancelled = False
        self.extended = functools.lru_cache(_KEPT_SIZES)(_extended)

    def _stage(self, part: tuple | Node, placements: dict[Node, Placement]) -> Stage:
        if isinstance(part, Node):
            programs = [Program(subgraph, placements, self.limits) for subgraph in part.op.subgraphs]
            return Stage([part], part.inputs, part.outputs, programs=programs)
        backend, segment = part
        # In the graph's own order, a lone segment takes a run's arrays as they come.
        if Counter(segment.inputs) == Counter(self.sources):
            segment.inputs = list(self.sources)
        if Counter(segment.outputs) == Counter(self.results):
            segment.outputs = list(self.results)
        return Stage(segment.nodes, segment.inputs, segment.outputs, backend.build(segment))

    def executables(self) -> Iterator[Executable]:
        """Those of subgraphs too."""
        for stage in self.stages:
            if stage.executable:
                yield stage.executable
            for program in stage.programs:
                yield from program.executables()

    def compile(self) -> None:
        for executable in self.executables():
            executable.compile()

    def cancel(self) -> None:
        self.is_cancelled = True
        for stage in self.stages:
            if stage.executable:
                stage.executable.cancel()
            for program in stage.programs:
                program.cancel()

    def sizes_for(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        """The sizes that follow from the shapes of the graph's sources. Raises `GuardFailed`."""
        return self.measure(self.no_sizes, self.sources, shapes) if self.has_free_inputs else self.no_sizes

    def measure(self, sizes: Sizes, tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> Sizes:
        """Reads the symbols that are still unknown from the actual shapes of some tensors."""
        return self.extended(sizes, tuple([tensor.shape for tensor in tensors]), tuple(shapes))


def _extended(sizes: Sizes, declared: tuple[tuple, ...], shapes: tuple[tuple[int, ...], ...]) -> Sizes:
    pairs = [pair for expected, found in zip(declared, shapes) for pair in zip(expected, found)]
    result = sizes.extended({size: value for size, value in pairs if not sizes.knows(size) and size.is_symbol})
    for size, value in pairs:
        if result[size] != value:
            raise GuardFailed(f"a size is {value} where {result[size]} is expected")
    return result


def _fits(array: NDArray | None, tensor: Tensor, sizes: Sizes) -> bool:
    if array is None or array.dtype != tensor.dtype:
        return False
    return all(map(sizes.knows, tensor.shape)) and array.shape == sizes.shape(tensor.shape)


class ProgramRunner:
    """A program with working memory of its own. One thread uses it at a time."""

    def __init__(self, program: Program) -> None:
        self.program = program
        runners = [stage.executable.runner() if stage.executable else None for stage in program.stages]
        self._steps = [runner.run if runner else self._step(stage) for stage, runner in zip(program.stages, runners)]
        only = program.stages[0] if len(program.stages) == 1 else None
        is_whole = only and (only.inputs, only.outputs) == (program.sources, program.results)
        self._only_runner: Runner | None = runners[0] if only and not only.nodes[-1].op.measured else None
        self._whole_runner: Runner | None = runners[0] if is_whole else None

    def bind(self, inputs: Sequence[NDArray]) -> Bound | None:
        """The quickest way to run inputs of these shapes, if the backend has one."""
        if self._whole_runner is None:
            return None
        return self._whole_runner.bind(self.program.sizes_for([array.shape for array in inputs]))

    def bind_only_stage(self, sizes: Sizes) -> Bound | None:
        """If there is one stage, whose outputs' shapes are known. Its tensors need not be the graph's own."""
        return self._only_runner.bind(sizes) if self._only_runner else None

    def _step(self, stage: Stage) -> _Step:
        node, runners = stage.nodes[0], [ProgramRunner(program) for program in stage.programs]
        if isinstance(node.op, If):
            return lambda inputs, sizes, out, trace: run_if(runners, inputs, trace)
        if isinstance(node.op, Loop):
            limits = self.program.limits
            return lambda inputs, sizes, out, trace: run_loop(node, runners[0], inputs, sizes, limits, trace)
        return lambda inputs, sizes, out, trace: []  # `ReadSizes`, whose work `_measure` does

    def run(self, inputs: Sequence[NDArray], out: Outs = None, trace: Trace | None = None) -> list[NDArray]:
        """From arrays for the graph's sources to arrays for its results, as a backend's `Runner` does."""
        program = self.program
        sizes = program.sizes_for([array.shape for array in inputs]) if program.has_free_inputs else program.no_sizes
        if out:
            out = [x if _fits(x, t, sizes) else None for t, x in itertools.zip_longest(program.results, out)]
        if self._whole_runner:
            return self._whole_runner.run(inputs, sizes, out, trace)
        if program.is_cancelled:  # The body of a loop may have no kernel to notice it.
            raise Closed
        values = dict(zip(program.sources, inputs))
        # Of the results that are one tensor, the first is the array that its stage returns, and the rest are copies.
        targets = dict(zip(program.results[::-1], out[::-1])) if out else None
        for stage, step in zip(program.stages, self._steps):
            arrays = [values[tensor] if tensor.value is None else tensor.value for tensor in stage.inputs]
            results = step(arrays, sizes, [targets.get(t) for t in stage.outputs] if targets else None, trace)
            values.update(zip(stage.outputs, results))
            sizes = self._measure(stage, sizes, arrays, results)
            for tensor in stage.last_used:
                del values[tensor]
        return self._owned_results(values)

    def _measure(self, stage: Stage, sizes: Sizes, inputs: list[NDArray], results: list[NDArray]) -> Sizes:
        op = stage.nodes[-1].op
        if isinstance(op, ReadSizes):
            return self.program.extended(sizes, (op.symbols,), (tuple(inputs[0].ravel().tolist()),))
        if op.measured or stage.programs:
            return self.program.measure(sizes, stage.outputs, [array.shape for array in results])
        return sizes

    def _owned_results(self, values: dict[Tensor, NDArray]) -> list[NDArray]:
        """Copies a result that is a constant, an input, or the same tensor as an earlier result."""
        results, seen = [], set()
        for tensor in self.program.results:
            array = values[tensor] if tensor.value is None else tensor.value
            results.append(array if tensor.producer and tensor not in seen else np.array(array, order="C"))
            seen.add(tensor)
        return results
