"""Convolutions and matrix products, on the one product kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulna.backends.common.expressions import Expr, Flattened, constant, flatten
from ulna.backends.common.layout import arena_view
from ulna.backends.common.tasks import Anchor, Unlowerable, Wish
from ulna.backends.common.views import Buffer, Storage, View, coalesce
from ulna.backends.cpu.lowering.packing import pack_panels, whole_steps
from ulna.backends.cpu.lowering.sums import Sums
from ulna.backends.cpu.tiling import RegisterTile, panel_group, register_tile, typical
from ulna.codegen.formula import Access
from ulna.codegen.isa import Isa
from ulna.codegen.kernel import count_of
from ulna.codegen.kernels.product import Product, Weights, panel_order
from ulna.codegen.values import bytes_of
from ulna.ir.graph import Node, Tensor
from ulna.ir.sizes import Dim, Shape, Size, bounds, product
from ulna.ops.products import Conv, FullyConnected, MatMul
from ulna.ops.window import Window

if TYPE_CHECKING:
    from ulna.backends.common.schedule import Scheduler

_FEW_ROWS = 8  # With no more rows than this, loading the weights takes longer than multiplying them.


class Rows(NamedTuple):
    """The rows to multiply: a view whose last axis is one run of activations, and loops over a row's runs."""

    view: View
    taps: tuple[tuple[int, Size], ...] = ()


def border_of(window: Window) -> Any:
    return ((0, 0), *window.padding, (0, 0)) if window.is_padded else None


