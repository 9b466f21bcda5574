"""Operators that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.importers.tflite.call import ANY, Call, operator
from ulna.ir.graph import Tensor
from ulna.ir.op import check, check_axis
from ulna.ir.sizes import Dim, Shape, Size, bounds, ceil_div, larger, product, require_equal, smaller
from ulna.ir.types import INT32
from ulna.ops import blocks, compose
from ulna.ops.elementwise import Select
from ulna.ops.emitter import Emitter
from ulna.ops.movement import Pad


def _is_negative(size: Size) -> Size:
    """1 or 0, also for a size whose sign is known only at run time."""
    return smaller(larger(-size, 0), 1)


def _pairs(sizes: Shape) -> list[tuple[Size, Size]]:
    check(len(sizes) % 2 == 0, f"the margins {list(sizes)} do not form pairs")
    return list(zip(sizes[::2], sizes[1::2]))


@operator("RESHAPE", ANY, "Reshape")
def _reshape(call: Call) -> Tensor:
    x, shape = call.input(0), call.options.new_shape
    if call.has(1) and (not shape or (call.input(1).rank, call.input(1).dtype) == (1, INT32)):
        shape = call.sizes(1, "the new shape", -1)
    elif shape == (0,):  # How old converters wrote a scalar's shape.
        shape = ()
    if 0 in shape and -1 in shape:  # The empty axes on both sides are left out of the count.
        given, wanted = (product(size for size in sizes if size not in (0, -1)) for sizes in (x.shape, shape))
        shape = [given // wanted if size == -1 else size for size in shape]
    if any(isinstance(size, Dim) and bounds(size)[0] < 0 for size in shape):
        rest = x.type.size // larger(product(larger(size, -size) for size in shape), 1)
        shape = [larger(size, _is_negative(size) * rest) for size in shape]
    return compose.reshape(call.emit, x, shape)


@operator("SQUEEZE", ANY, "Squeeze")
def _squeeze(call: Call) -> Tensor:
    x = call.input(0)
    axes = call.options.squeeze_dims or [axis for axis, size in enumerate(x.shape) if not size - 1]
    return compose.squeeze_axes(call.emit, x, axes)


@operator("EXPAND_DIMS", ANY)
def _expand_dims(call: Call) -> Tensor:
    return compose.expand_axes(call.emit, call.input(0), [call.integer(1, "the axis")])


@operator("TRANSPOSE", ANY)
def _transpose(call: Call) -> Tensor:
    return compose.transpose(call.emit, call.input(0), call.integers(1, "the permutation"))


@operator("REVERSE_V2", ANY)
def _reverse(call: Call) -> Tensor:
    return compose.reverse(call.emit, call.input(0), call.integers(1, "the axes"))


@operator("CONCATENATION", ANY, "Concatenation")
def _concatenation(call: Call) -> Tensor:
    inputs = call.like_output(*call.inputs())
    if inputs and not inputs[0].rank:
        return call.activated(compose.stack(call.emit, inputs, 0))
    return call.activated(compose.concat(call.emit, inputs, call.options.axis))


@operator("PACK", ANY, "Pack")
def _pack(call: Call) -> Tensor:
    return compose.stack(call.emit, call.like_output(*call.inputs()), call.options.axis)


@operator("UNPACK", ANY, "Unpack")
def _unpack(call: Call) -> list[Tensor]:
    x, count = call.input(0), len(call.node.outputs)
    axis = check_axis(call.options.axis, x.rank)
    require_equal(x.shape[axis], count, "the size of the axis and the number of outputs")
    return [compose.squeeze_axes(call.emit, part, [axis]) for part in compose.split(call.emit, x, axis, [1] * count)]


@operator("SPLIT", ANY)
def _split(call: Call) -> list[Tensor]:
    x, count = call.input(1), len(call.node.outputs)
    axis = check_axis(call.integer(0, "the axis"), x.rank)
    check(count, "it has no outputs")
    require_equal(x.shape[axis] % count, 0, f"the remainder of {x.shape[axis]} over {count} parts and zero")
    return compose.split(call.emit, x, axis, [x.shape[axis] // count] * count)


@operator("SPLIT_V", ANY)
def _split_v(call: Call) -> list[Tensor]:
    x, sizes = call.input(0), call.sizes(1, "the parts' sizes", -1, count=len(call.node.outputs))
    axis = check_axis(call.integer(2, "the axis"), x.rank)
    rest = x.shape[axis] - sum(larger(size, 0) for size in sizes)
    parts = [size + _is_negative(size) * (rest + 1) for size in sizes]
    require_equal(sum(parts), x.shape[axis], "the sum of the parts and the size of the axis")
    return compose.split(call.emit, x, axis, parts)


@operator("SLICE", ANY)
def _slice(call: Call) -> Tensor:
    x = call.input(0)
    starts, sizes = call.sizes(1, "the start", 0, count=x.rank), call.sizes(2, "the size", -1, count=x.rank)
    sizes = tuple(size + _is_negative(size) * (whole - start + 1) for whole, start, size in zip(x.shape, starts, sizes))
    return compose.view(call.emit, x, starts, sizes)


@operator("STRIDED_SLICE", ANY, "StridedSlice")
def _strided_slice(call: Call) -> Tensor:
    """Python's indexing. Bit `i` of a mask makes entry `i` open-ended, `...`, `None` or a single index."""
    x, options, strides = call.input(0), call.options, call.integers(3, "the strides")
    count = len(strides)
    begins, ends = call.sizes(1, "the start", count=count), call.sizes(2, "the end", count=count)
    indexed = sum(not (options.ellipsis_mask | options.new_axis_mask) >> entry & 1 for entry in range(count))
    ellipses = sum(options.ellipsis_mask >> entry & 1 for entry in range(count))
    check(indexed <= x.rank and ellipses <= 1, f"the bounds and masks do not fit {x.type}")
    starts: list[Size] = [0] * x.rank
    sizes, steps = list(x.shape), [1] * x.rank
    shape: list[Size] = []
    axis = 0
    for entry, (begin, end, step) in enumerate(zip(begins, ends, strides)):
        bit = 1 << entry
        if options.ellipsis_mask & bit:
            shape += x.shape[axis : axis + x.rank - indexed]
            axis += x.rank - indexed
            continue
        if options.new_axis_mask & bit:
            shape.append(1)
            continue
        start = None if options.begin_mask & bit else begin
        if options.shrink_axis_mask & bit:
            starts[axis], sizes[axis] = 0 if start is None else start + _is_negative(start) * x.shape[axis], 1
        else:
            stop = None if options.end_mask & bit or options.offset else end
            starts[axis], sizes[axis] = compose.slice_range(x.shape[axis], start, stop, step)
            if options.offset and not options.end_mask & bit:  # The end counts from the start.
                sizes[axis] = smaller(sizes[axis], larger(ceil_div(end if step > 0 else -end, abs(step)), 0))
            steps[axis] = step if sizes[axis] not in (0, 1) else 1
            shape.append(sizes[axis])
        axis += 1
    return compose.reshape(call.emit, compose.view(call.emit, x, starts, sizes, steps), [*shape, *x.shape[axis:]])


