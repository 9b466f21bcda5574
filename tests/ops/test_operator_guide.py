"""The operator, its translator and the rule in the guide work as written."""

import re
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.support.graphs import Sketch, run
from tests.support.onnx_models import single
from ulna.importers.onnx import table
from ulna.importers.onnx.table import OPERATORS
from ulna.importers.source import Request
from ulna.ir.limits import Limits
from ulna.ops.elementwise import Unary
from ulna.passes.driver import Driver


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.setattr(table, "OPERATORS", {})  # What the guide registers stays out of the importer's table.
    text = (Path(__file__).parents[2] / "docs/adding-an-operator.md").read_text()
    names = {"__name__": "builtins"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_the_operator_runs_on_a_free_size(examples):
    op = examples["Difference"](0)
    model = Sketch(lambda e, x: e.add(op, x), (("n",), "float32"))
    assert run(model, np.array([1, 4, 9], np.float32))[0].tolist() == [3, 5]


def test_the_translator_reads_its_node(examples, monkeypatch):
    monkeypatch.setitem(OPERATORS, "com.example.Difference", table.OPERATORS["com.example.Difference"])
    model, feed = single("com.example.Difference", [np.float32([[1, 4, 9]])])
    assert ulna.load(model).run(feed)["y0"].tolist() == [[3, 5]]


def test_the_rule_applies(examples):
    graph = Sketch(lambda e, x: e.add(Unary("abs"), e.add(Unary("negate"), x)), ((3,), "float32")).graph(Request())
    Driver(graph, Limits()).run([examples["drop_negation"]])
    assert [node.op.title for node in graph.nodes] == ["abs"]
