"""Loading and running a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from numpy.typing import NDArray

from ulna.backends.protocol import Settings
from ulna.errors import InputError, ModelError
from ulna.importers.files import open_model, read_model
from ulna.importers.source import Request, Source, TensorInfo
from ulna.ir.graph import Tensor
from ulna.ir.limits import Limits
from ulna.native.cores import usable_cores
from ulna.runtime.inputs import input_arrays
from ulna.runtime.placement import open_backends
from ulna.runtime.prepare import Recipe
from ulna.runtime.variants import Variants


def load(
    model: str | os.PathLike[str] | bytes | Source,
    *,
    backends: Sequence[str] = ("cpu", "reference"),
    threads: int | None = None,
    rounding: Literal["even", "away"] = "even",
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    optimize: bool = True,
    seed: int | None = None,
    limits: Limits | None = None,
    progress: Callable[[int, int], None] | None = None,
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    extra_outputs: Sequence[str] = (),
    device: str | int | None = None,
    half_precision: bool = False,
) -> Model:
    """Reads a TFLite or ONNX model, and compiles it for this processor.

    Args:
        model: A path, the file's bytes, `hf://owner/repo/file`, or a graph from the builder.
        backends: Each node goes to the first of these that accepts it.
        threads: Threads for one run. None uses the cores that affinity and the container's quota allow.
        rounding: Where the ties of quantized results go: to even like LiteRT, or away from zero like Arm NN.
        shapes: Fixes the shapes of inputs, by name. It may also change a fixed size where the graph allows it.
        signature: Which of a TFLite model's signatures to run. The default is the first.
        optimize: False turns the rewrites and fusions off.
        seed: Makes random operators repeatable.
        limits: Bounds on what the model may ask for.
        progress: Called with the number of kernels that are compiled, and their total.
        custom_ops: Python functions by operator name. Each is called as `function(*arrays, **attributes)`.
        extra_outputs: Names of inner tensors, which `run` then returns after the model's own outputs.
        device: The OpenCL device, by its number or a part of its name.
        half_precision: Lets the OpenCL backend keep float tensors in 16 bits.

    Raises:
        ModelError: The model is missing, damaged or invalid.
        UnsupportedError: The model needs something that Ulna, or the chosen backends, do not implement.
        InputError: An argument does not fit the model.
    """
    source = model if isinstance(model, Source) else open_model(read_model(model), signature)
    if rounding not in ("even", "away"):
        raise InputError(f'rounding must be "even" or "away", not {rounding!r}')
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise InputError(f"threads must be None or at least 1, not {threads!r}")
    fixed, extra = checked_shapes(source.inputs, shapes or {}), tuple(extra_outputs)
    request = Request(rounding, limits or Limits(), seed, fixed, {}, extra, dict(custom_ops or {}))
    settings = Settings(threads or usable_cores(), optimize, request.limits, progress, None, device, half_precision)
    return Model(Recipe(source, request, open_backends(backends, settings), settings))


def checked_shapes(inputs: list[TensorInfo], shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    names = [info.name for info in inputs]
    for name, shape in shapes.items():
        if name not in names:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {names}")
        if not all(hasattr(size, "__index__") and size >= 0 for size in shape):
            raise InputError(f"the shape of {name!r} must hold sizes of 0 or more, not {shape!r}")
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}


class Model:
    """A loaded model. Make one with `load`.

    Attributes:
        inputs: The inputs, in the graph's order.
        outputs: The outputs, in the graph's order.
        metadata: What the file says of itself, such as its properties and packed labels.
    """

    def __init__(self, recipe: Recipe) -> None:
        source, shapes = recipe.source, recipe.request.shapes
        try:
            self._variants = Variants(recipe)
        except MemoryError:
            raise ModelError("there is not enough memory to load the model") from None
        self.metadata: dict[str, Any] = source.metadata
        self.inputs: list[TensorInfo] = [
            replace(info, shape=shapes[info.name], default_shape=shapes[info.name]) if info.name in shapes else info
            for info in source.inputs
        ]
        self.outputs: list[TensorInfo] = list(source.outputs)
        if general := self._variants.general:
            self.outputs = [described(name, tensor) for name, tensor in general.program.graph.outputs.items()]
        self._output_names = [info.name for info in self.outputs]

    def run(self, inputs: Any) -> dict[str, NDArray]:
        """Runs the model from its initial state. Any number of threads may call this at once.

        Args:
            inputs: A mapping from each input's name to its array or, for a model with one input, the array alone.

        Returns:
            New arrays by name, in the order of `outputs`.
        """
        return dict(zip(self._output_names, self._variants.run(input_arrays(self.inputs, inputs))))

    def context(self) -> Context:
        """A stream of runs that keeps recurrent state from each to the next."""
        return Context(self)


def described(name: str, tensor: Tensor) -> TensorInfo:
    shape = tuple(size if isinstance(size, int) else str(size) for size in tensor.shape)
    default = tuple(size if isinstance(size, int) else 1 for size in shape)
    return TensorInfo(name, shape, tensor.dtype, tensor.quantization, default)


class Context:
    """A stream of runs of one model, for one thread at a time. Make one with `Model.context`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state: list[NDArray] | None = None

    def run(self, inputs: Any) -> dict[str, NDArray]:
        """Like `Model.run`, but starts from the state that the last run left."""
        model = self._model
        results = model._variants.run(input_arrays(model.inputs, inputs), self._state)
        self._state = results[len(model.outputs) :]
        return dict(zip(model._output_names, results))

    def reset(self) -> None:
        """Returns to the initial state."""
        self._state = None
