"""The rules for the two LSTM layers, each of which takes one step."""

from __future__ import annotations

from typing import Any

from ulna.builder import Tensor
from ulna.compat.pyarmnn._descriptors import LstmDescriptor
from ulna.compat.pyarmnn._step import Step
from ulna.errors import ModelError


def lstm(step: Step) -> list[Tensor]:
    """From the input, the last output and the cell: the gates' scratch space, the output, the cell and the output."""
    x, hidden, cell = map(step.real, step.inputs)
    gates, hidden, cell = _LstmCell(step, step.descriptor).advance(x, hidden, cell)
    return [step.builder.concat(gates), hidden, cell, hidden]


def quantized_lstm(step: Step) -> list[Tensor]:
    """From the input, the cell and the last output: the cell and the output. It computes in float32."""
    x, cell, hidden = map(step.real, step.inputs)
    _, hidden, cell = _LstmCell(step, LstmDescriptor(m_ActivationFunc=4, m_CifgEnabled=False)).advance(x, hidden, cell)
    return [cell, hidden]


class _LstmCell:
    def __init__(self, step: Step, descriptor: LstmDescriptor) -> None:
        self._step, self._builder, self._descriptor = step, step.builder, descriptor
        (self._parameters,) = step.layer._constants

    def advance(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        builder, descriptor = self._builder, self._descriptor
        forget = builder.sigmoid(self._gate("Forget", x, hidden, cell))
        admit = 1 - forget if descriptor.m_CifgEnabled else builder.sigmoid(self._gate("Input", x, hidden, cell))
        candidate = self._activate(self._gate("Cell", x, hidden, cell))
        cell = self._clip(forget * cell + admit * candidate, descriptor.m_ClippingThresCell)
        hidden = builder.sigmoid(self._gate("Output", x, hidden, cell)) * self._activate(cell)
        gates = [admit, candidate, forget, hidden][bool(descriptor.m_CifgEnabled) :]
        if descriptor.m_ProjectionEnabled:
            hidden = self._product(hidden, "ProjectionWeights")
            if self._parameters.m_ProjectionBias is not None:
                hidden += self._parameter("ProjectionBias")
            hidden = self._clip(hidden, descriptor.m_ClippingThresProj)
        return gates, hidden, cell

    def _gate(self, name: str, x: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
        total = self._product(x, f"InputTo{name}Weights") + self._product(hidden, f"RecurrentTo{name}Weights")
        if self._descriptor.m_PeepholeEnabled and name != "Cell":
            total += cell * self._parameter(f"CellTo{name}Weights")
        if self._descriptor.m_LayerNormEnabled:
            total = self._builder.normalize("layer", total, epsilon=1e-8) * self._parameter(f"{name}LayerNormWeights")
        return total + self._parameter("CellBias" if name == "Cell" else f"{name}GateBias")

    def _product(self, x: Tensor, name: str) -> Tensor:
        return self._builder.fully_connected(x, self._parameter(name), transposed=True)

    def _parameter(self, name: str) -> Tensor:
        if (tensor := getattr(self._parameters, f"m_{name}")) is None:
            raise ModelError(f"its parameters lack m_{name}")
        return self._step.real(self._step.constant(tensor, is_bias=True))

    def _clip(self, x: Tensor, bound: float) -> Tensor:
        return self._builder.clamp(x, -bound, bound) if bound > 0 else x

    def _activate(self, x: Tensor) -> Tensor:
        builder, code = self._builder, self._descriptor.m_ActivationFunc
        functions: dict[int, Any] = {0: lambda x: x, 1: builder.relu, 3: lambda x: builder.clamp(x, 0, 6)}
        functions |= {4: builder.tanh, 6: builder.sigmoid}
        if code not in functions:
            raise ModelError(f"m_ActivationFunc must be one of {list(functions)}, not {code!r}")
        return functions[code](x)
