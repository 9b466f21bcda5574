"""The graph: nodes in the order in which they run, joined by tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ulna.ir.budget import Budget
from ulna.ir.op import Op
from ulna.ir.quantization import Quantization
from ulna.ir.sizes import Shape, SizeSpace
from ulna.ir.types import TensorType


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A graph input, a constant (which has a `value`) or a node's output (which has a `producer`)."""

    type: TensorType
    name: str = ""
    value: NDArray | None = None
    producer: Node | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    def __repr__(self) -> str:
        return f"{self.name!r}: {self.type}"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of an operator. `origins` names the nodes of the model's file that it stands for."""

    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    origins: tuple[str, ...] = ()

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def input_types(self) -> list[TensorType]:
        return [tensor.type for tensor in self.inputs]

    def __repr__(self) -> str:
        return f"{self.op.title} {self.origins[0]!r}" if self.origins else self.op.title


@dataclass(eq=False)
class State:
    """A value that a context keeps: what one run leaves in `after`, the next finds in `before`."""

    before: Tensor
    after: Tensor
    initial: NDArray


@dataclass(eq=False, repr=False)
class Graph:
    """A network. A subgraph is closed: all that it reads from outside comes through its inputs."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    state: list[State] = field(default_factory=list)
    space: SizeSpace = field(default_factory=SizeSpace)
    budget: Budget | None = None

    @property
    def sources(self) -> list[Tensor]:
        """What a run is given: the inputs, then the state."""
        return [*self.inputs.values(), *(state.before for state in self.state)]

    @property
    def results(self) -> list[Tensor]:
        """What a run yields: the outputs, then the state."""
        return [*self.outputs.values(), *(state.after for state in self.state)]

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.op.subgraphs:
                yield from subgraph.walk()

    def remove_dead_nodes(self) -> None:
        live = set(self.results)
        kept = []
        for node in reversed(self.nodes):
            if node.op.measured or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
        self.nodes = kept[::-1]

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"
