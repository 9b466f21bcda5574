"""Questions that rules ask about how a tensor was made."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ulna.ir.graph import Node, Tensor
from ulna.ir.op import Op
from ulna.ops.conversion import Cast, Dequantize, Quantize, Reinterpret
from ulna.ops.elementwise import Binary, Select, Unary

ELEMENTWISE = (Unary, Binary, Select, Cast, Quantize, Dequantize, Reinterpret)

_Op = TypeVar("_Op", bound=Op)


def maker(tensor: Tensor, kind: type[_Op]) -> _Op | None:
    """The operator that made a tensor, if it is of this kind."""
    node = tensor.producer
    return node.op if node and isinstance(node.op, kind) else None


def inputs_of(tensor: Tensor) -> tuple[Tensor, ...]:
    assert tensor.producer
    return tensor.producer.inputs


def source(tensor: Tensor) -> Tensor:
    """The first input of the node that made a tensor."""
    return inputs_of(tensor)[0]


def operands(tensor: Tensor, function: str) -> tuple[Tensor, ...]:
    """The operands of the elementwise function that made a tensor. Empty if something else made it."""
    node = tensor.producer
    return node.inputs if node and isinstance(node.op, Unary | Binary) and node.op.function == function else ()


def either_way(pair: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    """Both orders of a commutative function's operands."""
    if pair:
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def is_wide_float(tensor: Tensor) -> bool:
    """Whether rounding errors are small enough to rearrange the arithmetic."""
    return tensor.dtype.kind == "f" and tensor.dtype.itemsize >= 4


def has_per_axis_scales(node: Node) -> bool:
    return any(tensor.type.is_per_axis for tensor in (*node.inputs, *node.outputs))


def scalar(tensor: Tensor) -> float | None:
    """The value of a plain constant that holds one real number."""
    value = tensor.value
    if value is None or value.size != 1 or tensor.quantization or value.dtype.kind not in "fiu":
        return None
    return value.item()


def affine_step(tensor: Tensor) -> tuple[Tensor, NDArray, NDArray] | None:
    """`(x, factor, term)` if one node makes a float tensor as `x * factor + term` from finite constants."""
    op = maker(tensor, Binary)
    if not op or op.function not in ("add", "subtract", "multiply", "divide") or not is_wide_float(tensor):
        return None
    left, right = inputs_of(tensor)
    x, constant = (right, left.value) if right.value is None else (left, right.value)
    if constant is None or x.shape != tensor.shape or (op.function == "divide" and x is right):
        return None
    value, factor, term = constant.astype(np.float64), np.ones(()), np.zeros(())
    if op.function == "add":
        term = value
    elif op.function == "subtract":
        factor, term = (factor, -value) if x is left else (-factor, value)
    elif op.function == "multiply":
        factor = value
    else:
        factor = 1 / value
    return (x, factor, term) if np.isfinite(factor).all() and np.isfinite(term).all() else None


def scaling(tensor: Tensor) -> tuple[Tensor, float] | None:
    """`(x, factor)` if one node makes a float tensor by scaling `x` with a number that is far from 0 and infinity."""
    if not (operands(tensor, "multiply") or operands(tensor, "divide")):
        return None
    step = affine_step(tensor)
    if not step or step[1].size != 1 or not 1e-12 < abs(step[1].item()) < 1e12:
        return None
    return step[0], step[1].item()
