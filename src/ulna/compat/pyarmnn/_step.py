"""What a layer's rule works with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ulna.builder import Builder, Tensor
from ulna.compat.pyarmnn import _constants as ann
from ulna.compat.pyarmnn._slots import IConnectableLayer
from ulna.compat.pyarmnn._tensors import DTYPES, ConstTensor, TensorInfo, quantization_of
from ulna.errors import ModelError
from ulna.ir.quantization import Quantization

_T = TypeVar("_T")
_LAYOUTS = {ann.DataLayout_NCHW: "NCHW", ann.DataLayout_NCDHW: "NCHW"}
_LAYOUTS |= {ann.DataLayout_NHWC: "NHWC", ann.DataLayout_NDHWC: "NHWC"}


@dataclass
class Step:
    """One layer on its way into the builder. A rule may return any type, which then becomes the declared one."""

    builder: Builder
    layer: IConnectableLayer
    inputs: list[Tensor]

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def descriptor(self) -> Any:
        return self.layer._descriptor

    @property
    def declared(self) -> TensorInfo:
        """That of the first output."""
        slot = self.layer._outputs[0]
        if not slot.IsTensorInfoSet():
            raise ModelError("its output slot has no TensorInfo; call SetTensorInfo")
        return slot.GetTensorInfo()

    @property
    def layout(self) -> Any:
        return self.choose("m_DataLayout", _LAYOUTS)

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "NCHW" else len(self.x.shape) - 1

    @property
    def space_axes(self) -> list[int]:
        return [axis for axis in range(1, len(self.x.shape)) if axis != self.channel_axis]

    def choose(self, field: str, options: Mapping[int, _T]) -> _T:
        value = getattr(self.descriptor, field)
        if value not in options:
            raise ModelError(f"{field} is {value!r}, but Ulna implements {sorted(options)}")
        return options[value]

    def constant(self, tensor: ConstTensor, is_bias: bool = False) -> Tensor:
        value = tensor.get_memory_area().reshape(tuple(tensor.GetShape()))
        return self.builder.constant(value, quantization_of(tensor.GetInfo(), is_bias))

    def real(self, x: Tensor) -> Tensor:
        """Quantized and float16 values as float32."""
        if x.quantization:
            return self.builder.dequantize(x)
        return self.builder.cast(x, np.float32) if x.dtype == np.float16 else x

    def operands(self) -> tuple[Sequence[Tensor], Quantization | None]:
        """The inputs and the `output=` of a call: in integers where all are of one type, and otherwise in float32."""
        info = self.layer._outputs[0].GetTensorInfo()
        output, dtype = quantization_of(info), DTYPES[info.GetDataType()]
        if output and all(x.quantization and x.dtype == dtype for x in self.inputs):
            return self.inputs, output
        return [self.real(x) for x in self.inputs], None


Rule = Callable[[Step], Any]  # spells one kind of layer in the builder's calls


def sizes_of(x: Tensor) -> tuple[int, ...]:
    return tuple(map(int, x.shape))
