"""The interface of `ai_edge_litert.interpreter` and `tflite_runtime.interpreter`."""

from typing import Any

from ulna.compat.litert._delegate import Delegate, load_delegate
from ulna.compat.litert._interpreter import Interpreter, OpResolverType, SignatureRunner

__all__ = ["Delegate", "Interpreter", "InterpreterWithCustomOps", "OpResolverType", "SignatureRunner", "load_delegate"]


class InterpreterWithCustomOps(Interpreter):
    """An `Interpreter`, as long as there is nothing to register."""

    def __init__(self, custom_op_registerers: Any = None, **options: Any) -> None:
        if custom_op_registerers:
            raise ValueError("Ulna cannot load native operators; give Python functions to ulna.load(custom_ops=...)")
        super().__init__(**options)
