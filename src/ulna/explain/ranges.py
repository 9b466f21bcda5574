"""Finds quantized tensors whose range fits their values badly."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ulna.ir.quantization import Quantization, dequantize

_CLIPPING_SHARE = 0.01
_BARELY_USED_SHARE = 1 / 8
_ACTIVATION_BOUNDS = (-1, 0, 1, 6)
_FEWEST_VALUES = 32  # Fewer say little about a range.


@dataclass
class RangeUse:
    """How the values seen so far lie in a tensor's range of integers."""

    name: str
    count: int = 0
    clipped: int = 0
    lowest: int = 2**63
    highest: int = -(2**63)
    levels: int = 0

    def add(self, values: NDArray, quantization: Quantization) -> None:
        """An end of the range where ReLU or its kin cut anyway does not count as clipping."""
        if not values.size:
            return
        limits = np.iinfo(values.dtype)
        self.count, self.levels = self.count + values.size, limits.max - limits.min + 1
        self.lowest, self.highest = min(self.lowest, int(values.min())), max(self.highest, int(values.max()))
        for end in (limits.min, limits.max):
            real = float(dequantize(np.array(end), quantization))
            if not np.isclose(real, _ACTIVATION_BOUNDS, rtol=0.001, atol=1.01 * np.max(quantization.scale)).any():
                self.clipped += int(np.count_nonzero(values == end))

    @property
    def clipped_share(self) -> float:
        return self.clipped / max(self.count, 1)

    @property
    def used_share(self) -> float:
        return (self.highest - self.lowest + 1) / self.levels if self.count else 0

    @property
    def problem(self) -> str | None:
        if self.count < _FEWEST_VALUES:
            return None
        if self.clipped_share >= _CLIPPING_SHARE:
            return "clips"
        return "barely used" if self.used_share < _BARELY_USED_SHARE else None
