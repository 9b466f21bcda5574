"""Gives the shared scheduler its OpenCL kernels."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.common.expressions import Expr, Flattened, flatten
from ulna.backends.common.schedule import Scheduler
from ulna.backends.common.views import View
from ulna.backends.opencl.device import Features
from ulna.backends.opencl.kernels.elementwise import elementwise
from ulna.backends.opencl.kernels.reduction import reduction
from ulna.backends.protocol import Segment
from ulna.ir.sizes import Size, product


class OpenClScheduler(Scheduler):
    """A call's `spec` is a `Kernel`, whose arguments name its buffers."""

    def __init__(self, segment: Segment, features: Features, fuses: bool) -> None:
        super().__init__(segment, fuses)
        self._features = features

    def store(self, result: Expr, destination: View, name: str) -> None:
        if (results := product(destination.shape)) != 0:
            flat = flatten(result, destination)
            self.call(elementwise(flat, self._features), [], name=name, results=results, cycles=0, moved=moved(flat))

    def reduce(
        self, flat: Flattened, axes: Sequence[int], is_whole: bool, stashed: Sequence[int], results: Size
    ) -> None:
        self.call(reduction(flat, axes, is_whole, self._features), [], results=results, cycles=0, moved=moved(flat))


def moved(flat: Flattened) -> Size:
    return sum(view.nbytes for view in flat.views)