class _Multiplying(Anchor):
    """What all forms share, once their rows and the layout of their weights are known."""

    def __init__(self, node: Node, isa: Isa, weights: NDArray | None, depth: Size) -> None:
        super().__init__(node)
        is_narrow = weights is not None and bounds(product(node.output.shape[:-1]))[0] <= _FEW_ROWS
        self.sums = Sums(node, isa, weights, depth, takes_bytes=True, is_narrow=is_narrow)
        self.isa, self.dot, self.depth = isa, self.sums.dot, depth

    def wish(self, tensor: Tensor) -> Wish | None:
        if tensor is not self.sums.x:
            return None
        return Wish(self.sums.storage, overreads=self.dot.depth > 1 and tensor.shape[-1] % self.dot.depth != 0)

    def expression(self, scheduler: Scheduler) -> Expr:
        return self.sums.expression(scheduler)

    def _read_input(self, scheduler: Scheduler) -> View:
        return scheduler.read(self.sums.x, self.wish(self.sums.x) or Wish())

    def _multiply(self, scheduler: Scheduler, rows: Rows, flat: Flattened, matrices: View | int) -> None:
        """`matrices` is [*grid, steps, columns * depth] for computed weights, or else the number of groups."""
        *places, columns = flat.views[-1].shape
        picks = matrices.strides[:-2] if isinstance(matrices, View) else (int(matrices > 1), *[0] * len(places))
        lists = [rows.view.strides[:-1], picks[: len(places)], *(each[:-1] for each in flat.strides)]
        grid, (x_strides, picks, *strides) = _grid(places, lists)
        run, lanes = rows.view.shape[-1], self.isa.lanes_of(self.dot)
        steps = product(count for count, _ in rows.taps) * count_of(run, self.dot.depth)
        tile = self._tile(grid, picks, columns, steps)
        width = tile.vectors * lanes
        if isinstance(matrices, View):
            access = Access(matrices.storage.element, picks)
            layout = Weights(access, width * self.dot.depth, matrices.strides[-2], is_packed=False)
            weights = matrices.buffer, matrices.byte_offset
        else:
            layout, buffer = self._packed(scheduler, matrices, picks, int(run), int(steps), width, flat)
            weights = buffer, 0
        panel_bytes = steps * width * self.dot.depth * bytes_of(layout.access.element)
        row_tiles = product(grid[: -tile.span]) * count_of(product(grid[-tile.span :]), tile.rows)
        spec = Product(
            self.dot,
            grid,
            Access(rows.view.storage.element, x_strides),
            rows.taps,
            run,
            layout,
            columns,
            (tile.rows, tile.vectors),
            width,
            tile.span,
            panel_group(count_of(columns, width), panel_bytes, row_tiles),
            flat.formula([(*each, view.strides[-1]) for each, view in zip(strides, flat.views)]),
        )
        results = product(places) * columns
        scheduler.call(
            spec,
            [(rows.view.buffer, rows.view.byte_offset), weights, *flat.buffers],
            results=results,
            cycles=results * (10 * self.depth + 3 * flat.weight) // int(10 * lanes * self.dot.speed)
            + weights[0].nbytes // 32,
            moved=self.sums.x.type.size * bytes_of(self.dot.activation)
            + weights[0].nbytes
            + sum(view.nbytes for view in flat.views),
            multiply_adds=results * self.depth,
            arithmetic=self.sums.arithmetic,
        )

    def _tile(self, grid: Shape, picks: Shape, columns: Size, steps: Size) -> RegisterTile:
        can_span = len(grid) > 1 and picks[-2] == 0 and not any(isinstance(size, Dim) for size in grid[-2:])
        lines, lanes = typical(grid[-2]) if can_span else 1, self.isa.lanes_of(self.dot)
        line = grid[-1] if isinstance(grid[-1], int) else 840  # a free length favours no number of rows
        return register_tile(self.dot, lanes, lines, line, typical(columns), typical(steps))

    def _packed(
        self, scheduler: Scheduler, groups: int, picks: Shape, run: int, steps: int, width: int, flat: Flattened
    ) -> tuple[Weights, Buffer]:
        sums, dot, columns = self.sums, self.dot, int(flat.views[-1].shape[-1])
        reorder, size = flat.narrowing is not None, bytes_of(sums.weight_element)
        panel = width * bytes_of(dot.sum) // size + steps * width * dot.depth
        matrix = count_of(columns, width) * panel

        def content(sizes: object) -> NDArray:
            lanes = [
                first + column
                for first in range(0, columns, width)
                for column in panel_order(self.isa, dot, min(width, columns - first), width, reorder)
            ]
            stored = sums.stored_weights()
            parts = zip(
                np.split(whole_steps(stored, run, dot.depth), groups), np.split(sums.first_values(stored), groups)
            )
            packed = [pack_panels(weights, first, lanes, width) for weights, first in parts]
            return packed[0] if groups == 1 else np.concatenate(packed)

        key = (*sums.key, groups, run, width, reorder)
        buffer = scheduler.shared(key, lambda: Buffer("constant", groups * matrix * size, content=content))
        access = Access(sums.weight_element, tuple(pick * matrix for pick in picks))
        return Weights(access, panel, width * dot.depth, has_bias=True), buffer


def _grid(places: Sequence[Size], strides: list[Shape]) -> tuple[Shape, list[Shape]]:
    """Merges axes. A fixed line stays apart from a free batch, since its length then decides the tile."""
    grid, merged = coalesce(
        places,
        strides,
        lambda outer, inner: isinstance(outer, Dim) and bounds(inner)[0] >= 6 and isinstance(inner, int),
    )
    if not grid or merged[1][-1] != 0:  # The rows of a tile must share their weights.
        return (*grid, 1), [(*each, 0) for each in merged]
    return grid, merged


