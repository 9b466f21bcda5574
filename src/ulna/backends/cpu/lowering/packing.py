"""Lays weights out in the order in which a kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ulna.native.memory import aligned_zeros


def pack_panels(steps: NDArray, first_values: NDArray, lanes: Sequence[int], width: int) -> NDArray:
    """Packs `steps`, which is [columns, steps, depth], into panels of `width` lanes.

    `lanes` gives the column for each lane of each panel, with a number past the last column for padding. A panel
    is its lanes' first values, and then for each step each lane's `depth` weights.
    """
    columns, count, depth = steps.shape
    sources = np.asarray(lanes).reshape(-1, width)
    head = width * first_values.itemsize
    packed = aligned_zeros(len(sources) * (head + count * width * depth * steps.itemsize)).reshape(len(sources), -1)
    # A step's weights move as one wide integer, which NumPy transposes several times as fast.
    unit = f"u{depth * steps.itemsize}"
    rows, bodies = np.ascontiguousarray(steps).view(unit)[..., 0], packed[:, head:].view(unit)
    for panel, source in enumerate(sources):
        used = source < columns
        chosen = slice(None) if used.all() else used
        packed[panel, :head].view(first_values.dtype)[chosen] = first_values[source[chosen]]
        bodies[panel].reshape(count, width)[:, chosen] = rows[source[chosen]].T
    return packed.ravel()


def whole_steps(weights: NDArray, run: int, depth: int) -> NDArray:
    """From [columns, taps * run] to [columns, steps, depth], with each run padded by zeros to whole steps."""
    runs = weights.reshape(len(weights), -1, run)
    if run % depth:
        runs = np.pad(runs, [(0, 0), (0, 0), (0, -run % depth)])
    return runs.reshape(len(weights), -1, depth)
