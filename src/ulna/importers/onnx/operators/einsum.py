"""Einsum, as transposes, sums and batched matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ulna.importers.onnx.call import Call
from ulna.importers.onnx.operators.products import multiply_matrices
from ulna.importers.onnx.table import translates
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.sizes import Size, product, require_equal
from ulna.ops.compose import broadcast, cast, reduce, reshape, slice_axis, transpose
from ulna.ops.elementwise import broadcast_shapes

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. The axes of an ellipsis are ".1", ".2" and so on, from the last."""

    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Size]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, call: Call, labels: Sequence[str]) -> Tensor:
        return transpose(call.emit, self.tensor, map(self.labels.index, labels))


def _labels(term: str, rank: int | None = None, spread: int = 0) -> list[str]:
    """An ellipsis takes what is left of `rank`, or else `spread` axes."""
    match = _TERM.fullmatch(term)
    check(match, "{!r} is not a term of an equation", term)
    assert match
    before, dots, after = match.groups()
    spread = spread if rank is None else rank - len(before + after)
    labels = [*before, *(f".{index}" for index in range(spread if dots else 0, 0, -1)), *after]
    check(rank in (None, len(labels)), "the term {!r} does not fit rank {}", term, rank)
    return labels


@translates("Einsum")
def einsum(call: Call, first: Tensor, *rest: Tensor) -> Tensor:
    sources, arrow, target = call.text("equation").replace(" ", "").partition("->")
    terms = sources.split(",")
    check(
        all(rest) and len(terms) == 1 + len(rest), "the equation has {} terms for {} inputs", len(terms), 1 + len(rest)
    )
    operands = [_diagonals(call, _Labelled(x, _labels(term, x.rank))) for x, term in zip((first, *rest), terms)]
    known = {label for operand in operands for label in operand.labels}
    if not arrow:
        target = "..." + "".join(
            sorted(letter for letter in sources if letter.isalpha() and sources.count(letter) == 1)
        )
    wanted = _labels(target, spread=sum(label.startswith(".") for label in known))
    check(len(known.intersection(wanted)) == len(wanted), "the result {!r} has a new or a repeated label", target)
    total = operands.pop(0)
    while operands:
        other = operands.pop(0)
        total = _contract(call, total, other, set(wanted).union(*(operand.labels for operand in operands)))
    return _summed(call, total, wanted).ordered(call, wanted)


def _diagonals(call: Call, x: _Labelled) -> _Labelled:
    """Where a label repeats, keeps the elements whose two coordinates are equal."""
    while repeated := [label for label in x.labels if x.labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(x.labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.tensor.rank) if axis not in pair]
        squares = transpose(call.emit, x.tensor, others + pair)
        side = int(require_equal(squares.shape[-1], squares.shape[-2], "the sizes of the axes called {}", repeated[0]))
        flat = reshape(call.emit, squares, (*squares.shape[:-2], side * side))
        x = _Labelled(slice_axis(call.emit, flat, -1, 0, side, side + 1), [x.labels[i] for i in (*others, pair[0])])
    return x


def _summed(call: Call, x: _Labelled, kept: Collection[str]) -> _Labelled:
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    tensor = reduce(call.emit, x.tensor, "sum", axes, False) if axes else x.tensor
    return _Labelled(tensor, [label for label in x.labels if label in kept])


def _contract(call: Call, a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    """Multiplies two operands, and sums over the labels that nothing else needs."""
    emit = call.emit
    a, b = _summed(call, a, needed.union(b.labels)), _summed(call, b, needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in x.labels if label not in batch + inner] for x in (a, b))
    depth = broadcast_shapes(tuple(a.sizes(inner)), tuple(b.sizes(inner)))
    left = broadcast(emit, a.ordered(call, batch + rows + inner), (*a.sizes(batch + rows), *depth))
    right = broadcast(emit, b.ordered(call, batch + inner + columns), (*b.sizes(batch), *depth, *b.sizes(columns)))
    left = reshape(emit, left, (*a.sizes(batch), product(a.sizes(rows)), product(depth)))
    right = reshape(emit, right, (*b.sizes(batch), product(depth), product(b.sizes(columns))))
    y = cast(emit, multiply_matrices(call, left, right) if inner else call.multiply(left, right), left.dtype)
    return _Labelled(reshape(emit, y, (*y.shape[:-2], *a.sizes(rows), *b.sizes(columns))), batch + rows + columns)
