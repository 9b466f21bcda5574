import pytest
from onnx import parser


@pytest.fixture
def onnx_file(tmp_path):
    """Writes a graph, given in ONNX's text form, to a file."""

    def write(graph):
        path = tmp_path / "model.onnx"
        text = f'<ir_version: 9, opset_import: ["" : 19, "acme" : 1]> {graph}'
        path.write_bytes(parser.parse_model(text).SerializeToString())
        return path

    return write


@pytest.fixture
def subtraction(onnx_file):
    return onnx_file("g (float[n] a, float[n] b) => (float[n] file) { file = Sub(a, b) }")
