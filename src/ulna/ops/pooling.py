"""Pooling over [batch, *space, channels]."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ulna.ir.op import Op, Types, check
from ulna.ir.quantization import Encoding, centred, scales_of
from ulna.ir.sizes import Shape, Size, fixed
from ulna.ir.types import TensorType, encoded
from ulna.ops.elementwise import check_encoding
from ulna.ops.window import Window


def _pooled_shape(window: Window, x: TensorType) -> Shape:
    check(x.rank >= 3 and not x.is_per_axis, "{} cannot be pooled", x)
    return (x.shape[0], *window.output_space(x.shape[1:-1]), x.shape[-1])


def lowest(dtype: np.dtype) -> float:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


@dataclass(frozen=True)
class MaxPool(Op):
    """The largest value in each window. Padding holds the type's lowest value."""

    window: Window

    def infer(self, x: TensorType) -> TensorType:
        check(x.dtype.kind in "fiu", "{} cannot be pooled", x)
        return x.with_shape(_pooled_shape(self.window, x))

    def evaluate(self, types: Types, x: NDArray) -> NDArray:
        return functools.reduce(np.maximum, (seen for _, seen in self.window.taps(x, lowest(x.dtype))))


@dataclass(frozen=True)
class AveragePool(Op):
    """The mean of each window. Padding is left out of the count, except for the widths in `counted_padding`.

    A quantized result is `float32(sum) * (input_scale / scale) / count`, summed less the zero point.
    """

    window: Window
    counted_padding: tuple[tuple[Size, Size], ...] = ()
    output: Encoding | None = None

    def infer(self, x: TensorType) -> TensorType:
        check(x.is_float or x.quantization, "{} cannot be averaged", x)
        check(len(self.counted_padding) in (0, x.rank - 2), "the counted padding does not fit the window")
        check_encoding(self.output, x)
        return encoded(_pooled_shape(self.window, x), self.output, x.dtype)

    def counts(self, space: tuple[int, ...]) -> NDArray[np.float32]:
        """What each window's sum is divided by, shaped [1, *output space, 1]."""
        counted = [fixed(pair) for pair in self.counted_padding] or [(0, 0)] * len(space)
        ones = np.ones([1, *(size + sum(pair) for size, pair in zip(space, counted)), 1], np.float32)
        rest = tuple((before - low, after - high) for (before, after), (low, high) in zip(self.window.padding, counted))
        return np.maximum(sum(seen for _, seen in replace(self.window, padding=rest).taps(ones, 0)), 1)

    def evaluate(self, types: Types, x: NDArray) -> NDArray:
        quantization = types[0].quantization
        values = centred(x, quantization) if quantization else x.astype(np.promote_types(x.dtype, np.float32))
        sums = functools.reduce(np.add, (seen for _, seen in self.window.taps(values, 0)))
        counts = self.counts(x.shape[1:-1])
        if quantization and self.output:
            return self.output.store(sums.astype(np.float32) * (scales_of(quantization) / self.output.scale) / counts)
        return (sums / counts).astype(x.dtype)
