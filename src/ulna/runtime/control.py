"""Drives branches and loops. Their bodies are programs, which run on the backends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulna.backends.protocol import Trace
from ulna.errors import InputError
from ulna.ir.graph import Node
from ulna.ir.limits import Limits, check_limit
from ulna.ir.sizes import Sizes
from ulna.ops.control import Loop

RunBody: TypeAlias = Callable[[Sequence[NDArray], None, Trace | None], list[NDArray]]


def run_if(branches: Sequence[RunBody], inputs: Sequence[NDArray], trace: Trace | None) -> list[NDArray]:
    return branches[0 if inputs[0].item() else 1](inputs[1:], None, trace)


def run_loop(
    node: Node, body: RunBody, inputs: Sequence[NDArray], sizes: Sizes, limits: Limits, trace: Trace | None
) -> list[NDArray]:
    assert isinstance(node.op, Loop)
    count = node.op.carried
    flag, carried, steady = inputs[0], [np.array(x, order="C") for x in inputs[1 : count + 1]], inputs[count + 1 :]
    collected: list[list[NDArray]] = []
    turns = collected_bytes = 0
    while flag.item():
        if (turns := turns + 1) > limits.iterations:
            advice = "raise it with limits=Limits(iterations=...)"
            raise InputError(f"node {node}: the loop is past the limit of {limits.iterations:,} turns; {advice}")
        flag, *results = body([*carried, *steady], None, trace)
        carried = results[:count]
        if rows := results[count:]:
            collected.append(rows)
            collected_bytes += sum(row.nbytes + 128 for row in rows)
            check_limit(limits, "memory", collected_bytes, "the bytes that a loop collects")
    if not collected:
        empty = [[sizes[size] if sizes.knows(size) else 0 for size in kind.shape] for kind in node.op.results[count:]]
        return carried + [np.empty(shape, kind.dtype) for shape, kind in zip(empty, node.op.results[count:])]
    if any(len({row.shape for row in rows}) > 1 for rows in zip(*collected)):
        raise InputError(f"node {node}: a collected value changes its shape from turn to turn")
    return carried + [np.stack(rows) for rows in zip(*collected)]
