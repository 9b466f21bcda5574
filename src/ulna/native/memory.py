"""Arrays that native code can rely on."""

from __future__ import annotations

from ctypes import addressof, c_char

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ulna.codegen.values import CACHE_LINE


def address_of(array: NDArray) -> int:
    if array.flags.carray and array.size:  # This way is several times as quick, but needs a writable byte.
        return addressof(c_char.from_buffer(array.data))
    return array.__array_interface__["data"][0]


def aligned_zeros(count: int, dtype: DTypeLike = np.uint8, alignment: int = CACHE_LINE) -> NDArray:
    size = count * np.dtype(dtype).itemsize
    block = np.zeros(size + alignment, np.uint8)
    start = -address_of(block) % alignment
    return block[start : start + size].view(dtype)


def aligned(array: NDArray) -> NDArray:
    """The elements in row-major order from the start of a cache line. It copies only if it must."""
    if array.flags.c_contiguous and address_of(array) % CACHE_LINE == 0:
        return array
    copy = aligned_zeros(array.size, array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
