"""Checks that a whole graph is well formed, for tests of what makes one. A load checks each node and patch instead."""

from ulna.errors import ModelError
from ulna.ir.graph import Graph, Tensor
from ulna.ir.op import check, infer_all
from ulna.ir.sizes import require_equal
from ulna.ir.types import TensorType


def verify(graph: Graph) -> None:
    """Raises `ModelError` unless each tensor is made once, before its use, with the type that `infer` gives."""
    defined = set(graph.sources)
    for node in graph.nodes:
        try:
            for tensor in node.inputs:
                _check_defined(tensor, defined)
            types = infer_all(node.op, node.input_types)
            check(len(types) == len(node.outputs), f"it has {len(node.outputs)} outputs, not {len(types)}")
            for tensor, inferred in zip(node.outputs, types):
                check(tensor not in defined and tensor.producer is node, f"{tensor} has another producer")
                check_same_type(tensor.type, inferred)
            for subgraph in node.op.subgraphs:
                verify(subgraph)
        except ModelError as error:
            raise ModelError(f"node {node}: {error}") from None
        defined.update(node.outputs)
    for tensor in graph.results:
        _check_defined(tensor, defined)
    for state in graph.state:
        check_same_type(state.before.type, state.after.type)


def check_same_type(expected: TensorType, found: TensorType) -> None:
    if expected.rank != found.rank or not expected.same_elements(found):
        raise ModelError(f"expected {expected}, but found {found}")
    if expected.shape != found.shape:
        for left, right in zip(expected.shape, found.shape):
            require_equal(left, right, f"the sizes of {expected} and {found}")


def _check_defined(tensor: Tensor, defined: set[Tensor]) -> None:
    if tensor.value is None:
        if tensor not in defined:
            raise ModelError(f"tensor {tensor} is read before it is written")
    elif tensor.value.shape != tensor.shape or tensor.value.dtype != tensor.dtype:
        raise ModelError(f"constant {tensor} holds {tensor.value.dtype}{list(tensor.value.shape)}")
