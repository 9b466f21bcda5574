"""Folding what is constant, and making equal constants one tensor."""

from __future__ import annotations

from numpy.typing import NDArray

from ulna.ir.graph import Node, Tensor
from ulna.ir.op import Op
from ulna.passes.rule import Draft, rule

_SAMPLED = 64  # elements that tell large constants apart without reading them whole


@rule(Op)
def fold_constants(draft: Draft, node: Node, op: Op) -> tuple[Tensor, ...] | None:
    if not node.inputs or draft.known(node.inputs[0]) is None:
        return None
    return draft.fold(op, node.inputs, [tensor.type for tensor in node.outputs])


class ConstantPool:
    """Lets nodes that read equal constants be seen as twins, and lets a backend pack repeated weights once."""

    def __init__(self) -> None:
        self._first_with: dict[tuple, Tensor] = {}
        self._keys: dict[Tensor, tuple] = {}

    def share(self, tensor: Tensor) -> Tensor:
        """The first constant seen that equals this one."""
        value = tensor.value
        if value is None or tensor in self._keys:
            return tensor
        is_small = value.size <= _SAMPLED
        key = (tensor.shape, tensor.dtype, (value if is_small else value.flat[:: value.size // _SAMPLED]).tobytes())
        first = self._first_with.get(key)
        if first and first.type == tensor.type and first.value is not None and _same_bytes(first.value, value):
            return first
        self._first_with[key], self._keys[tensor] = tensor, key
        return tensor

    def forget(self, tensor: Tensor) -> None:
        """Lets go of a constant that nothing reads, since weights can be large."""
        if (key := self._keys.pop(tensor, None)) and self._first_with.get(key) is tensor:
            del self._first_with[key]


def _same_bytes(a: NDArray, b: NDArray) -> bool:
    return a is b or a.__array_interface__ == b.__array_interface__ or a.tobytes() == b.tobytes()
