"""Functions of one small integer, as tables.

A quantized model often spells an activation in several operators, each of which rounds. If they all depend on one
8-bit tensor, their reference meaning on its 256 values is one table that keeps every rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulna.backends.common.expressions import Expr, clamp, load, value_range, weight_of
from ulna.backends.common.tasks import Computed, Pointwise
from ulna.backends.common.views import Storage, View, dtype_of
from ulna.ir.graph import Node, Tensor
from ulna.ir.op import evaluate_all

if TYPE_CHECKING:
    from ulna.backends.common.schedule import Scheduler

_LOOK_UP_WEIGHT = 18  # as `weight_of` counts, with the conversions around it


def look_up(
    scheduler: Scheduler, key: Hashable, make: Callable[[], NDArray], x: Tensor, value: Expr, output: Tensor
) -> Expr:
    """`value` is the expression of `x`, and `make` gives the stored output for each one it can be, lowest first."""
    first, last = value_range(x)

    def analyse() -> Any:
        """Most activations are just a clamp."""
        table = make().astype(np.int32) - Storage.declared(output.type).offset
        low, high = int(table[0]), int(table[-1])
        if np.array_equal(table, np.minimum(np.maximum(np.arange(first, last + 1), low), high)):
            return None if low == first else low, None if high == last else high
        storage = Storage(f"u{8 * output.dtype.itemsize}", -int(table.min()))
        stored = scheduler.constant((table + storage.offset).astype(dtype_of(storage.element)))
        return stored._replace(storage=storage).restrided((), ())

    found = scheduler.shared(key, analyse)
    return load(found, value - first) if isinstance(found, View) else clamp(value, *found)


class _Chain(NamedTuple):
    """The nodes, in order, that make a tensor of nothing but `root` and single numbers."""

    root: Tensor
    nodes: tuple[Node, ...]

    def table(self) -> NDArray:
        limits = np.iinfo(self.root.dtype)
        values = {self.root: np.arange(limits.min, limits.max + 1, dtype=self.root.dtype)}
        for node in self.nodes:
            arrays = [values[tensor] if tensor.value is None else tensor.value.reshape(1) for tensor in node.inputs]
            types = [tensor.type.with_shape(array.shape) for tensor, array in zip(node.inputs, arrays)]
            (values[node.output],) = evaluate_all(node.op, types, arrays)
        return values[self.nodes[-1].output]


class Tabulator:
    """Gives the expressions of one group's members in turn, with a table for each chain that costs more."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._chains: dict[Tensor, _Chain] = {}

    def expression(self, task: Computed) -> Expr:
        scheduler, output = self._scheduler, task.node.output
        spelled = task.expression(scheduler)
        if not isinstance(task, Pointwise) or not (chain := self._chain(task.node)):
            return spelled
        self._chains[output] = chain
        if len(chain.nodes) == 1 or not _is_byte(output):
            return spelled
        root = scheduler.expression(chain.root)
        if weight_of(spelled) - weight_of(root) <= _LOOK_UP_WEIGHT:
            return spelled
        return look_up(scheduler, output, chain.table, chain.root, root, output)

    def _chain(self, node: Node) -> _Chain | None:
        varying = [tensor for tensor in node.inputs if tensor.value is None or tensor.value.size != 1]
        chains = [self._chains.get(tensor) or _Chain(tensor, ()) for tensor in varying]
        if len({chain.root for chain in chains}) != 1 or not _is_byte(root := chains[0].root) or root.value is not None:
            return None
        return _Chain(root, (*dict.fromkeys(earlier for chain in chains for earlier in chain.nodes), node))


def _is_byte(tensor: Tensor) -> bool:
    return tensor.dtype in (np.int8, np.uint8)
