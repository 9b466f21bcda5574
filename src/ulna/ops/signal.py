"""Fourier transforms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ulna.ir.op import Op, Types, check
from ulna.ir.sizes import Size, require_at_least
from ulna.ir.types import TensorType


@dataclass(frozen=True)
class Fft(Op):
    """The discrete Fourier transform of a signal of `length` along one axis. The input is cut or padded to fit.

    The input is real or complex, and the result is complex. `one_sided` keeps just the `length // 2 + 1` bins that a
    real signal needs. Its inverse takes such bins and gives the real signal. An inverse divides by `length`.
    """

    axis: int
    length: Size
    inverse: bool = False
    one_sided: bool = False

    def infer(self, x: TensorType) -> TensorType:
        check(0 <= self.axis < x.rank, "axis {} is out of range for rank {}", self.axis, x.rank)
        check(x.dtype.kind in "fc", "a Fourier transform takes real or complex values, not {}", x.dtype)
        check(x.is_float or self.inverse or not self.one_sided, "a one-sided transform takes real values")
        require_at_least(self.length, 1, "the length of a Fourier transform")
        shape, dtype = list(x.shape), np.result_type(x.dtype, np.complex64)
        shape[self.axis] = self.length // 2 + 1 if self.one_sided and not self.inverse else self.length
        return TensorType(shape, np.finfo(dtype).dtype if self.one_sided and self.inverse else dtype)

    def evaluate(self, types: Types, x: NDArray) -> NDArray:
        result = self.infer(*types)
        if not x.size:
            return np.zeros(tuple(map(int, result.shape)), result.dtype)
        transform = getattr(np.fft, "i" * self.inverse + "r" * self.one_sided + "fft")
        return transform(x, int(self.length), self.axis).astype(result.dtype, copy=False)