def pad_with(emit: Emitter, x: Tensor, widths: Sequence[tuple[Size, Size]], fill: Tensor) -> Tensor:
    """Pads with a tensor of one element, which may be computed."""
    fill = compose.reshape(emit, fill, ())
    check(fill.dtype == x.dtype, f"{x.type} cannot be padded with {fill.dtype}")
    if fill.value is not None:
        return compose.pad(emit, x, widths, fill.value.item())
    inside = compose.pad(emit, compose.broadcast(emit, emit.constant(True), x.shape), widths)
    return emit.add(Select(), inside, compose.pad(emit, x, widths), fill)


@operator("PAD", ANY)
@operator("PADV2", ANY)
def _pad(call: Call) -> Tensor:
    x = call.input(0)
    widths = _pairs(call.sizes(1, "the padding", 0, count=2 * x.rank))
    if not call.has(2):
        return compose.pad(call.emit, x, widths)
    x, fill = call.like_output(x, call.input(2))
    return pad_with(call.emit, x, widths, fill)


@operator("MIRROR_PAD", ANY, "MirrorPad")
def _mirror_pad(call: Call) -> Tensor:
    x, mode = call.input(0), call.options.mode
    check(mode in (0, 1), f"the mode {mode} is unknown")
    widths = tuple(_pairs(call.sizes(1, "the padding", 0, count=2 * x.rank)))
    return call.emit.add(Pad(widths, "symmetric" if mode else "reflect"), x)


@operator("TILE", ANY)
def _tile(call: Call) -> Tensor:
    return compose.tile(call.emit, call.input(0), call.sizes(1, "the repeat counts", 0))


@operator("BROADCAST_TO", ANY)
def _broadcast_to(call: Call) -> Tensor:
    return compose.broadcast(call.emit, call.input(0), call.sizes(1, "the shape", 0))


@operator("BATCH_TO_SPACE_ND", ANY)
@operator("SPACE_TO_BATCH_ND", ANY)
def _trade_space_and_batch(call: Call) -> Tensor:
    trade = blocks.batch_to_space if call.name == "BATCH_TO_SPACE_ND" else blocks.space_to_batch
    return trade(call.emit, call.input(0), call.integers(1, "the block"), _pairs(call.sizes(2, "the margins", 0)))


@operator("DEPTH_TO_SPACE", ANY, "DepthToSpace")
def _depth_to_space(call: Call) -> Tensor:
    return blocks.depth_to_space(call.emit, call.input(0), [call.options.block_size] * 2)


@operator("SPACE_TO_DEPTH", ANY, "SpaceToDepth")
def _space_to_depth(call: Call) -> Tensor:
    return blocks.space_to_depth(call.emit, call.input(0), [call.options.block_size] * 2)
