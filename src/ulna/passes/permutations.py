"""How transposes compose with one another and with reshapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ulna.ir.sizes import Shape, Size, exact_quotient, is_fixed

Permutation: TypeAlias = tuple[int, ...]


def inverse(permutation: Sequence[int]) -> Permutation:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def permuted(values: Sequence, permutation: Sequence[int]) -> tuple:
    return tuple(values[axis] for axis in permutation)


def keeps_order(shape: Shape, permutation: Sequence[int]) -> bool:
    """Whether a transpose moves only axes of size 1, which leaves the elements where they are."""
    moved = [axis for axis in permutation if shape[axis] != 1]
    return moved == sorted(moved)


class Swap(NamedTuple):
    """A transpose by `before`, a reshape to `shape` and a transpose by `after`. `before` is None if not needed."""

    before: Permutation | None
    shape: Shape
    after: Permutation


def reshape_first(shape: Shape, permutation: Permutation, target: Shape) -> Swap | None:
    """Respells a transpose of `shape` and a reshape to `target`, so that the transpose comes last.

    That is possible when the axes that the reshape merges are neighbours in `shape`. If they are neighbours in
    another order, as in a channel shuffle, they are first put in order among themselves.
    """
    groups = _matching_runs(permuted(shape, permutation), target)
    if groups is None:
        return None
    groups = sorted(([permutation[axis] for axis in old], new) for old, new in groups)
    wide = [axis for axis, size in enumerate(shape) if size != 1]
    if [axis for old, _ in groups for axis in sorted(old)] != wide:
        return None
    old_axes = [axis for old, _ in groups for axis in old]
    before = None if old_axes == wide else _around_ones(shape, old_axes)
    order = _around_ones(target, [axis for _, new in groups for axis in new])
    return Swap(before, permuted(target, order), inverse(order))


def _around_ones(shape: Shape, wide_axes: Sequence[int]) -> Permutation:
    """Leaves the axes of size 1 in their places, and fills the others in the given order."""
    remaining = iter(wide_axes)
    return tuple(axis if size == 1 else next(remaining) for axis, size in enumerate(shape))


def _matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Pairs the shortest runs of axes that hold the same elements in two shapes. Axes of size 1 are left out."""
    if 0 in old:
        return None
    shapes = (old, new)
    waiting = [[axis for axis in reversed(range(len(shape))) if shape[axis] != 1] for shape in shapes]
    groups = []
    while waiting[0] or waiting[1]:
        runs: tuple[list[int], list[int]] = ([], [])
        counts: list[Size] = [1, 1]
        while not runs[0] or counts[0] != counts[1]:
            is_old_shorter = counts[0] <= counts[1] if is_fixed(counts) else exact_quotient(*counts[::-1]) is not None
            side = 0 if is_old_shorter else 1
            if not waiting[side]:
                return None
            runs[side].append(waiting[side].pop())
            counts[side] *= shapes[side][runs[side][-1]]
        groups.append(runs)
    return groups
