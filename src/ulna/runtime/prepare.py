"""The steps from a parsed model to a program: import, optimize, place, plan and compile."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ulna.backends.protocol import Backend, Settings
from ulna.errors import UnsupportedError
from ulna.importers.source import Request, Source
from ulna.ir.graph import Graph, Node, Tensor
from ulna.ir.limits import check_limit
from ulna.ir.sizes import Sizes
from ulna.passes import optimize
from ulna.runtime.placement import check_placed, place
from ulna.runtime.program import Program


@dataclass(frozen=True)
class Recipe:
    """A model, and how the user wants it run."""

    source: Source
    request: Request
    backends: Sequence[Backend]
    settings: Settings


def check_supported(recipe: Recipe) -> None:
    if missing := recipe.source.missing(recipe.request):
        raise UnsupportedError("\n  ".join(["the model needs what Ulna does not implement:", *missing]))


def import_graph(source: Source, request: Request) -> Graph:
    """The graph as the file has it, less the nodes that no output needs."""
    graph = source.graph(request)
    nodes = set(graph.walk())
    _remove_dead_nodes(graph)
    _unlink(nodes.difference(graph.walk()))
    return graph


def _unlink(nodes: Iterable[Node]) -> None:
    """A node and its outputs refer to each other, which would keep its weights until the cycle collector runs."""
    for node in nodes:
        node.inputs = node.outputs = ()


def _remove_dead_nodes(graph: Graph) -> None:
    graph.remove_dead_nodes()
    for node in graph.nodes:
        for subgraph in node.op.subgraphs:
            _remove_dead_nodes(subgraph)


def plan_program(recipe: Recipe, request: Request) -> Program:
    """A program that is not yet compiled. Raises `NeedsShapes` or `NeedsValues` if the request says too little."""
    graph = import_graph(recipe.source, request)
    imported = set(graph.walk())
    notes = optimize(graph, request.limits) if recipe.settings.optimize else []
    _unlink(imported.difference(graph.walk()))
    placements = place(graph, recipe.backends)
    check_placed(placements)
    return Program(graph, placements, request.limits, notes)


def working_memory(program: Program, sizes: Sizes) -> int:
    """The bytes that one run needs, inputs and outputs included, up to the first size that depends on data."""

    def bytes_of(tensors: Iterable[Tensor]) -> int:
        return sum(sizes[tensor.type.nbytes] for tensor in tensors if sizes.knows(tensor.type.nbytes))

    edges = {*program.sources, *program.results}
    kept, live, peak = bytes_of(edges), 0, 0  # `live` counts the arrays that one stage leaves for a later one.
    for stage in program.stages:
        if stage.nodes[-1].op.measured:
            break
        made, temporary = bytes_of(set(stage.outputs) - edges), 0
        if stage.executable:
            outline = stage.executable.outline(sizes)
            own = max((piece.offset + piece.size for piece in outline.memory), default=0)
            kept, temporary = (kept, own) if outline.is_temporary else (kept + own, 0)
        peak = max(peak, live + max(made, temporary))
        live += made - bytes_of(set(stage.last_used) - edges)
    return kept + peak


def check_memory(program: Program, sizes: Sizes) -> None:
    check_limit(program.limits, "memory", working_memory(program, sizes), "the working memory in bytes")


def compile_program(recipe: Recipe, request: Request) -> Program:
    """The program's graph is taken apart when the program goes."""
    program = plan_program(recipe, request)
    weakref.finalize(program, _unlink, list(program.graph.walk())).atexit = False
    if not program.has_free_inputs:
        check_memory(program, program.no_sizes)
    program.compile()
    return program
