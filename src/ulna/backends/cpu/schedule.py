"""The scheduler's elementwise, reduction and border calls, as kernels for a processor."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.common.expressions import Expr, Flattened, computed_as, flatten
from ulna.backends.common.schedule import KernelCall, Schedule, Scheduler
from ulna.backends.common.views import View, Widths
from ulna.backends.cpu.tiling import elementwise_spec, reduction_spec
from ulna.backends.protocol import Segment
from ulna.codegen.isa import Isa
from ulna.codegen.kernel import Scalar, Spec
from ulna.codegen.kernels.border import Border
from ulna.ir.sizes import Size, product

__all__ = ["KernelCall", "Schedule", "make_schedule"]


def make_schedule(segment: Segment, isa: Isa, fuses: bool) -> Schedule:
    return _CpuScheduler(segment, isa, fuses).run()


class _CpuScheduler(Scheduler):
    def __init__(self, segment: Segment, isa: Isa, fuses: bool) -> None:
        super().__init__(segment, fuses)
        self._isa = isa

    def store(self, result: Expr, destination: View, name: str) -> None:
        flat = flatten(result, destination)
        self._call_formula(elementwise_spec(flat, self._isa), flat, product(destination.shape), name)

    def reduce(
        self, flat: Flattened, axes: Sequence[int], is_whole: bool, stashed: Sequence[int], results: Size
    ) -> None:
        self._call_formula(reduction_spec(flat, axes, is_whole, stashed, self._isa), flat, results)

    def _call_formula(self, spec: Spec, flat: Flattened, results: Size, name: str = "") -> None:
        cycles = product(flat.views[-1].shape) * flat.weight // (3 * self._isa.lanes)
        moved = sum(view.nbytes for view in flat.views)
        self.call(spec, flat.buffers, name=name, results=results, cycles=cycles, moved=moved)

    def fill_border(self, view: View, widths: Widths, fill: float) -> None:
        element, offset = view.storage
        spec = Border(element, view.shape, widths, Scalar(fill + offset, computed_as(element)))
        filled = view.grown(widths).nbytes - view.nbytes
        self.call(spec, [(view.buffer, 0)], name="border", results=filled, cycles=0, moved=filled)
