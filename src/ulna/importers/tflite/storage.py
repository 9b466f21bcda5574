"""From the forms in which tensors are stored to types and constants: packed, sparse, quantized and blockwise."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ulna.errors import ModelError, UnsupportedError
from ulna.importers.tflite.flatbuffer import Table
from ulna.importers.tflite.model import OMITTED, FileTensor, Subgraph, item_at
from ulna.ir.graph import Tensor
from ulna.ir.limits import Limits, check_type
from ulna.ir.op import check
from ulna.ir.quantization import Quantization
from ulna.ir.types import FLOAT32, TensorType

_BLOCKWISE = 2  # the tag of BlockwiseQuantization
_DENSE = 0
_INDEX_CODES = {1: "i", 2: "H", 3: "B"}  # by the tag of SparseIndexVector


def unsupported_storage(tensor: FileTensor) -> str | None:
    """What Ulna lacks in order to hold this tensor, if anything."""
    if tensor.element.dtype is None:
        return f"{tensor.element.name} tensors"
    if tensor.is_external:
        return "weights kept in a separate file"
    if tensor.element.bits and not len(tensor.data):
        return f"{tensor.element.name} tensors other than constants"
    if _details_tag(tensor) not in (0, _BLOCKWISE):
        return "custom or multi-axis quantization"
    return None


def _details_tag(tensor: FileTensor) -> int:
    return tensor.quantization.scalar(4, "B") if tensor.quantization else 0


def block_size(tensor: FileTensor) -> int:
    """How many elements share a scale under blockwise quantization, or else 0."""
    details = tensor.quantization.table(5) if tensor.quantization and _details_tag(tensor) == _BLOCKWISE else None
    return details.scalar(2, "i") if details else 0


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
    dtype = dtype_of(tensor)
    if tensor.quantization is None or dtype.kind not in "iu" or (dtype.itemsize > 2 and len(tensor.data)):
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
        if _details_tag(tensor) == _BLOCKWISE:
            value = _dequantize_blocks(tensor, value, subgraph, limits)
            kind = TensorType(tensor.shape, FLOAT32)
    except ModelError as error:
        raise ModelError(f"{tensor}: {error}") from None
    return Tensor(kind, tensor.name, value)


def _values(tensor: FileTensor, limits: Limits) -> NDArray:
    check_type(limits, TensorType(tensor.shape, dtype_of(tensor)))
    if tensor.sparsity is None:
        return _elements(tensor, math.prod(tensor.shape)).reshape(tensor.shape)
    places = _sparse_places(tensor.sparsity, tensor)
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


def _dequantize_blocks(tensor: FileTensor, values: NDArray, subgraph: Subgraph, limits: Limits) -> NDArray:
    """Each run of `block` elements along the last axis has a scale, and perhaps a zero point, in other tensors."""
    details = tensor.quantization.table(5) if tensor.quantization else None
    if details is None or values.dtype.kind not in "iu":
        raise ModelError("its blockwise quantization is incomplete")
    check_type(limits, TensorType(values.shape, FLOAT32))
    block = block_size(tensor)
    check(values.ndim and block > 0 and values.shape[-1] % block == 0, f"it does not split into blocks of {block}")
    real = values.reshape(-1, block).astype(np.float32)

    def per_block(slot: int) -> NDArray:
        numbers = _values(item_at(subgraph.tensors, details.scalar(slot, "i"), "tensor"), limits)
        check(numbers.size == len(real) and numbers.dtype.kind != "c", f"it has {len(real)} blocks, not {numbers.size}")
        return numbers.reshape(-1, 1).astype(np.float32)

    scales = per_block(0)
    check(np.isfinite(scales).all(), "a scale is not finite")
    if details.scalar(1, "i") not in (OMITTED, 0):
        real -= per_block(1)
    return (real * scales).reshape(values.shape)


def _sparse_places(sparsity: Table, tensor: FileTensor) -> tuple[NDArray, ...]:
    """The coordinates of each stored element.

    The tensor's axes and then its blocks' are walked in a given order. Each level is dense, or compressed as in CSR.
    """
    order, blocked, levels = sparsity.numbers(0), sparsity.numbers(1), sparsity.tables(2)
    rank = len(tensor.shape)
    is_complete = sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order)
    check(rank and is_complete and len({*blocked} & {*range(rank)}) == len(blocked), "its sparse layout is invalid")
    sizes = list(tensor.shape)
    for number, axis in enumerate(blocked):
        block = levels[order.index(rank + number)].scalar(1, "i")
        check(block > 0 and sizes[axis] % block == 0, f"its axis {axis} does not split into blocks of {block}")
        sizes[axis] //= block
        sizes.append(block)
    coordinates: dict[int, NDArray] = {}
    count = 1
    for axis, level in zip(order, levels):
        if is_dense_level(level):
            check(count * sizes[axis] <= 1024 * (len(tensor.data) + 1024), "its sparse layout outgrows its buffer")
            lengths, indices = np.full(count, sizes[axis]), np.tile(np.arange(sizes[axis]), count)
        else:
            lengths, indices = _compressed_level(level, count, sizes[axis])
        coordinates = {known: np.repeat(values, lengths) for known, values in coordinates.items()} | {axis: indices}
        count = len(indices)
    for number, axis in enumerate(blocked):
        coordinates[axis] = coordinates[axis] * sizes[rank + number] + coordinates[rank + number]
    return tuple(coordinates[axis] for axis in range(rank))


def is_dense_level(level: Table) -> bool:
    return level.scalar(0, "b") == _DENSE


def compressed_vectors(level: Table) -> tuple[NDArray, NDArray]:
    """The segments and the indices of a sparse axis, unchecked."""

    def vector(slot: int) -> NDArray:
        code, table = _INDEX_CODES.get(level.scalar(slot, "B")), level.table(slot + 1)
        if code is None or table is None:
            raise ModelError("a sparse axis lacks its indices")
        return table.array(0, code).astype(np.int64)

    return vector(2), vector(4)


def _compressed_level(level: Table, parents: int, size: int) -> tuple[NDArray, NDArray]:
    """How many children each parent has, and their indices."""
    segments, indices = compressed_vectors(level)
    lengths = np.diff(segments)
    is_ordered = len(segments) == parents + 1 and segments[0] == 0 and (lengths >= 0).all()
    check(is_ordered and segments[-1] == len(indices), "the segments of a sparse axis are invalid")
    check(((indices >= 0) & (indices < size)).all(), "a sparse index is out of range")
    return lengths, indices
