"""The rules for layers that move or make data."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from ulna.builder import Tensor
from ulna.compat.pyarmnn._step import Step, sizes_of
from ulna.compat.pyarmnn._tensors import DTYPES, quantization_of
from ulna.errors import ModelError, UnsupportedError

_BIAS_SLOT = 2


def _is_bias(step: Step) -> bool:
    readers = step.layer._outputs[0]._readers
    return any(slot._index == _BIAS_SLOT and hasattr(slot._layer._descriptor, "m_BiasEnabled") for slot in readers)


def input(step: Step) -> Tensor:
    """Here and in `output`, the descriptor is the binding id."""
    info = step.declared
    shape, dtype = tuple(info.GetShape()), DTYPES[info.GetDataType()]
    return step.builder.input(f"input {step.descriptor}", shape, dtype, quantization_of(info, _is_bias(step)))


def output(step: Step) -> list[Tensor]:
    return []


def constant(step: Step) -> Tensor:
    return step.constant(step.layer._constants[0], _is_bias(step))


def placeholder(step: Step) -> NoReturn:
    raise UnsupportedError("merge, switch and stand-in layers do not run, as in Arm NN; see ulna.Builder.where")


def fill(step: Step) -> Tensor:
    """As in Arm NN, the declared shape counts, and the input that also gives it is not read."""
    info = step.declared
    dtype = np.float32 if quantization_of(info) else DTYPES[info.GetDataType()]
    value = step.builder.constant(np.array(step.descriptor.m_Value).astype(dtype))
    return step.builder.broadcast(value, tuple(info.GetShape()))


def rank(step: Step) -> Tensor:
    return step.builder.constant(len(step.x.shape))


def shape(step: Step) -> Tensor:
    return step.builder.constant(sizes_of(step.x))


def reshape(step: Step) -> Tensor:
    return step.builder.reshape(step.x, tuple(step.descriptor.m_TargetShape))


def permute(step: Step) -> Tensor:
    """The mappings say where each axis goes. Those of a transpose say where each comes from."""
    return step.builder.transpose(step.x, np.argsort(tuple(step.descriptor.m_DimMappings)).tolist())


def transpose(step: Step) -> Tensor:
    return step.builder.transpose(step.x, tuple(step.descriptor.m_DimMappings))


def channel_shuffle(step: Step) -> Tensor:
    sizes, axis = sizes_of(step.x), step.descriptor.m_Axis
    outer, inner = math.prod(sizes[:axis]), math.prod(sizes[axis:][1:])
    groups = step.builder.reshape(step.x, (outer, step.descriptor.m_NumGroups, -1, inner))
    return step.builder.reshape(step.builder.transpose(groups, (0, 2, 1, 3)), sizes)


def splitter(step: Step) -> list[Tensor]:
    return step.builder.views(step.x, list(zip(step.descriptor._origins, step.descriptor._sizes)))


def slice_(step: Step) -> Tensor:
    return step.builder.views(step.x, [(step.descriptor.m_Begin, step.descriptor.m_Size)])[0]


def strided_slice(step: Step) -> Tensor:
    descriptor = step.descriptor
    index: list[Any] = []
    if not len(descriptor.m_Begin) == len(descriptor.m_End) == len(descriptor.m_Stride):
        raise ModelError("m_Begin, m_End and m_Stride differ in length")
    for place, (begin, end, stride) in enumerate(zip(descriptor.m_Begin, descriptor.m_End, descriptor.m_Stride)):
        bit = 1 << place
        start, stop = None if descriptor.m_BeginMask & bit else begin, None if descriptor.m_EndMask & bit else end
        if (descriptor.m_EllipsisMask | descriptor.m_NewAxisMask) & bit:
            index.append(... if descriptor.m_EllipsisMask & bit else None)
        else:
            index.append((start or 0) if descriptor.m_ShrinkAxisMask & bit else slice(start, stop, stride))
    return step.x[tuple(index)]


def concat(step: Step) -> Tensor:
    """The origins decide the axis and the order, whatever the descriptor's axis says."""
    origins = np.array(step.descriptor._origins)
    axis = int(origins.any(axis=0).argmax())
    order = origins[:, axis].argsort(kind="stable")
    tensors, output = step.operands()
    parts = [tensors[number] for number in order]
    starts = np.cumsum([0, *(sizes_of(part)[axis] for part in parts[:-1])])
    if np.delete(origins, axis, 1).any() or not np.array_equal(origins[order, axis], starts):
        raise ModelError(f"the views at {origins.tolist()} do not lie end to end along one dimension")
    return step.builder.concat(parts, axis, output=output)


def stack(step: Step) -> Tensor:
    if (expected := tuple(step.descriptor.m_InputShape)) not in ((), step.x.shape):
        raise ModelError(f"m_InputShape is {list(expected)}, but its first input is {list(step.x.shape)}")
    tensors, output = step.operands()
    return step.builder.stack(tensors, step.descriptor.m_Axis, output=output)


def pad(step: Step) -> Tensor:
    modes: dict[int, Any] = {0: "constant", 1: "reflect", 2: "symmetric"}
    mode = step.choose("m_PaddingMode", modes)
    value = step.descriptor.m_PadValue if mode == "constant" else 0
    return step.builder.pad(step.x, step.descriptor.m_PadList, mode=mode, value=value)


def gather(step: Step) -> Tensor:
    return step.builder.gather(step.inputs[0], step.inputs[1], step.descriptor.m_Axis)


def gather_nd(step: Step) -> Tensor:
    """Each coordinate looks its offset up in a table, so that one out of range is refused."""
    builder, (x, indices) = step.builder, step.inputs
    sizes, depth = sizes_of(x), sizes_of(indices)[-1]
    tables = [np.arange(sizes[axis], dtype=np.int32) * math.prod(sizes[axis + 1 : depth]) for axis in range(depth)]
    first, *rest = (builder.gather(table, indices[..., axis]) for axis, table in enumerate(tables))
    return builder.gather(builder.reshape(x, (-1, *sizes[depth:])), sum(rest, first))


def batch_to_space(step: Step) -> Tensor:
    descriptor = step.descriptor
    return step.builder.batch_to_space(step.x, descriptor.m_BlockShape, descriptor.m_Crops, layout=step.layout)


def space_to_batch(step: Step) -> Tensor:
    descriptor = step.descriptor
    return step.builder.space_to_batch(step.x, descriptor.m_BlockShape, descriptor.m_PadList, layout=step.layout)


def depth_to_space(step: Step) -> Tensor:
    return step.builder.depth_to_space(step.x, step.descriptor.m_BlockSize, layout=step.layout)


def space_to_depth(step: Step) -> Tensor:
    return step.builder.space_to_depth(step.x, step.descriptor.m_BlockSize, layout=step.layout)
