"""`INetwork`: its `Add...Layer` calls, and its way into the builder."""

from __future__ import annotations

import copy
import graphlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ulna.builder import Builder, Tensor
from ulna.compat._shared import Shape
from ulna.compat.pyarmnn import _arithmetic as arithmetic
from ulna.compat.pyarmnn import _movement as movement
from ulna.compat.pyarmnn import _products as products
from ulna.compat.pyarmnn._slots import IConnectableLayer, IOutputSlot
from ulna.compat.pyarmnn._step import Step, sizes_of
from ulna.compat.pyarmnn._tensors import DTYPES, ConstTensor, TensorInfo, info_of, quantization_of
from ulna.errors import ModelError, UlnaError
from ulna.importers.source import Source

Rule = Callable[[Step], Any]
Adder = Callable[..., IConnectableLayer]
Name = str | None


class Binding(NamedTuple):
    """An input or an output, by Ulna's name for it and as PyArmNN describes it."""

    name: str
    info: TensorInfo


class BoundSource(NamedTuple):
    """What to load, with its inputs and outputs by their binding ids."""

    source: Source
    shapes: dict[str, Shape]
    inputs: dict[int, Binding]
    outputs: dict[int, Binding]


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
        return self._add(products.lstm, name, descriptor, (params,), 3, 4)

    def AddQuantizedLstmLayer(self, params: Any, name: Name = None) -> IConnectableLayer:
        return self._add(products.quantized_lstm, name, None, (params,), 3, 2)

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


def bound_source(network: INetwork) -> BoundSource:
    if network._parsed:
        return network._parsed
    builder = Builder()
    values: dict[IOutputSlot | None, Tensor] = {}
    for layer in _in_order(network._layers):
        try:
            values.update(_results(Step(builder, layer, [values[slot._source] for slot in layer._inputs])))
        except (UlnaError, IndexError, ValueError) as error:
            raise RuntimeError(f"{layer}: {error}") from error
    inputs, outputs = (_layers_by_id(network, rule) for rule in (movement.input, movement.output))
    if not outputs:
        raise RuntimeError("the network has no output layer")
    source = builder.build({f"output {id}": values[layer._inputs[0]._source] for id, layer in outputs.items()})
    infos = {info.name: info_of(info, info.default_shape) for info in source.inputs + source.outputs}

    def binding(name: str, slot: Any) -> Binding:
        return Binding(name, TensorInfo(slot._info or infos[name]))

    return BoundSource(
        source,
        {},
        {id: binding(f"input {id}", layer._outputs[0]) for id, layer in inputs.items()},
        {id: binding(f"output {id}", layer._inputs[0]._source) for id, layer in outputs.items()},
    )


def _layers_by_id(network: INetwork, rule: Rule) -> dict[int, IConnectableLayer]:
    layers = [layer for layer in network._layers if layer._rule is rule]
    by_id = {layer._descriptor: layer for layer in layers}
    if len(by_id) < len(layers):
        raise RuntimeError(f"two {rule.__name__} layers have the same id")
    return by_id


def _in_order(layers: list[IConnectableLayer]) -> list[IConnectableLayer]:
    """Each after those that it reads."""
    sources: dict[IConnectableLayer, list[IConnectableLayer]] = {layer: [] for layer in layers}
    for slot in (slot for layer in layers for slot in layer._inputs):
        if slot._source is None or slot._source._layer not in sources:
            raise RuntimeError(f"{slot._layer}: its input slot {slot._index} is not connected within this network")
        sources[slot._layer].append(slot._source._layer)
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise RuntimeError(f"the network has a cycle through {error.args[1][0]}") from None


def _results(step: Step) -> dict[IOutputSlot | None, Tensor]:
    result = step.layer._rule(step)
    pairs = zip(step.layer._outputs, [result] if isinstance(result, Tensor) else result)
    return {slot: _as_declared(step, y, slot._info) if slot._info else y for slot, y in pairs}


def _as_declared(step: Step, y: Tensor, info: TensorInfo) -> Tensor:
    """Arm NN has no rank 0 and is loose about axes of size 1, so the declared shape may differ in those."""
    builder, shape = step.builder, tuple(info.GetShape())
    if shape and shape != y.shape:
        if [size for size in shape if size != 1] != [size for size in sizes_of(y) if size != 1]:
            raise ModelError(f"an output slot declares the shape {list(shape)}, but the layer gives {list(y.shape)}")
        y = builder.reshape(y, shape)
    dtype, quantization = DTYPES[info.GetDataType()], quantization_of(info)
    if y.dtype == dtype and (y.quantization == quantization or not info.IsQuantized()):
        return y
    if y.quantization or y.dtype.kind == "f":
        if quantization:
            return builder.quantize(y if y.quantization else step.real(y), quantization, dtype)
        if np.issubdtype(dtype, np.floating):
            return builder.cast(step.real(y), dtype)
    raise ModelError(f"an output slot declares {info}, but the layer gives {y}; check the types and the scales")
