"""Lays out constant weights in the order in which a tiled kernel reads them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ulna.backends.common.views import Buffer, Storage, View, dtype_of


def constant_view(shape: tuple[int, ...], storage: Storage, content: Callable[[], NDArray]) -> View:
    """The content is made only when the segment is compiled, and is not kept."""
    dtype = dtype_of(storage.element)
    buffer = Buffer("constant", math.prod(shape) * dtype.itemsize, content=lambda sizes: content().astype(dtype))
    return View.dense(buffer, storage, shape)


def packed(
    shape: tuple[int, ...], storage: Storage, weights: Callable[[], NDArray], groups: int, lanes: int, depth: int = 1
) -> View:
    """From [outputs, taps, run] to [blocks, steps, lanes * depth], where a step takes `depth` weights of each lane."""
    outputs, taps, run = shape
    width, steps = outputs // groups, taps * math.ceil(run / depth)
    starts = [group * width + min(first, width - lanes) for group in range(groups) for first in range(0, width, lanes)]

    def content() -> NDArray:
        whole = np.pad(weights().reshape(shape), [(0, 0), (0, 0), (0, -run % depth)]).reshape(outputs, steps, depth)
        return whole[np.add.outer(starts, np.arange(lanes))].transpose(0, 2, 1, 3)

    return constant_view((len(starts), steps, lanes * depth), storage, content)
