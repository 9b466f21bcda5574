"""`OrtValue` and `IOBinding`, for arrays in main memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ulna.compat.onnxruntime import _errors
from ulna.compat.onnxruntime._descriptions import type_name


def _check_in_main_memory(device_type: str, address: int | None = None) -> None:
    if device_type != "cpu" or address is not None:
        raise _errors.NotImplemented("Ulna binds only NumPy arrays on the cpu; use bind_cpu_input or an OrtValue")


class OrtValue:
    """Shares the memory of a NumPy array. Make one with `ortvalue_from_numpy`."""

    def __init__(self, array: NDArray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: NDArray, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _check_in_main_memory(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: list[int], element_type: DTypeLike, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, element_type), device_type)

    def numpy(self) -> NDArray:
        return self._array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def update_inplace(self, array: NDArray) -> None:
        if (array.shape, array.dtype) != (self._array.shape, self._array.dtype):
            held = f"{self._array.dtype}{self.shape()}"
            raise _errors.InvalidArgument(f"the OrtValue holds {held}, not {array.dtype}{list(array.shape)}")
        self._array[...] = array


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`."""

    def __init__(self, session: Any = None) -> None:
        self._inputs: dict[str, NDArray | OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        _check_in_main_memory(device_type, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_in_main_memory(device_type, buffer_ptr)
        self._outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[NDArray]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Arrays in main memory are always ready."""

    synchronize_outputs = synchronize_inputs

    def _store(self, arrays: list[NDArray]) -> None:
        for target, array in zip(self._outputs.values(), arrays):
            if target:
                target.update_inplace(array)
        self._results = [target or OrtValue(array) for target, array in zip(self._outputs.values(), arrays)]
