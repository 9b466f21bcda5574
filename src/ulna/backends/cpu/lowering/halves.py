"""float16, which a model only casts to and from, clamps and moves. Its expression is its bits, as an integer."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulna.backends.common.expressions import Expr, clamp
from ulna.backends.common.lowering import pointwise
from ulna.backends.common.lowering.types import require_computable
from ulna.backends.common.tasks import Pointwise, Task, Unlowerable
from ulna.codegen.isa import Isa
from ulna.ir.graph import Node
from ulna.ops.conversion import Cast
from ulna.ops.elementwise import Unary


def _widened(bits: Expr) -> Expr:
    return Expr("from_half", "f32", (bits,))


def _rounded(x: Expr) -> Expr:
    return Expr("to_half", "i32", (x,))


def _require_instructions(isa: Isa) -> None:
    if not isa.converts_halves:
        raise Unlowerable(f"{isa.name} has no instructions for float16")


def _lower_cast(node: Node, isa: Isa) -> Task:
    (x,), output = node.inputs, node.output
    if (x.dtype == np.float16) == (output.dtype == np.float16):
        return pointwise.lower_cast(node)
    _require_instructions(isa)
    if x.dtype == np.float16:
        require_computable(output)
        return Pointwise(node, lambda scheduler, bits: pointwise.converted(_widened(bits), x, output))
    require_computable(x)
    # Only integers that are too large for float16 anyway are rounded on their way through float32.
    return Pointwise(node, lambda scheduler, value: _rounded(value.to("f32")))


def _lower_unary(node: Node, isa: Isa) -> Task:
    op = node.op
    assert isinstance(op, Unary)
    if node.inputs[0].dtype != np.float16 or op.function != "clamp":
        return pointwise.lower_unary(node)
    _require_instructions(isa)
    return Pointwise(node, lambda scheduler, bits: _rounded(clamp(_widened(bits), *op.parameters)))


LOWERINGS: dict[type, Any] = {Cast: _lower_cast, Unary: _lower_unary}
