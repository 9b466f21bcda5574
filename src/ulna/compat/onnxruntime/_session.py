"""`InferenceSession`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulna.api import Model, load
from ulna.compat._shared import Shape, raising
from ulna.compat.onnxruntime import _errors
from ulna.compat.onnxruntime._descriptions import ModelMetadata, NodeArg, node_arg, read_metadata
from ulna.compat.onnxruntime._options import RunOptions, SessionOptions
from ulna.compat.onnxruntime._values import IOBinding, OrtValue
from ulna.errors import InputError, UlnaError, UnsupportedError
from ulna.importers.files import open_model, read_model
from ulna.importers.source import Source

PROVIDER = "CPUExecutionProvider"
_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"

Names = Sequence[str] | None
Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Makes the random operators of later sessions repeatable. The numbers are not ONNX Runtime's."""
    global _seed
    _seed = seed


class InferenceSession:
    """Compiles an ONNX model, from its path or its bytes. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Any = None,
        **tuning: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        self._options = sess_options or SessionOptions()
        self.set_providers(providers)
        with raising(_errors.NoSuchFile):
            file = read_model(path_or_bytes)
        if file.folder is None and (folder := self._options._entries.get(_EXTERNAL_DATA_FOLDER)):
            file = replace(file, folder=Path(folder).absolute(), link_folder=Path(folder).resolve())
        with raising(_errors.InvalidProtobuf):
            self._source = open_model(file)
        if self._source.format != "onnx":
            raise _errors.InvalidProtobuf(f"{file.name} is a TFLite model; run it with ulna.compat.litert")
        self._metadata = read_metadata(file.data)
        self._model = _load(self._source, self._options)
        self._input_names = {info.name for info in self._model.inputs}
        self._scalars = [info.name for info in self._model.inputs if info.shape == ()]
        self._output_names = {info.name for info in self._model.outputs}

    def run(self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None) -> list:
        """The named outputs, or without names, all of them."""
        feed = self._checked_feed(output_names, input_feed, run_options)
        try:
            return _chosen(self._model.run(feed), output_names)
        except UlnaError as error:
            raise _translated(error) from error

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[NDArray], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error_message)` from another thread."""

        def report(future: Future) -> None:
            error = future.exception()
            callback([] if error else _chosen(future.result(), output_names), user_data, str(error or ""))

        with raising(_errors.InvalidArgument):
            self._model.submit(self._checked_feed(output_names, input_feed, run_options)).add_done_callback(report)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._store(self.run(list(iobinding._outputs), iobinding._inputs, run_options))

    def _checked_feed(self, outputs: Names, feed: Mapping[str, Any], options: RunOptions | None) -> Mapping[str, Any]:
        if missing := sorted(self._input_names - feed.keys()):
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
        if outputs and not self._output_names.issuperset(outputs):
            unknown = min(set(outputs) - self._output_names)
            raise _errors.InvalidArgument(f"Invalid output name: {unknown}. The model has {sorted(self._output_names)}")
        if options and options.terminate:
            raise _errors.Fail("Exiting due to terminate flag being set to true.")
        # ONNX Runtime does not check the shape of a scalar, so programs pass [16000] for 16000.
        padded = [name for name in self._scalars if np.ndim(feed[name]) and np.size(feed[name]) == 1]
        return {**feed, **{name: _only_element(feed[name]) for name in padded}} if padded else feed

    def get_inputs(self) -> list[NodeArg]:
        return list(map(node_arg, self._source.inputs, self._model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(node_arg, self._source.outputs, self._model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: Ulna compiles initializers in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: Any = None) -> None:
        """As in ONNX Runtime, a provider that is absent is skipped with a warning."""
        for provider in providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            if name != PROVIDER:
                message = f"Specified provider {name!r} is not in available provider names, so Ulna runs on the CPU"
                warnings.warn(f"{message}; for a GPU, see ulna.load(backends=['opencl', 'cpu'])", stacklevel=2)

    def enable_fallback(self) -> None:
        """There is no other provider to fall back from."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """No file is written, so the name is empty. `ulna profile` measures a model."""
        return ""


def _load(source: Source, options: SessionOptions) -> Model:
    if options.enable_profiling:
        warnings.warn("enable_profiling has no effect; `ulna profile` writes a trace", stacklevel=3)
    if options.optimized_model_filepath:
        warnings.warn("optimized_model_filepath is not written; Ulna caches its compiled code itself", stacklevel=3)
    threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
    try:
        return load(source, threads=threads, shapes=_fixed_shapes(source, options._sizes), seed=_seed)
    except UlnaError as error:
        raise _translated(error) from error


def _fixed_shapes(source: Source, sizes: Mapping[Any, int]) -> dict[str, Shape]:
    """The inputs whose free sizes all have an override."""
    shapes: dict[str, Any] = {info.name: tuple(sizes.get(n, n) for n in info.shape or ()) for info in source.inputs}
    return {name: shape for name, shape in shapes.items() if shape and all(isinstance(n, int) for n in shape)}


def _translated(error: UlnaError) -> Exception:
    kinds = {InputError: _errors.InvalidArgument, UnsupportedError: _errors.NotImplemented}
    return kinds.get(type(error), _errors.Fail)(str(error))


def _only_element(value: Any) -> Any:
    """That of a list is a Python number, which takes the input's type."""
    return np.asarray(value).item() if isinstance(value, list) else np.reshape(value, ())


def _chosen(results: Mapping[str, NDArray], names: Names) -> list[NDArray]:
    return [results[name] for name in names] if names else list(results.values())
