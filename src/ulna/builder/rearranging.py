"""The builder's calls that move data, spelled in the vocabulary. `Builder` documents their arguments."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ulna.builder.arguments import (
    axis_of,
    channels_last,
    encoding,
    in_layout,
    integers,
    margins,
    one_of,
    operand,
    sizes,
)
from ulna.builder.network import Replay
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.quantization import Quantization
from ulna.ir.sizes import Size, require_equal
from ulna.ops import blocks, compose
from ulna.ops.indexing import Gather
from ulna.ops.movement import Pad


def reshape(replay: Replay, x: Tensor, shape: Any) -> Tensor:
    return compose.reshape(replay, x, sizes(shape))


def transpose(replay: Replay, x: Tensor, axes: Any) -> Tensor:
    return compose.transpose(replay, x, integers(axes, x.rank, "the order"))


def broadcast(replay: Replay, x: Tensor, shape: Any) -> Tensor:
    return compose.broadcast(replay, x, sizes(shape))


def index(replay: Replay, x: Tensor, key: Any) -> Tensor:
    items = list(key)
    is_advanced = any(isinstance(item, tuple | bool | np.ndarray | Tensor) for item in items)
    check(not is_advanced, "an index holds integers, slices, None or an ellipsis; use gather for a list of indices")
    named = sum(item is not None and item is not ... for item in items)
    gaps = [place for place, item in enumerate(items) if item is ...]
    check(named <= x.rank and len(gaps) <= 1, f"the index {key} does not fit {x.type}")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * (x.rank - named)
    shape: list[Size] = []
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            start, stop, step = (
                end if end is None else operator.index(end) for end in (item.start, item.stop, item.step)
            )
            step = 1 if step is None else step
            x = compose.slice_axis(replay, x, axis, *compose.slice_range(x.shape[axis], start, stop, step), step)
            shape.append(x.shape[axis])
        else:
            place = operator.index(item)
            x = compose.slice_axis(replay, x, axis, place + x.shape[axis] if place < 0 else place, 1)
        axis += 1
    return compose.reshape(replay, x, shape)


def views(replay: Replay, x: Tensor, boxes: Any) -> list[Tensor]:
    check(len(boxes), "it needs at least one view")
    return [compose.view(replay, x, sizes(origin), sizes(size)) for origin, size in boxes]


def split(replay: Replay, x: Tensor, parts: Any, axis: int) -> list[Tensor]:
    length = x.shape[axis_of(x, axis)]
    if np.ndim(parts):
        lengths = sizes(parts)
    else:
        check(1 <= parts <= replay.limits.nodes, f"it cannot make {parts} parts")
        lengths = (length // parts,) * parts
    require_equal(sum(lengths), length, f"the total of the parts {list(lengths)} and the size of axis {axis}")
    return compose.split(replay, x, axis, lengths)


def join(replay: Replay, parts: Any, axis: int, is_new_axis: bool, output: Quantization | None) -> Tensor:
    check(len(parts), "there is nothing to join")
    first = next((part for part in parts if isinstance(part, Tensor)), None)
    tensors = [operand(replay, part, first) for part in parts]
    first = first or tensors[0]
    if len({bool(tensor.quantization) for tensor in tensors}) > 1:
        check(False, f"quantized and plain tensors cannot be joined: {', '.join(str(x.type) for x in tensors)}")
    stored = encoding(replay, first, output or first.quantization)
    tensors = [compose.requantize(replay, tensor, stored) for tensor in tensors]
    return (compose.stack if is_new_axis else compose.concat)(replay, tensors, operator.index(axis))


def pad(replay: Replay, x: Tensor, widths: Any, mode: Any, value: float) -> Tensor:
    one_of(mode, ("constant", "edge", "reflect", "symmetric", "wrap"), "mode")
    stored = None if value == 0 else _stored_value(replay, value, x)
    return replay.add(Pad(margins(widths, x.rank, "the padding"), mode, stored), x)


def _stored_value(replay: Replay, value: float, x: Tensor) -> Any:
    if output := x.type.encoding(replay.request.rounding):
        check(not x.type.is_per_axis, f"{x.type} can only be padded with zero")
        return output.store(np.float32(value) / output.scale).item()
    return np.asarray(operand(replay, value, x).value).item()


def gather(replay: Replay, x: Any, indices: Any, axis: int) -> Tensor:
    table = operand(replay, x)
    return replay.add(Gather(axis_of(table, axis)), table, operand(replay, indices))


def batch_blocks(replay: Replay, x: Tensor, to_space: bool, block: Any, edges: Any, layout: str) -> Tensor:
    check(x.rank >= 3, f"{x.type} is not [batch, *space, channels]")
    sides = integers(block, x.rank - 2, "the block")
    pairs = margins(edges, x.rank - 2, "the crops" if to_space else "the padding")
    move = blocks.batch_to_space if to_space else blocks.space_to_batch
    return in_layout(replay, move(replay, channels_last(replay, x, layout), sides, pairs), layout)


def depth_blocks(replay: Replay, x: Tensor, to_space: bool, block: Any, layout: str) -> Tensor:
    check(x.rank >= 3, f"{x.type} is not [batch, *space, channels]")
    x, sides = channels_last(replay, x, layout), integers(block, x.rank - 2, "the block")
    moved = blocks.depth_to_space(replay, x, sides) if to_space else blocks.space_to_depth(replay, x, sides)
    return in_layout(replay, moved, layout)
