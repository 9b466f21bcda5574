"""Other engines' Python interfaces on top of Ulna: `litert`, `onnxruntime` and `pyarmnn`.

Import one of these faces in place of its engine, or call `install` where the import sits inside a dependency.
Modules whose names start with an underscore are private.
"""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType

__all__ = ["install"]

_FACES = {
    "pyarmnn": "pyarmnn",
    "tflite_runtime.interpreter": "litert",
    "ai_edge_litert.interpreter": "litert",
    "onnxruntime": "onnxruntime",
}


def install() -> None:
    """Makes `pyarmnn`, `tflite_runtime.interpreter`, `ai_edge_litert.interpreter` and `onnxruntime` import as faces.

    It lasts for this process, and must come before the imports that it is meant for.
    """
    for name, target in _FACES.items():
        face = importlib.import_module(f"{__name__}.{target}")
        if sys.modules.get(name) not in (None, face):
            warnings.warn(
                f"{name} was imported before install(), so code that holds it keeps that engine", stacklevel=2
            )
        _register(name, face)
    errors = importlib.import_module(f"{__name__}.onnxruntime._errors")
    _register("onnxruntime.capi.onnxruntime_pybind11_state", errors)


def _register(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        if sys.modules.get(parent) is None:
            _register(parent, _empty_package(parent))
        setattr(sys.modules[parent], child, module)


def _empty_package(name: str) -> ModuleType:
    """Where the real package is installed, its other modules, such as LiteRT's schema, stay importable."""
    spec = ModuleSpec(name, None, is_package=True)
    if "." not in name and (real := PathFinder.find_spec(name)):
        spec.submodule_search_locations = real.submodule_search_locations
    return module_from_spec(spec)
