"""Drives branches and loops. Their bodies are programs, which run on the backends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulna.backends.protocol import Bound, Trace, Turn
from ulna.errors import InputError
from ulna.ir.graph import Node
from ulna.ir.limits import Limits, check_limit
from ulna.ir.sizes import Sizes
from ulna.ops.control import Loop

if TYPE_CHECKING:
    from ulna.runtime.program import ProgramRunner

_BLOCK_BYTES = 1 << 20  # of collected rows, for which room is made before it is known how many there will be
_MOST_BLOCK_TURNS = 1 << 16


class _Block(NamedTuple):
    """Some turns of a loop: the carried values after them, and the rows that they collected, stacked."""

    turns: int
    goes_on: bool
    carried: list[NDArray]
    rows: list[NDArray]


def run_if(branches: Sequence[ProgramRunner], inputs: Sequence[NDArray], trace: Trace | None) -> list[NDArray]:
    return branches[0 if inputs[0].item() else 1].run(inputs[1:], None, trace)


def run_loop(
    node: Node, body: ProgramRunner, inputs: Sequence[NDArray], sizes: Sizes, limits: Limits, trace: Trace | None
) -> list[NDArray]:
    assert isinstance(node.op, Loop)
    count = node.op.carried
    flag, carried, steady = inputs[0], [np.array(x, order="C") for x in inputs[1 : count + 1]], inputs[count + 1 :]
    collected: list[list[NDArray]] = []
    turns = collected_bytes = 0
    for block in _blocks(body, carried, steady, limits.iterations, trace) if flag.item() else ():
        turns, carried = turns + block.turns, block.carried
        if turns + block.goes_on > limits.iterations:
            advice = "raise it with limits=Limits(iterations=...)"
            raise InputError(f"node {node}: the loop is past the limit of {limits.iterations:,} turns; {advice}")
        if block.rows:
            collected.append(block.rows)
            collected_bytes += sum(rows.nbytes + 128 for rows in block.rows)
            check_limit(limits, "memory", collected_bytes, "the bytes that a loop collects")
    if not collected:
        empty = [[sizes[size] if sizes.knows(size) else 0 for size in kind.shape] for kind in node.op.results[count:]]
        return carried + [np.empty(shape, kind.dtype) for shape, kind in zip(empty, node.op.results[count:])]
    if any(len({rows.shape[1:] for rows in blocks}) > 1 for blocks in zip(*collected)):
        raise InputError(f"node {node}: a collected value changes its shape from turn to turn")
    return carried + [np.concatenate(blocks) for blocks in zip(*collected)]


def _blocks(
    body: ProgramRunner, carried: list[NDArray], steady: Sequence[NDArray], most: int, trace: Trace | None
) -> Iterator[_Block]:
    """A timed loop takes its turns one by one, so that each has its own records."""
    wired = None if trace is not None else _wire(body, carried, steady)
    return _in_backend(*wired, carried, most) if wired else _one_by_one(body, carried, steady, trace)


def _one_by_one(
    body: ProgramRunner, carried: list[NDArray], steady: Sequence[NDArray], trace: Trace | None
) -> Iterator[_Block]:
    goes_on, count = True, len(carried)
    while goes_on:
        flag, *results = body.run([*carried, *steady], None, trace)
        goes_on, carried = bool(flag.item()), results[:count]
        yield _Block(1, goes_on, carried, [row[None] for row in results[count:]])


def _wire(body: ProgramRunner, carried: list[NDArray], steady: Sequence[NDArray]) -> tuple[Bound, Turn] | None:
    """The arrays of a turn, if the body is one segment that can repeat, and its carried values keep their shapes."""
    program, arrays = body.program, [*carried, *(x if x.flags.carray else np.array(x, order="C") for x in steady)]
    sizes = program.sizes_for([array.shape for array in arrays])
    if not (bound := body.bind_only_stage(sizes)) or not bound.can_repeat:
        return None
    (stage,), values = program.stages, dict(zip(program.sources, arrays))
    values |= {tensor: np.empty(sizes.shape(tensor.shape), tensor.dtype) for tensor in stage.outputs}
    flag, *results = (values[t] if t.value is None else np.array(t.value, order="C") for t in program.results)
    copies = [(after, before) for after, before in zip(results, carried) if after is not before]
    # The copies are made in turn, so none may read what another writes.
    written = {id(before) for _, before in copies}
    if any(after.shape != before.shape or id(after) in written for after, before in copies) or id(flag) in written:
        return None
    inputs, outputs = ([values[tensor] for tensor in tensors] for tensors in (stage.inputs, stage.outputs))
    return bound, Turn(inputs, outputs, results[len(carried) :], copies, flag)


def _in_backend(bound: Bound, turn: Turn, carried: list[NDArray], most: int) -> Iterator[_Block]:
    room = max(min(_BLOCK_BYTES // (1 + sum(row.nbytes for row in turn.rows)), _MOST_BLOCK_TURNS, most), 1)
    stacks = [np.empty((room, *row.shape), row.dtype) for row in turn.rows]
    goes_on = True
    while goes_on:
        turns = bound.repeat(turn, stacks, room)
        goes_on = bool(turn.flag.item())
        yield _Block(turns, goes_on, carried, [stack[:turns].copy() if goes_on else stack[:turns] for stack in stacks])
