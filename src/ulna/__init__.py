"""Ulna runs trained .tflite and .onnx networks on machine code that it writes for the processor at hand.

The public surface is the names in `__all__` here, in `ulna.vision` and in `ulna.compat`.
"""

from ulna.api import Context, Model, load
from ulna.builder import Builder, Network, Tensor
from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError
from ulna.importers.source import TensorInfo
from ulna.ir.limits import Limits
from ulna.ir.quantization import Quantization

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
