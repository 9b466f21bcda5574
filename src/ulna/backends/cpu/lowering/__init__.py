"""From nodes to tasks, one module to a family of operators."""

from __future__ import annotations

from collections.abc import Callable

from ulna.backends.cpu.lowering import detection, indexing, movement, pointwise, products, reductions, sliding
from ulna.backends.cpu.tasks import Standalone, Task, Unlowerable
from ulna.codegen.isa import Isa
from ulna.ir.graph import Node
from ulna.ops.products import Conv

_LOWERINGS: dict[type, Callable[[Node, Isa], Task]] = {
    op: lowering
    for family in (pointwise, movement, indexing, products, sliding, reductions, detection)
    for op, lowering in family.LOWERINGS.items()
}


def lower(node: Node, isa: Isa) -> Task:
    """Raises `Unlowerable` with the reason if there is no kernel."""
    if type(node.op) not in _LOWERINGS:
        raise Unlowerable(f"there is no kernel for {node.op.title}")
    is_weighted = type(node.op) in products.LOWERINGS
    for tensor in (*node.inputs, *node.outputs):
        if tensor.type.is_per_axis and not (is_weighted and tensor.value is not None):
            raise Unlowerable("only constant weights may have a scale for each channel")
        if tensor.dtype.itemsize > 8:
            raise Unlowerable(f"there is no kernel for {tensor.dtype}")
    if all(0 in tensor.shape for tensor in node.outputs):
        return Standalone(node, lambda scheduler: [scheduler.home(tensor) for tensor in node.outputs])
    if any(0 in tensor.shape for tensor in node.inputs) and type(node.op) not in movement.LOWERINGS:
        raise Unlowerable("an input is empty")
    if isinstance(node.op, Conv) and sliding.is_depthwise(node):
        return sliding.Depthwise(node, isa)
    return _LOWERINGS[type(node.op)](node, isa)
