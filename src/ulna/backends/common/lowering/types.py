"""The types that kernels compute with."""

from __future__ import annotations

from typing import Any

from ulna.backends.common.expressions import Expr
from ulna.backends.common.tasks import Unlowerable
from ulna.backends.common.views import element_of
from ulna.ir.graph import Node, Tensor
from ulna.ir.quantization import scales_of
from ulna.ops.products import Conv

_COMPUTED = {"float32", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64"}


def require_computable(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype.name not in _COMPUTED:
            raise Unlowerable(f"there is no arithmetic on {tensor.dtype}")
        if tensor.quantization and tensor.dtype.itemsize > 2:
            raise Unlowerable(f"there is no arithmetic on quantized {tensor.dtype}")


def is_depthwise(node: Node) -> bool:
    assert isinstance(node.op, Conv)
    weights = node.inputs[1]
    return node.op.groups > 1 and weights.shape[-1] == 1 and weights.value is not None


def scale_of(tensor: Tensor) -> Any:
    """The one scale, as a float32, so that arithmetic on it rounds as the numeric contract says."""
    assert tensor.quantization
    return scales_of(tensor.quantization)[()]


def real(x: Expr, tensor: Tensor) -> Expr:
    """What dequantizing gives."""
    if tensor.quantization is None:
        return x
    # Rounding in floats can leave -0 where an integer has only 0, and adding zero mends that.
    return (x.to("f32") + 0.0 if x.operation == "quantize" else x.to("f32")) * scale_of(tensor)


def wrapped(x: Expr, tensor: Tensor) -> Expr:
    """Narrow integers are computed in 32 bits, and wrap around as they would in their own type."""
    if tensor.dtype.kind in "iu" and tensor.dtype.itemsize < 4:
        return Expr("wrap", x.element, (x,), element_of(tensor.dtype))
    return x
