"""A graph as text, one node to a line."""

import dataclasses
import textwrap

from ulna.ir.graph import Graph, Tensor
from ulna.ir.op import Op


def format_graph(graph: Graph) -> str:
    numbers: dict[Tensor, int] = {}

    def use(tensor: Tensor) -> str:
        if tensor.value is None:
            return f"%{numbers.setdefault(tensor, len(numbers))}"
        return str(tensor.value.tolist()) if tensor.value.size <= 4 else f"{tensor.dtype}{list(tensor.shape)}"

    lines = [f"input {name!r} {use(tensor)}: {tensor.type}" for name, tensor in graph.inputs.items()]
    lines += [f"state {use(state.before)}: {state.before.type}" for state in graph.state]
    for node in graph.nodes:
        arguments = ", ".join([*map(use, node.inputs), *_attributes(node.op)])
        types = ", ".join(str(tensor.type) for tensor in node.outputs)
        lines.append(f"{', '.join(map(use, node.outputs))} = {type(node.op).__name__}({arguments}) -> {types}")
        lines += [textwrap.indent(format_graph(subgraph), "    ") for subgraph in node.op.subgraphs]
    lines += [f"keep {use(state.after)} as {use(state.before)}" for state in graph.state]
    lines += [f"output {name!r} {use(tensor)}" for name, tensor in graph.outputs.items()]
    return "\n".join(lines)


def _attributes(op: Op) -> list[str]:
    """The attributes that differ from their defaults. The output's encoding shows in its type."""
    values = {field.name: (getattr(op, field.name), field.default) for field in dataclasses.fields(op)}
    return [f"{name}={value!r}" for name, (value, default) in values.items() if name != "output" and value != default]
