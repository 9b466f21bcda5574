"""A replacement for one node of a graph."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from ulna.ir.graph import Node, Tensor
from ulna.ir.op import check


@dataclass(frozen=True)
class Patch:
    """Puts `nodes` in the place of `target`, whose readers then read `outputs`.

    Nothing else moves, so whatever follows a node that measures a size still follows it.
    """

    target: Node
    nodes: Sequence[Node]
    outputs: Sequence[Tensor]

    def verify(self, available: Container[Tensor]) -> None:
        """Raises `ModelError` unless the patch fits. `available` holds what is computed before the target."""
        check(not self.target.op.measured, "a node that measures a size must stay")
        made: set[Tensor] = set()

        def check_readable(tensors: Sequence[Tensor]) -> None:
            for tensor in tensors:
                if tensor.value is None and tensor not in made and tensor not in available:
                    check(False, f"tensor {tensor} would be read before it is written")

        for node in self.nodes:
            check(not node.op.measured, "a patch cannot measure a size")
            check_readable(node.inputs)
            made.update(node.outputs)
        check_readable(self.outputs)
        check(len(self.outputs) == len(self.target.outputs), "the number of outputs would change")
        for old, new in zip(self.target.outputs, self.outputs):
            if old.type != new.type:
                check(False, f"{old.type} would become {new.type}")
