"""Ulna runs trained .tflite and .onnx networks on machine code that it writes for the processor at hand.

The public surface is the names in `__all__` here, in `ulna.vision` and in `ulna.compat`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ulna.api import Context, Model, load
from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError
from ulna.importers.source import TensorInfo
from ulna.ir.limits import Limits
from ulna.ir.quantization import Quantization

if TYPE_CHECKING:
    from ulna.builder import Builder, Network, Tensor

__version__ = "0.1.0"

__all__ = [
    "Builder",
    "Context",
    "InputError",
    "Limits",
    "Model",
    "ModelError",
    "Network",
    "Quantization",
    "Tensor",
    "TensorInfo",
    "UlnaError",
    "UnsupportedError",
    "load",
]


def __getattr__(name: str) -> Any:
    """Imports the builder on first use, so that loading a file does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'ulna' has no attribute {name!r}")
    return getattr(importlib.import_module("ulna.builder"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
