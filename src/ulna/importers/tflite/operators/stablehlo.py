"""StableHLO's general forms of padding, pooling, gathering and scattering, which JAX and PyTorch models contain."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ulna.errors import UnsupportedError
from ulna.importers.tflite.call import ANY, PLAIN, Call, binary, operator, options_of
from ulna.importers.tflite.model import item_at
from ulna.importers.tflite.operators.indexing import positions
from ulna.importers.tflite.operators.movement import pad_with
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.sizes import LARGEST_SIZE, Shape, Size, larger, product, require_at_least, require_equal
from ulna.ir.types import INT64
from ulna.ops import compose
from ulna.ops.elementwise import Select
from ulna.ops.emitter import Emitter
from ulna.ops.indexing import Gather, ScatterND

# By the one operator in a combining subgraph: its function, and the reduction that applies it along an axis.
_COMBINERS: dict[str, tuple[Any, Any]] = {
    "ADD": ("add", "sum"),
    "MUL": ("multiply", "prod"),
    "MULTIPLY": ("multiply", "prod"),
    "MAXIMUM": ("maximum", "max"),
    "MINIMUM": ("minimum", "min"),
    "LOGICAL_OR": ("maximum", "max"),
    "LOGICAL_AND": ("minimum", "min"),
}


def _combiner(call: Call, may_replace: bool = False) -> tuple[Any, Any]:
    body = item_at(call.scope.translation.model.subgraphs, call.options.combiner, "subgraph")
    if may_replace and not body.operators and len(body.inputs) == 2 and body.outputs == body.inputs[1:]:
        return "replace", None
    if len(body.operators) == 1 and len(body.inputs) == 2:
        (node,) = body.operators
        is_direct = sorted(node.inputs) == sorted(body.inputs) and node.outputs == body.outputs
        name = node.name.removeprefix("STABLEHLO_")
        if is_direct and name in _COMBINERS and not node.is_custom and not getattr(options_of(node), "activation", 0):
            return _COMBINERS[name]
    raise UnsupportedError("only a sum, a product, a maximum or a minimum can combine its elements")


def _per_axis(x: Tensor, values: Sequence[int], what: str, least: int = -LARGEST_SIZE) -> Sequence[int]:
    is_valid = len(values) == x.rank and all(least <= value <= LARGEST_SIZE for value in values)
    check(is_valid, f"{what} do not fit {x.type}")
    return values


def _spread(emit: Emitter, x: Tensor, strides: Sequence[int], fill: Tensor) -> Tensor:
    """Moves the elements `strides` apart, with `fill` between them."""
    for axis, stride in enumerate(strides):
        if stride > 1:
            outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            rows = compose.reshape(emit, x, (product(outer) * size, 1, product(inner)))
            rows = pad_with(emit, rows, [(0, 0), (0, stride - 1), (0, 0)], fill)
            x = compose.reshape(emit, rows, (*outer, size * stride, *inner))
            x = compose.slice_axis(emit, x, axis, 0, larger((size - 1) * stride + 1, 0))
    return x


def _pad_or_crop(emit: Emitter, x: Tensor, before: Sequence[int], after: Sequence[int], fill: Tensor) -> Tensor:
    """A negative width cuts elements off."""
    widths = list(zip(_per_axis(x, before, "the widths"), _per_axis(x, after, "the widths")))
    sizes = [size + sum(pair) for size, pair in zip(x.shape, widths)]
    padded = pad_with(emit, x, [(max(low, 0), max(high, 0)) for low, high in widths], fill)
    return compose.view(emit, padded, [max(-low, 0) for low in before], sizes)


@operator("DILATE", ANY)
def _dilate(call: Call) -> Tensor:
    x, fill = call.like_output(call.input(0), call.input(2))
    return _spread(call.emit, x, _per_axis(x, call.integers(1, "the dilations"), "the dilations", 1), fill)


@operator("STABLEHLO_PAD", ANY, "StablehloPad")
def _pad(call: Call) -> Tensor:
    x, fill = call.like_output(call.input(0), call.input(1))
    spread = _spread(call.emit, x, [gap + 1 for gap in _per_axis(x, call.options.between, "the gaps", 0)], fill)
    return _pad_or_crop(call.emit, spread, call.options.before, call.options.after, fill)


@operator("STABLEHLO_REDUCE_WINDOW", PLAIN, "StablehloReduceWindow")
def _reduce_window(call: Call) -> Tensor:
    """Goes axis by axis: it gathers each window's elements, and reduces them."""
    emit, options, x, first = call.emit, call.options, call.plain(0), compose.reshape(call.emit, call.plain(1), ())
    function, reduction = _combiner(call)
    kernel, strides, dilations, base_dilations = (
        _per_axis(x, values or (1,) * x.rank, "the window's sizes", 1)
        for values in (options.kernel, options.strides, options.dilations, options.base_dilations)
    )
    padding = options.padding or (0, 0) * x.rank
    x = _pad_or_crop(emit, _spread(emit, x, base_dilations, first), padding[::2], padding[1::2], first)
    for axis, (taps, stride, dilation) in enumerate(zip(kernel, strides, dilations)):
        if (taps, stride) != (1, 1):
            count = larger((x.shape[axis] - (taps - 1) * dilation - 1) // stride + 1, 0)
            starts = binary(emit, "multiply", positions(emit, count, INT64, 1), stride)
            places = binary(emit, "add", starts, binary(emit, "multiply", positions(emit, taps, INT64), dilation))
            x = compose.reduce(emit, emit.add(Gather(axis), x, places), reduction, [axis + 1], keep_axes=False)
    if x.dtype.kind == "b":
        function = "or" if reduction == "max" else "and"
    return binary(emit, function, x, first)


class _Slices:
    """The slices of a tensor that a gather reads or a scatter writes.

    Here they are laid out as [*batch, *slice]. In the file's layout, the axes of a slice that are not collapsed lie at
    `window_axes`, and the batch takes the others.
    """

    def __init__(self, call: Call, x: Tensor) -> None:
        emit, options, indices = call.emit, call.options, compose.cast(call.emit, call.indices(1), INT64)
        if options.vector_axis == indices.rank:
            indices = compose.expand_axes(emit, indices, [-1])
        vectors = compose.move_axis(emit, indices, options.vector_axis, -1)
        self.emit, self.x, self.batch = emit, x, vectors.shape[:-1]
        self.kept_axes = [axis for axis in range(x.rank) if axis not in options.collapsed_axes]
        rank = len(self.batch) + len(self.kept_axes)
        # For each axis of [*batch, *kept_axes], where it lies in the file's layout.
        self.file_axes = [axis for axis in range(rank) if axis not in options.window_axes] + list(options.window_axes)
        indexed = options.indexed_axes
        check(
            len(self.kept_axes) == len(options.window_axes) == x.rank - len(options.collapsed_axes)
            and sorted(self.file_axes) == list(range(rank))
            and len({*indexed} & {*range(x.rank)}) == len(indexed) == int(vectors.shape[-1]),
            f"its lists of axes do not fit {x.type} and the indices {indices.type}",
        )
        self._starts = dict(zip(indexed, compose.split(emit, vectors, -1, [1] * len(indexed))))

    def _split(self, sizes: Shape) -> int:
        """The axis from which on every slice spans the tensor, so that it is read or written in whole rows."""
        partial = (axis for axis, size in enumerate(sizes) if axis in self._starts or size != self.x.shape[axis])
        return max(partial, default=0) + 1

    def rows(self, sizes: Shape) -> Tensor:
        """The tensor as a matrix, whose rows `row_numbers` counts."""
        shape, split = self.x.shape, self._split(sizes)
        return compose.reshape(self.emit, self.x, (product(shape[:split]), product(shape[split:])))

    def row_numbers(self, sizes: Shape, clamps: bool) -> Tensor:
        """The rows of all slices, as a vector. With `clamps` a slice is moved until it fits.

        Otherwise each row that lies outside the tensor gets the number after the last.
        """
        emit, split = self.emit, self._split(sizes)
        number, inside = emit.constant(0, INT64), emit.constant(True)
        for axis, (whole, size) in enumerate(zip(self.x.shape[:split], sizes)):
            place = positions(emit, size, INT64, split - 1 - axis)
            if axis in self._starts:
                start = compose.reshape(emit, self._starts[axis], (*self.batch, *[1] * split))
                if clamps:
                    start = binary(emit, "minimum", binary(emit, "maximum", start, 0), self._scalar(whole - size))
                place = binary(emit, "add", start, place)
            if not clamps:
                bounds = binary(emit, "greater_equal", place, 0), binary(emit, "less", place, self._scalar(whole))
                inside = functools.reduce(lambda a, b: binary(emit, "and", a, b), bounds, inside)
            number = binary(emit, "add", binary(emit, "multiply", number, self._scalar(whole)), place)
        if not clamps:
            number = emit.add(Select(), inside, number, self._scalar(product(self.x.shape[:split])))
        shape = (*self.batch, *sizes[:split])
        return compose.reshape(emit, compose.broadcast(emit, number, shape), [product(shape)])

    def _scalar(self, size: Size) -> Tensor:
        return self.emit.size_values([size], INT64, ())


@operator("STABLEHLO_GATHER", ANY, "StablehloGather")
def _gather(call: Call) -> Tensor:
    emit, x = call.emit, call.input(0)
    slices, sizes = _Slices(call, x), tuple(_per_axis(x, call.options.slice_sizes, "the slice's sizes", 0))
    for whole, size in zip(x.shape, sizes):
        require_at_least(whole, size, "a size of the tensor that is sliced")
    gathered = emit.add(Gather(0), slices.rows(sizes), slices.row_numbers(sizes, clamps=True))
    gathered = compose.reshape(emit, gathered, (*slices.batch, *(sizes[axis] for axis in slices.kept_axes)))
    return compose.transpose(emit, gathered, map(slices.file_axes.index, range(gathered.rank)))


@operator("STABLEHLO_SCATTER", ANY, "StablehloScatter")
def _scatter(call: Call) -> Tensor:
    """Updates that fall outside the tensor are dropped, by way of an extra last row."""
    emit, (x, updates), combine = call.emit, call.like_output(call.input(0), call.input(2)), _combiner(call, True)[0]
    if x.quantization and combine in ("add", "multiply"):
        raise UnsupportedError("quantized elements cannot be added or multiplied here")
    if x.dtype.kind == "b":
        combine = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
    slices = _Slices(call, x)
    check(updates.rank == len(slices.file_axes), f"{updates.type} cannot update {x.type}")
    updates = compose.transpose(emit, updates, slices.file_axes)
    for size, expected in zip(updates.shape, slices.batch):
        require_equal(size, expected, "the batch sizes of the updates and the indices")
    spans = dict(zip(slices.kept_axes, updates.shape[len(slices.batch) :]))
    sizes = tuple(spans.get(axis, 1) for axis in range(x.rank))
    rows, numbers = slices.rows(sizes), slices.row_numbers(sizes, clamps=False)
    updates = compose.reshape(emit, updates, (numbers.shape[0], rows.shape[1]))
    extended = compose.pad(emit, rows, [(0, 1), (0, 0)])
    extended = emit.add(ScatterND(combine), extended, compose.expand_axes(emit, numbers, [1]), updates)
    return compose.reshape(emit, compose.slice_axis(emit, extended, 0, 0, rows.shape[0]), x.shape)
