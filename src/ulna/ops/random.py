"""Random numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from ulna.ir.op import Op, Types, check
from ulna.ir.sizes import Shape, fixed, require_at_least
from ulna.ir.types import TensorType


class RandomStream:
    """Where one node's draws come from. With a seed, its sequence of draws is the same after every load."""

    def __init__(self, seed: int | None, position: int = 0) -> None:
        """`position` tells apart the streams of one model, which share a seed."""
        self._entropy = None if seed is None else [seed % 2**64, position]
        self._generator: np.random.Generator | None = None

    @property
    def generator(self) -> np.random.Generator:
        if self._generator is None:
            self._generator = np.random.default_rng(self._entropy)
        return self._generator


@dataclass(frozen=True)
class Random(Op):
    """New draws on every run: uniform in [0, 1), or normal with mean 0 and variance 1."""

    distribution: Literal["uniform", "normal"]
    shape: Shape
    dtype: np.dtype
    stream: RandomStream

    is_pure: ClassVar[bool] = False

    @property
    def title(self) -> str:
        return f"random_{self.distribution}"

    def infer(self) -> TensorType:
        check(self.dtype in (np.float32, np.float64), "random numbers are float32 or float64, not {}", self.dtype)
        return TensorType([require_at_least(size, 0, "a size") for size in self.shape], self.dtype)

    def evaluate(self, types: Types) -> NDArray:
        generator = self.stream.generator
        draw = generator.random if self.distribution == "uniform" else generator.standard_normal
        return draw(fixed(self.shape), self.dtype)
