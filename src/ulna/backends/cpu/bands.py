"""Makes one call of several, which then run band by band."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ulna.backends.common.schedule import KernelCall
from ulna.backends.common.views import Buffer
from ulna.codegen.blocks import count_lanes
from ulna.codegen.kernels.bands import Banded, Operand, Part
from ulna.codegen.values import CACHE_LINE
from ulna.ir.sizes import Shape, Size, bounds


class BandCall(NamedTuple):
    """A call for the first band, and how far each of its buffers moves along each axis of the grid, in bytes."""

    call: KernelCall
    strides: Mapping[Buffer, Shape]
    spans_grid: bool = False
    streams: Container[Buffer] = ()


def banded(
    parts: Sequence[BandCall], windows: Sequence[Buffer], grid: Shape, rows: int
) -> tuple[Banded, list[tuple[Buffer, Size]]]:
    """The spec and its buffers. `windows` hold one band, and so move into each thread's scratch."""
    starts, window_bytes = {}, 0
    for window in windows:
        starts[window] = window_bytes
        window_bytes += count_lanes(int(window.nbytes), CACHE_LINE)

    def operand(part: BandCall, buffer: Buffer, offset: Size) -> Operand:
        window = starts[buffer] + int(offset) if buffer in starts else None
        return Operand(part.strides.get(buffer, (0,) * len(grid)), window, buffer in part.streams)

    specs = [Part(p.call.spec, tuple(operand(p, *each) for each in p.call.buffers), p.spans_grid) for p in parts]
    buffers = [(buffer, offset) for part in parts for buffer, offset in part.call.buffers if buffer not in starts]
    busiest = max(range(len(parts)), key=lambda index: bounds(parts[index].call.cycles)[0])
    return Banded(grid, rows, tuple(specs), window_bytes, busiest), buffers