class Convolution(_Multiplying):
    def __init__(self, node: Node, isa: Isa) -> None:
        weights = node.inputs[1]
        if weights.value is None:
            raise Unlowerable("a convolution's weights must be constants")
        assert isinstance(node.op, Conv)
        self._window, self._groups = node.op.window, node.op.groups
        super().__init__(node, isa, weights.value, product(weights.shape[1:]))

    def wish(self, tensor: Tensor) -> Wish | None:
        overreads = self.node.inputs[1].shape[-1] % self.dot.depth != 0
        return Wish(self.sums.storage, border_of(self._window), 0, overreads) if tensor is self.sums.x else None

    def emit(self, scheduler: Scheduler, result: Expr, destination: View) -> None:
        x, window, groups = self._read_input(scheduler), self._window, self._groups
        *places, _ = self.node.output.shape
        run, width = self.node.inputs[1].shape[-1], self.node.inputs[1].shape[0] // groups
        steps = [stride * step for stride, step in zip(x.strides[1:], window.strides)]
        taps = [(n, stride * gap) for n, stride, gap in zip(window.kernel, x.strides[1:], window.dilations) if n > 1]
        group_stride = run
        while taps and taps[-1][1] == run:  # Neighbouring taps form one run, which matters most for few channels.
            run *= taps.pop()[0]
        rows = Rows(x.restrided((groups, *places, run), (group_stride, x.strides[0], *steps, 1)), tuple(taps))
        flat = flatten(result, destination, self.node.output.shape)
        by_group = [v.restrided((groups, *places, width), (v.strides[-1] * width, *v.strides)) for v in flat.views]
        self._multiply(scheduler, rows, flat._replace(views=by_group), groups)


class _MatrixProduct(_Multiplying):
    def __init__(self, node: Node, isa: Isa) -> None:
        x, weights = node.inputs[:2]
        self._is_transposed = isinstance(node.op, FullyConnected)
        matrix = None
        if weights.value is not None and weights.rank == 2:
            matrix = weights.value if self._is_transposed else weights.value.T
        elif weights.type.is_per_axis:
            raise Unlowerable("a batch of weights must have one scale")
        super().__init__(node, isa, matrix, x.shape[-1])

    def emit(self, scheduler: Scheduler, result: Expr, destination: View) -> None:
        *places, _ = shape = self.node.output.shape
        x = self._read_input(scheduler)
        rows = Rows(x.broadcast((*places, x.shape[-1])))
        flat = flatten(result, destination, shape)
        if self.sums.weights is not None:
            self._multiply(scheduler, rows, flat, 1)
            return
        matrices = self._arranged(scheduler)
        batch = matrices.restrided((*matrices.shape[:-2], 1), (*matrices.strides[:-2], 0))
        picks = batch.broadcast(tuple(places)).strides if places else ()
        self._multiply(
            scheduler, rows, flat, matrices.restrided((*places, *matrices.shape[-2:]), picks + matrices.strides[-2:])
        )

    def _arranged(self, scheduler: Scheduler) -> View:
        """Computed weights as dense [*batch, steps, columns * depth], with each column's `depth` weights together."""
        source = scheduler.view(self.node.inputs[1])
        source = source.transposed([1, 0]) if self._is_transposed else source
        *batch, length, columns = source.shape
        storage, depth = Storage(self.dot.weight), self.dot.depth
        if depth == 1 and source.storage == storage and source.strides[-2:] == (columns, 1):
            return source
        steps = count_of(length, depth)
        if steps * depth != length:
            source = _with_zero_rows(scheduler, source, storage, depth - 1)
        arranged = arena_view((*batch, steps, columns, depth), storage, "arranged weights")
        *outer, down, across = source.strides
        scheduler.copy(source.restrided(arranged.shape, (*outer, down * depth, across, down)), arranged)
        return arranged.restrided((*batch, steps, columns * depth), (*arranged.strides[:-2], 1))


def _with_zero_rows(scheduler: Scheduler, source: View, storage: Storage, count: int) -> View:
    *batch, length, columns = source.shape
    padded = arena_view((*batch, length + count, columns), storage, "padded weights")
    scheduler.copy(source, padded.part([0] * len(source.shape), source.shape))
    scheduler.store(constant(0, "i32"), padded.part([*[0] * len(batch), length], (*batch, count, columns)), "fill")
    return padded


LOWERINGS: dict[type, Any] = {FullyConnected: _MatrixProduct, MatMul: _MatrixProduct}
