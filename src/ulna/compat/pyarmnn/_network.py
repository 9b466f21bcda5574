"""`INetwork` and its `Add...Layer` calls, each with its rule."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ulna.compat.pyarmnn import _arithmetic as arithmetic
from ulna.compat.pyarmnn import _lstm as recurrent
from ulna.compat.pyarmnn import _movement as movement
from ulna.compat.pyarmnn import _products as products
from ulna.compat.pyarmnn._binding import BoundSource
from ulna.compat.pyarmnn._slots import IConnectableLayer
from ulna.compat.pyarmnn._step import Rule
from ulna.compat.pyarmnn._tensors import ConstTensor

Adder = Callable[..., IConnectableLayer]
Name = str | None


def _plain(rule: Rule, inputs: int = 1, outputs: int = 1) -> Adder:
    def add(self: INetwork, name: Name = None) -> IConnectableLayer:
        return self._add(rule, name, None, (), inputs, outputs)

    return add


def _described(rule: Rule, inputs: int | Callable[[Any], int] = 1, outputs: int | Callable[[Any], int] = 1) -> Adder:
    def add(self: INetwork, descriptor: Any = None, name: Name = None, **keyword: Any) -> IConnectableLayer:
        descriptor = _descriptor_from(descriptor, keyword)
        counts = (count(descriptor) if callable(count) else count for count in (inputs, outputs))
        return self._add(rule, name, descriptor, (), *counts)

    return add


def _weighted(rule: Rule) -> Adder:
    """Takes `(descriptor, weights, biases, name)` as in 20.08, or `(descriptor, name)` with slots for both."""

    def add(
        self: INetwork,
        descriptor: Any = None,
        weights: Any = None,
        biases: Any = None,
        name: Name = None,
        **keyword: Any,
    ) -> IConnectableLayer:
        descriptor = _descriptor_from(descriptor, keyword)
        if weights is None or isinstance(weights, str):
            return self._add(rule, weights or name, descriptor, (), 3 if descriptor.m_BiasEnabled else 2, 1)
        if isinstance(biases, str):
            biases, name = None, biases
        if descriptor.m_BiasEnabled and biases is None:
            raise RuntimeError("m_BiasEnabled is set, so biases cannot be empty")
        return self._add(
            rule, name, descriptor, _tensors(weights) if biases is None else _tensors(weights, biases), 1, 1
        )

    return add


def _descriptor_from(positional: Any, keyword: dict[str, Any]) -> Any:
    """PyArmNN calls this argument `desc`, `descriptor` or, for instance, `padDescriptor`."""
    given = [value for value in (positional, *keyword.values()) if value is not None]
    if len(given) != 1 or not type(given[0]).__name__.endswith("Descriptor"):
        raise TypeError(f"the layer takes one descriptor, not {given}")
    return given[0]


def _tensors(*tensors: Any) -> tuple[ConstTensor, ...]:
    if not all(isinstance(tensor, ConstTensor) and tensor.get_memory_area() is not None for tensor in tensors):
        raise TypeError(f"the layer's constants must be filled ConstTensors, not {tensors}")
    return tensors


class INetwork:
    """Layers that are connected slot by slot, or a parsed file. Nothing is checked until `Optimize`."""

    def __init__(self) -> None:
        self._layers: list[IConnectableLayer] = []
        self._parsed: BoundSource | None = None

    def _add(
        self, rule: Rule, name: Name, descriptor: Any, constants: tuple, inputs: int = 1, outputs: int = 1
    ) -> IConnectableLayer:
        if self._parsed:
            raise RuntimeError("a parsed network takes no further layers; run a second network on its outputs")
        self._layers.append(IConnectableLayer(rule, name, *copy.deepcopy((descriptor, constants)), inputs, outputs))
        return self._layers[-1]

    def AddInputLayer(self, id: int, name: Name = None) -> IConnectableLayer:
        return self._add(movement.input, name, id, (), inputs=0)

    def AddOutputLayer(self, id: int, name: Name = None) -> IConnectableLayer:
        return self._add(movement.output, name, id, (), outputs=0)

    def AddConstantLayer(self, input: ConstTensor, name: Name = None) -> IConnectableLayer:
        return self._add(movement.constant, name, None, _tensors(input), inputs=0)

    def AddDetectionPostProcessLayer(
        self, descriptor: Any, anchors: ConstTensor, name: Name = None
    ) -> IConnectableLayer:
        return self._add(arithmetic.detection_post_process, name, descriptor, _tensors(anchors), 2, 4)

    def AddBatchNormalizationLayer(
        self, desc: Any, mean: Any, variance: Any, beta: Any, gamma: Any, name: Name = None
    ) -> IConnectableLayer:
        return self._add(arithmetic.batch_normalization, name, desc, _tensors(mean, variance, beta, gamma))

    def AddLstmLayer(self, descriptor: Any, params: Any, name: Name = None) -> IConnectableLayer:
        return self._add(recurrent.lstm, name, descriptor, (params,), 3, 4)

    def AddQuantizedLstmLayer(self, params: Any, name: Name = None) -> IConnectableLayer:
        return self._add(recurrent.quantized_lstm, name, None, (params,), 3, 2)

    AddFullyConnectedLayer = _weighted(products.fully_connected)
    AddConvolution2dLayer = _weighted(products.convolution_2d)
    AddConvolution3dLayer = _weighted(products.convolution_3d)
    AddDepthwiseConvolution2dLayer = _weighted(products.depthwise_convolution)
    AddTransposeConvolution2dLayer = _weighted(products.transpose_convolution)
    AddPooling2dLayer = AddPooling3dLayer = _described(products.pooling)

    AddAdditionLayer = _plain(arithmetic.binary("add"), 2)
    AddSubtractionLayer = _plain(arithmetic.binary("subtract"), 2)
    AddMultiplicationLayer = _plain(arithmetic.binary("multiply"), 2)
    AddDivisionLayer = _plain(arithmetic.binary("divide"), 2)
    AddMaximumLayer = _plain(arithmetic.binary("maximum"), 2)
    AddMinimumLayer = _plain(arithmetic.binary("minimum"), 2)
    AddPreluLayer = _plain(arithmetic.binary("prelu"), 2)
    AddComparisonLayer = _described(arithmetic.comparison, 2)
    AddLogicalBinaryLayer = _described(arithmetic.logical_binary, 2)
    AddActivationLayer = _described(arithmetic.activation)
    AddElementwiseUnaryLayer = _described(arithmetic.elementwise_unary)
    AddFloorLayer = _plain(arithmetic.floor)
    AddCastLayer = _plain(arithmetic.cast)
    AddQuantizeLayer = AddDequantizeLayer = _plain(arithmetic.conversion)
    AddSoftmaxLayer = _described(arithmetic.softmax)
    AddLogSoftmaxLayer = _described(arithmetic.log_softmax)
    AddArgMinMaxLayer = _described(arithmetic.arg_min_max)
    AddMeanLayer = _described(arithmetic.mean)
    AddReduceLayer = _described(arithmetic.reduce)
    AddInstanceNormalizationLayer = _described(arithmetic.instance_normalization)
    AddL2NormalizationLayer = _described(arithmetic.l2_normalization)
    AddNormalizationLayer = _described(arithmetic.normalization)
    AddResizeLayer = _described(arithmetic.resize)

    AddSplitterLayer = _described(movement.splitter, outputs=lambda descriptor: descriptor.GetNumViews())
    AddConcatLayer = _described(movement.concat, lambda descriptor: descriptor.GetNumViews())
    AddStackLayer = _described(movement.stack, lambda descriptor: descriptor.m_NumInputs)
    AddBatchToSpaceNdLayer = _described(movement.batch_to_space)
    AddSpaceToBatchNdLayer = _described(movement.space_to_batch)
    AddDepthToSpaceLayer = _described(movement.depth_to_space)
    AddSpaceToDepthLayer = _described(movement.space_to_depth)
    AddReshapeLayer = _described(movement.reshape)
    AddPermuteLayer = _described(movement.permute)
    AddTransposeLayer = _described(movement.transpose)
    AddChannelShuffleLayer = _described(movement.channel_shuffle)
    AddSliceLayer = _described(movement.slice_)
    AddStridedSliceLayer = _described(movement.strided_slice)
    AddPadLayer = _described(movement.pad)
    AddGatherLayer = _described(movement.gather, 2)
    AddGatherNdLayer = _plain(movement.gather_nd, 2)
    AddFillLayer = _described(movement.fill)
    AddRankLayer = _plain(movement.rank)
    AddShapeLayer = _plain(movement.shape)

    AddMergeLayer = _plain(movement.placeholder, 2)
    AddSwitchLayer = _plain(movement.placeholder, 2, 2)
    AddStandInLayer = _described(movement.placeholder, lambda d: d.m_NumInputs, lambda d: d.m_NumOutputs)
