"""Gives each node to the first backend that accepts it, and groups the nodes into segments."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ulna.backends.protocol import Backend, Declined, Segment, Settings
from ulna.errors import InputError, UnsupportedError
from ulna.ir.graph import Graph, Node, Tensor
from ulna.ops.control import Control
from ulna.ops.shapes import ReadSizes

_BACKENDS = {"cpu": "CpuBackend", "reference": "ReferenceBackend"}


def open_backends(names: Sequence[str], settings: Settings) -> list[Backend]:
    if not names or not set(names) <= _BACKENDS.keys():
        raise InputError(f"backends must be a list of some of {list(_BACKENDS)}, not {names!r}")
    return [getattr(importlib.import_module(f"ulna.backends.{name}"), _BACKENDS[name])(settings) for name in names]


@dataclass(eq=False)
class Placement:
    """Where a node runs, and why earlier backends declined it.

    `backend` is None for a node that none accepts, and for control flow, which the runtime drives itself.
    """

    node: Node
    backend: Backend | None
    lowered: Any
    declined: dict[str, str]

    @property
    def is_refused(self) -> bool:
        return self.backend is None and bool(self.declined)


def place(graph: Graph, backends: Sequence[Backend]) -> dict[Node, Placement]:
    """Places every node, those of subgraphs included."""
    return {node: _place(node, backends) for node in graph.walk()}


def _place(node: Node, backends: Sequence[Backend]) -> Placement:
    declined: dict[str, str] = {}
    if not isinstance(node.op, Control | ReadSizes):
        for backend in backends:
            lowered = backend.lower(node)
            if not isinstance(lowered, Declined):
                return Placement(node, backend, lowered, declined)
            declined[backend.name] = lowered.reason
    return Placement(node, None, None, declined)


def check_placed(placements: dict[Node, Placement]) -> None:
    lines = [
        f"  {node} on {', '.join(map(str, node.input_types))}: "
        + "; ".join(f"{name}: {reason}" for name, reason in placement.declined.items())
        for node, placement in placements.items()
        if placement.is_refused
    ]
    if lines:
        advice = 'no chosen backend runs these nodes; add "reference" to the backends to run them in NumPy:'
        raise UnsupportedError("\n".join([advice, *dict.fromkeys(lines)]))


def partition(graph: Graph, placements: dict[Node, Placement]) -> Iterator[tuple[Backend, Segment] | Node]:
    """The graph as segments, with the nodes that the runtime drives between them."""
    groups: list[list[Placement]] = []
    for node in graph.nodes:
        placement = placements[node]
        last = groups[-1][-1] if groups else None
        if last and last.backend and last.backend is placement.backend and not last.node.op.measured:
            groups[-1].append(placement)
        else:
            groups.append([placement])
    last_reader = {tensor: index for index, group in enumerate(groups) for one in group for tensor in one.node.inputs}
    last_reader |= dict.fromkeys(graph.results, len(groups))
    for index, group in enumerate(groups):
        backend = group[0].backend
        yield (backend, _segment(group, index, last_reader)) if backend else group[0].node


def _segment(group: list[Placement], index: int, last_reader: dict[Tensor, int]) -> Segment:
    nodes = [placement.node for placement in group]
    made = {tensor: node for node in nodes for tensor in node.outputs}
    inputs = dict.fromkeys(t for node in nodes for t in node.inputs if t.value is None and t not in made)
    outputs = [tensor for tensor, node in made.items() if last_reader.get(tensor, -1) > index or node.op.measured]
    return Segment(nodes, [placement.lowered for placement in group], list(inputs), outputs)
