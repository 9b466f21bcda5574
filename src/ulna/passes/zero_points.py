"""Moves a zero point that is known only at run time out of an integer product."""

from __future__ import annotations

import numpy as np

from ulna.ir.graph import Node, Tensor
from ulna.ir.types import INT32
from ulna.ops.compose import cast, reshape
from ulna.ops.conversion import Cast
from ulna.ops.elementwise import Binary
from ulna.ops.products import FullyConnected
from ulna.passes.match import maker, operands, source
from ulna.passes.rule import Draft, rule


@rule(FullyConnected)
def subtract_zero_point_after(draft: Draft, node: Node, op: FullyConnected) -> Tensor | None:
    """`(bytes - zero) @ weights` is `bytes @ weights - zero * column sums`, which multiplies bytes, not words."""
    x, weights, *bias = node.inputs
    if x.dtype != np.int16 or x.quantization or weights.value is None or not (pair := operands(x, "subtract")):
        return None
    widened, zero = pair
    if widened.value is not None or not all(map(_is_widened_byte, pair)) or zero.type.size != 1:
        return None
    if widened.shape != x.shape:
        return None
    column_sums = draft.constant(weights.value.sum(1).astype(INT32))
    excess = draft.add(Binary("multiply"), cast(draft, reshape(draft, zero, ()), INT32), column_sums)
    return draft.add(Binary("subtract"), draft.add(op, source(widened), weights, *bias), excess)


def _is_widened_byte(tensor: Tensor) -> bool:
    """The difference of two such values cannot wrap around in 16 bits."""
    if tensor.value is not None:
        return bool((np.abs(tensor.value.astype(int)) <= 255).all())
    return bool(maker(tensor, Cast)) and source(tensor).dtype in (np.int8, np.uint8)
