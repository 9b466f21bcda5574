import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper


@pytest.fixture
def chain(tmp_path):
    """Writes a float ONNX model of three products, each followed by a Relu. Nodes and tensors get `prefix`."""

    def write(prefix=""):
        rng, nodes, weights, last = np.random.default_rng(0), [], [], "x"
        for n in range(3):
            product, relu = f"{prefix}product{n}", f"{prefix}relu{n}"
            weights.append(numpy_helper.from_array(rng.normal(size=(32, 32)).astype(np.float32), f"w{n}"))
            nodes += [helper.make_node("MatMul", [last, f"w{n}"], [product], product)]
            nodes += [helper.make_node("Relu", [product], [last := relu], relu)]
        edges = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 32])] for name in ("x", last)]
        graph = helper.make_graph(nodes, "chain", *edges, weights)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
        (tmp_path / "chain.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "chain.onnx"

    return write
