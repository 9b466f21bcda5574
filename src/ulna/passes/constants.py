"""Folding what is constant, and making equal constants one tensor."""

from __future__ import annotations

from numpy.typing import NDArray

from ulna.ir.graph import Graph, Node, Tensor
from ulna.ir.op import Op
from ulna.passes.rule import Draft, rule

_SAMPLED = 64  # elements that tell large constants apart without reading them whole


@rule(Op)
def fold_constants(draft: Draft, node: Node, op: Op) -> tuple[Tensor, ...] | None:
    if not node.inputs or draft.known(node.inputs[0]) is None:
        return None
    return draft.fold(op, node.inputs, [tensor.type for tensor in node.outputs])


def share_constants(graph: Graph) -> None:
    """Lets nodes that read equal constants be seen as twins, and lets a backend pack repeated weights once."""
    first_with: dict[tuple, Tensor] = {}
    shared: dict[Tensor, Tensor] = {}

    def share(tensor: Tensor) -> Tensor:
        value = tensor.value
        if value is None:
            return tensor
        if tensor not in shared:
            is_small = value.size <= _SAMPLED
            sample = value if is_small else value.flat[:: value.size // _SAMPLED]
            first = first_with.setdefault((tensor.type, sample.tobytes()), tensor)
            assert first.value is not None
            shared[tensor] = first if is_small or _same_bytes(first.value, value) else tensor
        return shared[tensor]

    for node in graph.nodes:
        node.inputs = tuple(map(share, node.inputs))


def _same_bytes(a: NDArray, b: NDArray) -> bool:
    return a is b or a.__array_interface__ == b.__array_interface__ or a.tobytes() == b.tobytes()
