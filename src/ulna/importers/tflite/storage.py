"""From the forms in which tensors are stored to types and constants: packed, sparse, quantized and blockwise."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ulna.errors import ModelError, UnsupportedError
from ulna.importers.tflite.model import OMITTED, Blocks, FileTensor, Subgraph, item_at
from ulna.importers.tflite.sparsity import stored_places
from ulna.ir.graph import Tensor
from ulna.ir.limits import Limits, check_type
from ulna.ir.op import check
from ulna.ir.quantization import Quantization
from ulna.ir.types import FLOAT32, TensorType


def unsupported_storage(tensor: FileTensor) -> str | None:
    """What Ulna lacks in order to hold this tensor, if anything."""
    if tensor.element.dtype is None:
        return f"{tensor.element.name} tensors"
    if tensor.is_external:
        return "weights kept in a separate file"
    if tensor.element.bits and not len(tensor.data):
        return f"{tensor.element.name} tensors other than constants"
    if tensor.has_unknown_quantization:
        return "custom or multi-axis quantization"
    if tensor.blocks and not len(tensor.data):
        return "blockwise tensors other than constants"
    return None


def dtype_of(tensor: FileTensor) -> np.dtype:
    if tensor.element.dtype is None:
        raise UnsupportedError(f"{tensor} is of {tensor.element.name}, which is not implemented")
    return tensor.element.dtype


def stored_quantization(tensor: FileTensor) -> tuple[NDArray, NDArray, int]:
    """The scales, the zero points and their axis, unchecked."""
    table = tensor.quantization
    if table is None:
        return np.empty(0, np.float32), np.empty(0, np.int64), 0
    return table.array(2, "f"), table.array(3, "q"), table.scalar(6, "i")


def quantization_of(tensor: FileTensor) -> Quantization | None:
    """Wide constants are plain: as biases they count in the accumulator's steps, whatever scale they record."""
    return None if dtype_of(tensor).itemsize > 2 and len(tensor.data) else recorded_quantization(tensor)


def recorded_quantization(tensor: FileTensor) -> Quantization | None:
    dtype = dtype_of(tensor)
    if tensor.quantization is None or tensor.blocks or dtype.kind not in "iu":
        return None
    scales, zero_points, axis = stored_quantization(tensor)
    if not len(scales) or (dtype.itemsize > 2 and not scales.any()):
        return None
    rank = len(tensor.shape)
    try:
        return Quantization(scales, zero_points if len(zero_points) else 0, axis if rank > 1 else 0)  # type: ignore[arg-type]
    except ModelError as error:
        raise ModelError(f"{tensor}: {error}") from None


def constant_of(tensor: FileTensor, subgraph: Subgraph, limits: Limits) -> Tensor:
    """A constant. A dense one of a NumPy type shares the file's memory."""
    quantization = quantization_of(tensor)
    try:
        kind = TensorType(tensor.shape, dtype_of(tensor), quantization)
        value = _values(tensor, limits)
        if tensor.blocks:
            value = _dequantize_blocks(tensor.blocks, value, subgraph, limits)
            kind = TensorType(tensor.shape, FLOAT32)
    except ModelError as error:
        raise ModelError(f"{tensor}: {error}") from None
    return Tensor(kind, tensor.name, value)


def _values(tensor: FileTensor, limits: Limits) -> NDArray:
    check_type(limits, TensorType(tensor.shape, dtype_of(tensor)))
    if tensor.sparsity is None:
        return _elements(tensor, math.prod(tensor.shape)).reshape(tensor.shape)
    places = stored_places(tensor.sparsity, tensor)
    dense = np.zeros(tensor.shape, dtype_of(tensor))
    dense[places] = _elements(tensor, len(places[0]))
    return dense


def _elements(tensor: FileTensor, count: int) -> NDArray:
    dtype, data = dtype_of(tensor), tensor.data
    bits = tensor.element.bits or 8 * dtype.itemsize
    needed = -(-count * bits // 8)
    check(len(data) >= needed, f"its buffer has {len(data):,} bytes, but its shape and type need {needed:,}")
    data = data[:needed]
    if tensor.element.name == "bfloat16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if bits < 8:
        # The first element is in the low bits. Shifting up and back down extends the sign.
        raised = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (raised.view(dtype) >> (8 - bits)).ravel()[:count]
    if dtype.kind == "b":
        return data != 0
    values = data.view(dtype)
    return values if values.flags.aligned else values.copy()


def _dequantize_blocks(blocks: Blocks, values: NDArray, subgraph: Subgraph, limits: Limits) -> NDArray:
    """The last block along an axis may be short, and one scale or zero point may serve all blocks along an axis."""
    extents = blocks.shape or (*[1] * (values.ndim - 1), blocks.size)
    is_valid = values.dtype.kind in "iu" and len(extents) == values.ndim and min(extents) > 0
    check(is_valid and values.size, f"it does not split into integer blocks of {list(extents)}")
    check_type(limits, TensorType(values.shape, FLOAT32))
    counts = tuple(-(-size // extent) for size, extent in zip(values.shape, extents))

    def per_element(index: int) -> NDArray:
        numbers = _values(item_at(subgraph.tensors, index, "tensor"), limits)
        if not blocks.shape and numbers.size == math.prod(counts):
            numbers = numbers.reshape(counts)
        fits = numbers.ndim == len(counts) and all(size in (1, count) for size, count in zip(numbers.shape, counts))
        check(fits and numbers.dtype.kind != "c", f"it has {list(counts)} blocks, not {list(numbers.shape)}")
        check(np.isfinite(numbers).all(), "a block's scale or zero point is not finite")
        for axis, (size, extent) in enumerate(zip(values.shape, extents)):
            if extent > 1 and numbers.shape[axis] > 1:
                numbers = numbers.take(np.arange(size) // extent, axis)
        return numbers

    real = values.astype(np.float32)
    with np.errstate(all="ignore"):
        if _has_zero_points(blocks, subgraph):
            real -= per_element(blocks.zero_points)
        real *= per_element(blocks.scales)
    return real


def _has_zero_points(blocks: Blocks, subgraph: Subgraph) -> bool:
    """A writer that leaves the field out makes it 0, so tensor 0 counts only if it is shaped like the scales."""
    if blocks.zero_points:
        return blocks.zero_points != OMITTED
    first, scales = subgraph.tensors[0], item_at(subgraph.tensors, blocks.scales, "tensor")
    return first is not scales and first.shape == scales.shape and len(first.data) > 0
