"""Which backend takes each node of a program, and the calls and buffers that it plans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from numpy.typing import NDArray

from ulna.backends.protocol import Outline
from ulna.ir.graph import Graph, Node
from ulna.ir.sizes import GuardFailed, Sizes
from ulna.runtime.placement import Placement, place
from ulna.runtime.prepare import Recipe
from ulna.runtime.program import Program
from ulna.runtime.variants import Variant, Variants

RUNTIME = "runtime"


@dataclass(frozen=True)
class Plan:
    """What a loaded model does for certain inputs. `backends` names each node's, and `notes` are declined fusions."""

    graph: Graph
    backends: dict[Node, str]
    outlines: list[Outline]
    notes: list[str]


def plan_for(variants: Variants, inputs: list[NDArray]) -> Plan:
    """For inputs that the model has already run on."""
    try:
        variant = variants.general or variants.select(inputs, by_shape=False)
        return _plan(variant, inputs, variants.recipe)
    except GuardFailed:
        return _plan(variants.select(inputs, by_shape=True), inputs, variants.recipe)


def _plan(variant: Variant, inputs: list[NDArray], recipe: Recipe) -> Plan:
    program = variant.program
    sizes = program.sizes_for([array.shape for array in inputs + variant.initial_state])
    notes = list(program.notes)
    outlines = list(outlines_of(program, sizes, notes))
    notes += [note for outline in outlines for note in outline.notes]
    backends = backend_names(place(program.graph, recipe.backends))
    return Plan(program.graph, backends, outlines, list(dict.fromkeys(notes)))


def backend_of(placement: Placement) -> str | None:
    """`RUNTIME` for control flow, and None where every backend declines the node."""
    if placement.backend:
        return placement.backend.name
    return None if placement.is_refused else RUNTIME


def backend_names(placements: dict[Node, Placement]) -> dict[Node, str]:
    return {node: backend_of(placement) or "no backend" for node, placement in placements.items()}


def outlines_of(program: Program, sizes: Sizes, notes: list[str]) -> Iterator[Outline]:
    """One for each stage. What they leave out is added to `notes`."""
    for stage in program.stages:
        if stage.programs:
            notes.append("The figures count each branch or loop body once, if its sizes are fixed.")
        for inner in stage.programs:
            if not inner.has_free_inputs:
                yield from outlines_of(inner, inner.no_sizes, notes)
        if stage.nodes[-1].op.measured:
            notes.append(f"The figures stop before {stage.nodes[-1]}, whose output's size depends on data.")
            return
        if stage.executable:
            yield stage.executable.outline(sizes)
