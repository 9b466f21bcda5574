"""`Interpreter` and its signature runners."""

from __future__ import annotations

import enum
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulna.compat._shared import raising
from ulna.compat.litert._delegate import Delegate
from ulna.compat.litert._details import node_details
from ulna.compat.litert._graph import IndexedGraph, shape_from
from ulna.importers.files import open_model, read_model
from ulna.importers.tflite import TfliteSource
from ulna.importers.tflite.state import resources_assigned_by, resources_of

Details = dict[str, Any]


class OpResolverType(enum.Enum):
    """`BUILTIN_REF` chooses the reference backend, and the others the default backends."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class _Loan:
    """The base of an array that `Interpreter.tensor` gave out. It lives as long as any view of that array does."""

    def __init__(self, array: NDArray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


class Interpreter:
    """Runs a TFLite model through tensors that go by their index in the file. `allocate_tensors` compiles it.

    The `experimental_` switches that come last only tune LiteRT's own delegates, and have no effect.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        self._load_options = _load_options(num_threads, experimental_op_resolver_type, experimental_delegates or ())
        self._source = _open(model_path, model_content)
        self._keeps_all = experimental_preserve_all_tensors
        self._graphs: dict[int, IndexedGraph] = {}
        self._started: set[int] = set()
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self._main = self._graph(0)

    def _graph(self, index: int) -> IndexedGraph:
        if index not in self._graphs:
            if not 0 <= index < self.num_subgraphs():
                raise ValueError(f"subgraph_index is out of range: {index}, with {self.num_subgraphs()} subgraphs")
            with raising(ValueError):
                self._graphs[index] = IndexedGraph(self._source.of_subgraph(index), self._load_options, self._keeps_all)
        return self._graphs[index]

    def num_subgraphs(self) -> int:
        return len(self._source.model.subgraphs)

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.subgraph.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.subgraph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        graph = self._graph(subgraph_index)
        return [graph.details(tensor.index) for tensor in graph.subgraph.tensors]

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        return self._graph(subgraph_index).details(tensor_index)

    def _get_ops_details(self) -> list[Details]:
        return [node_details(self._main.subgraph, number) for number in range(len(self._main.subgraph.operators))]

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        self._check_no_loans()
        self._main.resize(operator.index(input_index), shape_from(tensor_size), strict)

    def allocate_tensors(self) -> None:
        self._check_no_loans()
        self._main.allocate()

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copies a value into an input."""
        self._main.set(operator.index(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> NDArray:
        """A copy of a tensor's value."""
        return self._graph(subgraph_index).value(operator.index(tensor_index)).copy()

    def tensor(self, tensor_index: int) -> Callable[[], NDArray]:
        """A function that gives a view of the tensor. No view may be held during `invoke` or `allocate_tensors`."""

        def view() -> NDArray:
            loan = _Loan(self._main.lend(operator.index(tensor_index)))
            self._loans.add(loan)
            return np.asarray(loan)

        return view

    def invoke(self) -> None:
        """Runs the model from the state that the last call left."""
        self._check_no_loans()
        self._invoke(self._main)

    def reset_all_variables(self) -> None:
        self._main.reset_variable_tensors()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._get_full_signature_list()
        return {key: {side: list(names) for side, names in sides.items()} for key, sides in signatures.items()}

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(sorted(entry.inputs.items())), "outputs": dict(sorted(entry.outputs.items()))}
            for key, entry in self._source.model.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._source.model.signatures)
        if signature_key is None and len(keys) != 1:
            raise ValueError(f"signature_key is None, which needs exactly one signature, but the model has {keys}")
        return SignatureRunner(self, keys[0] if signature_key is None else signature_key)

    def _check_no_loans(self) -> None:
        if self._loans:
            raise RuntimeError(
                "There is at least 1 reference to internal data in the interpreter, which would go stale. "
                "Keep the function that tensor() returns instead of its array, or use get_tensor() for a copy."
            )

    def _invoke(self, graph: IndexedGraph) -> None:
        if graph.subgraph.index not in self._started:
            self._check_no_shared_state(graph)
            self._started.add(graph.subgraph.index)
        graph.invoke()

    def _check_no_shared_state(self, graph: IndexedGraph) -> None:
        """Each signature has its own state here, so one would miss what another writes."""
        model = self._source.model
        for index in self._started:
            pair = graph.subgraph, model.subgraphs[index]
            common = resources_of(model, pair[0]) & resources_of(model, pair[1])
            for assigned in (resources_assigned_by(model, subgraph) for subgraph in pair):
                if shared := common if assigned is None else common & assigned:
                    raise RuntimeError(
                        f"signatures that share changing variables ({', '.join(sorted(shared))}) are not implemented; "
                        "use one signature for each Interpreter, or ulna.load(signature=...) with a context"
                    )


class SignatureRunner:
    """Calls one signature with arrays by name. Make one with `Interpreter.get_signature_runner`."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        signatures = interpreter._get_full_signature_list()
        if signature_key not in signatures:
            raise ValueError(f"Invalid signature_key provided: {signature_key!r}. The model has {list(signatures)}")
        self._interpreter = interpreter
        self._graph = interpreter._graph(interpreter._source.model.signatures[signature_key].subgraph.index)
        self._inputs, self._outputs = signatures[signature_key]["inputs"], signatures[signature_key]["outputs"]

    def __call__(self, /, **arrays: NDArray) -> dict[str, NDArray]:
        if arrays.keys() != self._inputs.keys():
            raise ValueError(f"Invalid inputs for the signature: expected {list(self._inputs)}, got {list(arrays)}")
        for name, array in arrays.items():
            self._graph.resize(self._inputs[name], np.shape(array), strict=False)
        self._graph.allocate()
        for name, array in arrays.items():
            self._graph.set(self._inputs[name], array)
        self._interpreter._invoke(self._graph)
        return {name: self._graph.value(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._graph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._graph.details(index) for name, index in self._outputs.items()}


def _open(path: str | os.PathLike[str] | None, content: bytes | None) -> TfliteSource:
    if path and content:
        raise ValueError("Can't both provide `model_path` and `model_content`")
    if not (model := path or content):
        raise ValueError("`model_path` or `model_content` must be specified.")
    with raising(ValueError):
        source = open_model(read_model(model))
    if not isinstance(source, TfliteSource):
        raise ValueError("the model is an ONNX file; run it with ulna.load or ulna.compat.onnxruntime")
    return source


def _load_options(threads: int | None, resolver: OpResolverType, delegates: Sequence[Delegate]) -> dict[str, Any]:
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise ValueError(f"num_threads should be an int of at least 1, not {threads!r}")
    if not isinstance(resolver, OpResolverType):
        raise ValueError(f"Unrecognized op resolver type: {resolver!r}")
    options: dict[str, Any] = {"threads": threads}
    if resolver is OpResolverType.BUILTIN_REF:
        options["backends"] = ["reference"]
    for delegate in reversed(delegates):
        if not isinstance(delegate, Delegate):
            raise ValueError(f"a delegate must come from this module's load_delegate, not {delegate!r}")
        options |= delegate._load_options
    return options
