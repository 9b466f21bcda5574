"""Which subgraphs call which."""

from __future__ import annotations

from collections.abc import Container

from ulna.errors import ModelError
from ulna.importers.tflite.call import options_of
from ulna.importers.tflite.model import FileModel, FileOperator, Subgraph, item_at
from ulna.ir.limits import Limits, check_expansion, check_limit

_CALLERS = {"IF", "WHILE", "CALL_ONCE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE"}


def callees(model: FileModel, node: FileOperator) -> list[Subgraph]:
    """The subgraphs that a node runs, in the order of its options."""
    if node.name not in _CALLERS:
        return []
    options = vars(options_of(node))
    indices = options.get("branch_subgraphs") or [options[name] for name in options if name.endswith("_subgraph")]
    try:
        return [item_at(model.subgraphs, index, "subgraph") for index in indices]
    except ModelError as error:
        raise ModelError(f"a {node.name} node: {error}") from None


def reachable(model: FileModel, entry: Subgraph, skipped: Container[str] = ()) -> list[Subgraph]:
    """`entry` and all that it calls, other than through the operators in `skipped`."""
    found, seen = [entry], {entry}
    for subgraph in found:
        for node in subgraph.operators:
            for callee in [] if node.name in skipped else callees(model, node):
                if callee not in seen:
                    seen.add(callee)
                    found.append(callee)
    return found


def check_calls(model: FileModel, entry: Subgraph, limits: Limits) -> None:
    """Refuses recursion, deep nesting, and calls that multiply into too many nodes, before any is emitted."""
    measured: dict[Subgraph, tuple[int, int]] = {}
    nodes, depth = _nodes_and_depth(model, (entry,), limits, measured)
    check_limit(limits, "nesting", depth, "the depth of subgraphs")
    check_expansion(limits, nodes, sum(len(subgraph.operators) for subgraph in measured))


def _nodes_and_depth(
    model: FileModel, chain: tuple[Subgraph, ...], limits: Limits, measured: dict[Subgraph, tuple[int, int]]
) -> tuple[int, int]:
    """Those of the last subgraph in a chain of calls."""
    *callers, subgraph = chain
    if subgraph in callers:
        raise ModelError(f"subgraph {subgraph.index} ({subgraph.name!r}) calls itself")
    check_limit(limits, "nesting", len(callers), "the depth of subgraphs")
    if subgraph not in measured:
        called = [callee for node in subgraph.operators for callee in callees(model, node)]
        inner = [_nodes_and_depth(model, (*chain, callee), limits, measured) for callee in called]
        nodes = len(subgraph.operators) + sum(count for count, _ in inner)
        measured[subgraph] = nodes, max((depth + 1 for _, depth in inner), default=0)
    return measured[subgraph]
