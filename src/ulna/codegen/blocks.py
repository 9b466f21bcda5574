"""Blocks: the elements that one vector holds, and how they are read and written under any strides.

No access reaches past the elements of its block, so a kernel stays within its buffers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ulna.codegen.kernel import Kernel
from ulna.codegen.values import Extent, Pointer, Value


@dataclass(frozen=True)
class Block:
    """`rows` by `columns` elements, row by row, in a vector of `lanes` whose spare lanes are zero.

    With a `mask`, the block is one row whose length is known only at run time. With an `order`, lane `i` holds
    element `order[i]`, which suits the way some instruction sets pack results.
    """

    columns: int
    lanes: int
    rows: int = 1
    mask: Value | None = None
    order: tuple[int, ...] | None = None

    def arranged(self, elements: Value) -> Value:
        """From the elements in turn to the lanes of this block."""
        return elements.pick(list(self.order or range(self.lanes)))

    def natural(self, lanes: Value) -> Value:
        """From the lanes of this block to its elements in turn, spare lanes last."""
        lanes = lanes.splat(self.lanes)
        return lanes.pick([self.order.index(i) for i in range(self.lanes)]) if self.order else lanes


def row_blocks(k: Kernel, start: Extent, stop: Extent, size: Extent, width: int, unit: int) -> Iterator[tuple]:
    """Covers `[start, stop)` of a row of `size` with `(column, block)`: whole blocks in a loop, then the row's end.

    `start` is a multiple of `width`, and so is `stop` unless it is `size`. Lanes come in multiples of `unit`.
    """
    if isinstance(size, Value) or size >= width:
        for column in k.loop(start, stop - (width - 1), width):
            yield column, Block(width, count_lanes(width, unit))
    rest = size % width
    if isinstance(rest, Value):
        with k.when((k.extent(stop) % width).differs(0)):
            yield size - rest, Block(width, width, mask=k.lane_numbers(range(width)) < rest.to("i32"))
    elif rest and isinstance(stop, Value):
        with k.when(stop.equals(size)):
            yield size - rest, Block(rest, count_lanes(rest, unit))
    elif rest:
        yield size - rest, Block(rest, count_lanes(rest, unit))


def count_lanes(elements: int, unit: int) -> int:
    return -(-elements // unit) * unit


def load_block(k: Kernel, at: Pointer, block: Block, row_stride: Extent, stride: Extent) -> Value:
    """A scalar if every element is the same one, and a vector otherwise."""
    rows, columns = block.rows, block.columns
    if (stride == 0 or columns == 1) and (row_stride == 0 or rows == 1):
        return at.load()
    if block.mask is not None:
        if stride == 1:
            return block.arranged(at.load(columns, block.mask))
        scalars = [(at + k.select(block.mask.lane(i), i * stride, 0)).load() for i in range(columns)]
        return block.arranged(k.select(block.mask, k.vector(scalars), 0))
    if rows > 1 and row_stride == stride * columns == columns:
        return block.arranged(at.load(rows * columns))
    if rows > 1 and stride != 1 and row_stride == 1:
        by_column = k.join([(at + column * stride).load(rows) for column in range(columns)])
        return block.arranged(by_column.pick([c * rows + r for r in range(rows) for c in range(columns)]))
    return block.arranged(k.join([_load_row(k, at + row * row_stride, columns, stride) for row in range(rows)]))


def _load_row(k: Kernel, at: Pointer, columns: int, stride: Extent) -> Value:
    if stride in (1, -1):
        return at.load(columns) if stride == 1 else (at + (1 - columns)).load(columns).pick(range(columns - 1, -1, -1))
    if stride in (2, 3, 4):
        return at.load((columns - 1) * stride + 1).pick(range(0, columns * stride, stride))
    return k.vector([(at + column * stride).load() for column in range(columns)])


def store_block(k: Kernel, at: Pointer, elements: Value, block: Block, row_stride: Extent, stride: Extent) -> None:
    """Stores a vector whose elements are in turn, as `Block.natural` gives them."""
    rows, columns = block.rows, block.columns
    elements = elements.to("u8" if at.element == "bool" else at.element)
    if stride == 1 and (rows == 1 or row_stride == columns):
        at.store(elements.pick(range(rows * columns)), block.mask)
        return
    for row in range(rows):
        line = at + row * row_stride
        if stride == 1:
            line.store(elements.pick(range(row * columns, (row + 1) * columns)))
            continue
        for column in range(columns):
            if block.mask is None:
                (line + column * stride).store(elements.lane(row * columns + column))
            else:
                with k.when(block.mask.lane(column)):
                    (line + column * stride).store(elements.lane(column))
