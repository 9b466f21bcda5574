"""A network as something to load: connected layers go through the builder, and binding ids get names."""

from __future__ import annotations

import graphlib
from typing import Any, NamedTuple

import numpy as np

from ulna.builder import Builder, Tensor
from ulna.compat._shared import Shape
from ulna.compat.pyarmnn import _movement as movement
from ulna.compat.pyarmnn._slots import IConnectableLayer, IOutputSlot
from ulna.compat.pyarmnn._step import Rule, Step, sizes_of
from ulna.compat.pyarmnn._tensors import DTYPES, TensorInfo, info_of, quantization_of
from ulna.errors import ModelError, UlnaError
from ulna.importers.source import Source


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


def build(layers: list[IConnectableLayer]) -> BoundSource:
    builder = Builder()
    values: dict[IOutputSlot | None, Tensor] = {}
    for layer in _in_order(layers):
        try:
            values.update(_results(Step(builder, layer, [values[slot._source] for slot in layer._inputs])))
        except (UlnaError, IndexError, ValueError) as error:
            raise RuntimeError(f"{layer}: {error}") from error
    inputs, outputs = (_layers_by_id(layers, rule) for rule in (movement.input, movement.output))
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


def _layers_by_id(every: list[IConnectableLayer], rule: Rule) -> dict[int, IConnectableLayer]:
    layers = [layer for layer in every if layer._rule is rule]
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
