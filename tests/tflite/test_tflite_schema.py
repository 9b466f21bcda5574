"""The importer's copy of the schema against the classes that LiteRT generates from the real one."""

import inspect
from unittest import mock

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests.support.tflite_models import Op, Subgraph, constant, given, options, result, write
from ulna.importers.tflite.schema import BUILTIN_NAMES, ELEMENT_TYPES, OPTIONS, SECOND_UNION, fields_of

CODES = {"Bool": "?", "Int8": "b", "Int32": "i", "Int64": "q", "Float32": "f", "UOffsetTRelative": "offset"}
RENAMED = {
    "activation": "FusedActivationFunction", "projection_clip": "ProjClip", "filter_w": "FilterWidth",
    "filter_h": "FilterHeight", "before": "EdgePaddingLow", "after": "EdgePaddingHigh", "between": "InteriorPadding",
    "kernel": "WindowDimensions", "strides": "WindowStrides", "dilations": "WindowDilations",
    "window_axes": "UpdateWindowDims OffsetDims", "collapsed_axes": "InsertedWindowDims CollapsedSliceDims",
    "indexed_axes": "ScatterDimsToOperandDims StartIndexMap", "vector_axis": "IndexVectorDim",
    "combiner": "UpdateComputationSubgraphIndex BodySubgraphIndex", "branch_subgraphs": "BranchSubgraphIndices",
}  # fmt: skip
UNREAD = {
    "AsymmetricQuantizeInputs", "QuantizedBiasType", "PotScaleInt16", "DepthMultiplier", "DiagonalRecurrentTensors",
    "ValuesCount", "Num", "IndicesAreSorted", "UniqueIndices", "Name", "CompositeAttributes",
    "CompositeAttributesFormat", "Version",
}  # fmt: skip


def members(enumeration):
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


def generated_fields(table):
    """For each slot, the field's name, its type and its default, as the function that writes it shows them."""
    fields = {}
    for name, add in vars(schema).items():
        if name.startswith(f"{table}Add"):
            add(builder := mock.Mock(), 0)
            ((method, (slot, _, default), _),) = builder.method_calls
            field, code = name.removeprefix(f"{table}Add"), CODES[method.removeprefix("Prepend").removesuffix("Slot")]
            if code == "offset":
                reader = getattr(getattr(schema, table), f"{field}AsNumpy", None)
                element = reader and inspect.getsource(reader).split("number_types.")[-1].split("Flags")[0]
                code = "*" + {**CODES, "Uint8": "B"}[element] if reader else "s"
            fields[slot] = field, code, default
    return fields


def test_operator_codes_and_tensor_types():
    assert members(schema.BuiltinOperator) == BUILTIN_NAMES
    assert members(schema.TensorType) == {code: element.name.upper() for code, element in ELEMENT_TYPES.items()}


@pytest.mark.parametrize("kind", OPTIONS)
def test_each_option_has_its_slot_type_and_default(kind):
    tag, table = OPTIONS[kind][0], f"{kind}Options"
    assert members(schema.BuiltinOptions2 if tag > SECOND_UNION else schema.BuiltinOptions)[tag % SECOND_UNION] == table
    generated = generated_fields(table)
    assert len(OPTIONS[kind][1].split()) == max(generated) + 1
    for field in fields_of(kind):
        name, code, default = generated.pop(field.slot)
        assert (field.code, field.default) == (code, default)
        is_alike = name.lower().startswith(field.name.replace("_", ""))
        assert is_alike or name in RENAMED[field.name].split()
    assert {name for name, _, _ in generated.values()} <= UNREAD


def product(table):
    inputs = [given(np.ones((1, 4), np.float32)), constant(np.ones((2, 4), np.float32))]
    return write(Subgraph([Op("FULLY_CONNECTED", inputs, [result(np.float32)], table)]))


def test_a_quantization_spec_is_refused():
    with pytest.raises(ulna.UnsupportedError, match="quant_spec"):
        ulna.load(product(options("FullyConnected", quantSpec=[1, 2, 3])))


def test_an_option_from_a_later_schema_is_refused(monkeypatch):
    def start_with_one_more(builder):
        builder.StartObject(20)
        builder.PrependBoolSlot(19, True, False)

    monkeypatch.setattr(schema, "FullyConnectedOptionsStart", start_with_one_more)
    with pytest.raises(ulna.UnsupportedError, match=r"FULLY_CONNECTED \(1 node\): .* newer than"):
        ulna.load(product(options("FullyConnected")))
