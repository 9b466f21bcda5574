"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import UnsupportedError
from ulna.importers.onnx.arithmetic import Arithmetic
from ulna.importers.onnx.call import Call
from ulna.importers.onnx.structure import FileGraph
from ulna.importers.onnx.table import translates
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.sizes import require_equal
from ulna.ir.types import BOOL, INT64
from ulna.ops import flow
from ulna.ops.compose import move_axis, reshape, reverse
from ulna.ops.emitter import Emitter


class _Closure:
    """What a node's subgraphs read from around them. Constants stay as they are, and `tensors` are passed in."""

    def __init__(self, call: Call) -> None:
        self._scope = scope = call.scope
        self._names = [name for name in call.node.captured if not scope.is_constant(name)]
        self._constants = {name: scope.lookup(name) for name in call.node.captured if scope.is_constant(name)}
        self.tensors = [scope.tensor(name) for name in self._names]

    def run(self, graph: FileGraph, emit: Emitter, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors` are the graph's own inputs, followed by what stands for `self.tensors`."""
        own = len(tensors) - len(self._names)
        check(own == len(graph.inputs), "its subgraph has {} inputs, but is given {}", len(graph.inputs), own)
        outer = {**self._constants, **dict(zip(self._names, tensors[own:]))}
        given = {name: outer[name] for name in graph.captured} | dict(zip(graph.inputs, tensors))
        return self._scope.run_subgraph(emit, graph, given)


def _flag(emit: Emitter, x: Tensor) -> Tensor:
    check(x.dtype == BOOL, "a condition must be bool, not {}", x.dtype)
    return reshape(emit, x, ())


def _as_declared(emit: Emitter, graph: FileGraph, index: int, x: Tensor) -> Tensor:
    """A body may take the number of its turn, and its condition, as vectors of one element."""
    declared = graph.declared_types[graph.inputs[index]].tensor_type.shape
    return reshape(emit, x, [1] * len(declared.dim))


@translates("If")
def if_(call: Call, condition: Tensor) -> list[Tensor]:
    closure = _Closure(call)

    def body(name: str) -> flow.Body:
        graph = call.graph(name)
        return lambda emit, tensors: closure.run(graph, emit, tensors)

    return flow.branch(
        call.emit, _flag(call.emit, condition), closure.tensors, body("then_branch"), body("else_branch")
    )


@translates("Loop", note="a carried value keeps its rank")
def loop(call: Call, most: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor) -> list[Tensor]:
    check(all(initial), "a carried value is left out")
    closure, graph, count = _Closure(call), call.graph("body"), len(initial)
    check(len(graph.inputs) == count + 2, "its body has {} inputs, but is given {}", len(graph.inputs), count + 2)
    check(len(graph.outputs) > count, "its body gives too few values")
    limits = [reshape(call.emit, most, ())] if most else []

    def may_turn(emit: Emitter, turns: Tensor, wish: Tensor, limits: Sequence[Tensor]) -> Tensor:
        math = Arithmetic(emit)
        return math.binary("and", math.binary("less", turns, limits[0]), wish) if limits else wish

    def turn(emit: Emitter, tensors: list[Tensor]) -> list[Tensor]:
        turns, *passed = tensors[: len(tensors) - len(limits)]
        yes = emit.constant(True)  # A turn is taken only while the condition holds.
        counters = [_as_declared(emit, graph, index, x) for index, x in enumerate((turns, yes))]
        wish, *results = closure.run(graph, emit, [*counters, *passed])
        if any(before.rank != after.rank for before, after in zip(passed[:count], results)) and emit is not call.emit:
            raise UnsupportedError("a carried value changes its rank")
        after = Arithmetic(emit).add(turns, 1)
        # Without a condition, the standard has the loop count its turns whatever the body says.
        wish = _flag(emit, wish) if condition or not most else yes
        return [may_turn(emit, after, wish, tensors[len(tensors) - len(limits) :]), after, *results]

    zero = call.scalar(0, INT64)
    first = may_turn(call.emit, zero, _flag(call.emit, condition or call.scalar(True, BOOL)), limits)
    return flow.loop(call.emit, first, [zero, *initial], [*closure.tensors, *limits], turn)[1:]


@translates("Scan", keeps_half=True, note="from opset 9")
def scan(call: Call, *inputs: Tensor) -> list[Tensor]:
    if call.opset < 9:
        raise UnsupportedError("the batched Scan of opset 8 is not implemented; convert the model to a newer opset")
    emit, closure, graph = call.emit, _Closure(call), call.graph("body")
    count = len(inputs) - call.integer("num_scan_inputs")
    check(all(inputs) and 0 <= count < len(inputs), "num_scan_inputs does not fit its inputs")
    check(len(graph.outputs) >= count, "its body gives too few values")
    sequences = [
        reverse(emit, move_axis(emit, x, axis, 0), [0] * is_backwards)
        for x, (axis, is_backwards) in zip(inputs[count:], _ways(call, "input", len(inputs) - count))
    ]
    for sequence in sequences:
        require_equal(sequence.shape[0], sequences[0].shape[0], "the lengths of the scanned inputs")
    results = flow.scan(
        emit, sequences, inputs[:count], closure.tensors, lambda inner, tensors: closure.run(graph, inner, tensors)
    )
    return results[:count] + [
        move_axis(emit, reverse(emit, rows, [0] * is_backwards), 0, axis)
        for rows, (axis, is_backwards) in zip(results[count:], _ways(call, "output", len(results) - count))
    ]


def _ways(call: Call, side: str, count: int) -> list[tuple[int, bool]]:
    """For each scanned input or output, its axis and whether it runs backwards."""
    axes, directions = (call.integers(f"scan_{side}_{name}", (0,) * count) for name in ("axes", "directions"))
    check(len(axes) == len(directions) == count, "its attributes do not fit {} scanned {}s", count, side)
    return list(zip(axes, map(bool, directions)))
