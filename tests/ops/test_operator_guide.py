"""The operator and the rule in the guide work as written."""

import re
from pathlib import Path

import numpy as np

from tests.support.graphs import Sketch, run
from ulna.importers.source import Request
from ulna.ir.limits import Limits
from ulna.ops.elementwise import Unary
from ulna.passes.driver import Driver


def examples():
    text = (Path(__file__).parents[2] / "docs/adding-an-operator.md").read_text()
    names = {"__name__": "builtins"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_the_operator_runs_on_a_free_size():
    op = examples()["Difference"](0)
    model = Sketch(lambda e, x: e.add(op, x), (("n",), "float32"))
    assert run(model, np.array([1, 4, 9], np.float32))[0].tolist() == [3, 5]


def test_the_rule_applies():
    graph = Sketch(lambda e, x: e.add(Unary("abs"), e.add(Unary("negate"), x)), ((3,), "float32")).graph(Request())
    Driver(graph, Limits()).run([examples()["drop_negation"]])
    assert [node.op.title for node in graph.nodes] == ["abs"]
