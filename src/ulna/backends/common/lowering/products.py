"""The arithmetic of products that is the same on every backend: how wide a sum must be, and what becomes of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ulna.backends.common.expressions import Expr, constant, load, quantize
from ulna.backends.common.lowering.types import require_computable, value_range
from ulna.backends.common.tasks import Unlowerable
from ulna.backends.common.views import dtype_of
from ulna.ir.graph import Node
from ulna.ir.quantization import zero_points_of
from ulna.ir.sizes import Size, bounds
from ulna.ops.products import is_in_sum, multipliers, offsets

if TYPE_CHECKING:
    from ulna.backends.common.schedule import Scheduler


def check_product(node: Node, has_constant_weights: bool) -> None:
    x, weights, *bias = node.inputs
    require_computable(x, weights, node.output)
    if bias and bias[0].value is None:
        require_computable(*bias)
        if x.quantization:
            raise Unlowerable("the bias of a quantized product must be a constant")
    if x.type.is_float and weights.quantization and not has_constant_weights:
        raise Unlowerable("quantized weights for floats must be constants")
    if not x.type.is_float and max(x.dtype.itemsize, weights.dtype.itemsize) > 2:
        raise Unlowerable(f"there is no product of {x.dtype} and {weights.dtype}")


def sums_fit_32_bits(node: Node, matrix: NDArray | None, depth: Size) -> bool:
    """Only the whole sum must fit: on the way it may wrap around and come back.

    `matrix` holds constant weights, with the output channels first.
    """
    x, weights, *rest = node.inputs
    zero_points, limits = zero_points_of(weights.quantization).ravel(), np.iinfo(weights.dtype)
    largest = max(map(abs, value_range(x)))
    largest_weight = max(int(zero_points.max()) - limits.min, limits.max - int(zero_points.min()))
    bias = np.abs(np.asarray(rest[0].value, float)) if rest and is_in_sum(rest[0].type) else np.zeros(1)
    if bounds(depth)[1] * largest * largest_weight + bias.max() < 2**31:
        return True
    if matrix is None:
        return False
    rows = matrix.reshape(len(matrix), -1).astype(np.int32) - zero_points[:, None]
    return bool((np.abs(rows).sum(1) * float(largest) + bias).max() < 2**31)


def per_channel(scheduler: Scheduler, values: Any, element: str) -> Expr:
    array = np.asarray(values, dtype_of(element)).ravel()
    return constant(array[0], element) if array.size == 1 else load(scheduler.constant(array))


def finish_sums(scheduler: Scheduler, node: Node, total: Expr) -> Expr:
    """The result, from a sum that includes any bias that belongs in it."""
    (x, weights, *bias), output = node.inputs, node.op.output  # type: ignore[attr-defined]
    if not x.quantization:
        return total
    steps = total.to("f32") * per_channel(scheduler, multipliers(x.type, weights.type, output), "f32")
    if bias and bias[0].value is not None and not is_in_sum(bias[0].type):
        steps += per_channel(scheduler, offsets(bias[0].value, bias[0].type, output), "f32")
    return quantize(steps, output) if output else steps
