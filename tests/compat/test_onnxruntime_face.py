"""The same calls on ONNX Runtime and on the face."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.onnx_models import build
from tests.support.shared import shared_files
from ulna.compat import onnxruntime as face

MODEL = build("(float[n, ?] x, float gain) => (float[n, ?] y, int64[2] size) { y = Mul(x, gain) size = Shape(x) }")
FEED = {"x": np.float32([[1, 2]]), "gain": np.array(3, np.float32)}
BOTH = pytest.mark.parametrize("ort", [onnxruntime, face], ids=["onnxruntime", "ulna"])


def description(session):
    meta = session.get_modelmeta()
    fields = {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")}
    return fields, [(arg.name, arg.type, arg.shape) for arg in session.get_inputs() + session.get_outputs()]


@pytest.mark.parametrize("path", shared_files("models/onnx/[msu]*float32.onnx"))
def test_shared_model_is_described_alike(path):
    assert description(face.InferenceSession(path)) == description(onnxruntime.InferenceSession(path))


def test_properties_do_not_hide_the_models_own_fields():
    model = onnx.load_from_string(MODEL)
    model.doc_string, model.domain, model.graph.doc_string = "own", "org.example", "of the graph"
    onnx.helper.set_model_props(model, {"description": "a property"})
    ours, theirs = (description(ort.InferenceSession(model.SerializeToString())) for ort in (face, onnxruntime))
    assert ours == theirs


@BOTH
def test_run(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.execution_mode = 2, ort.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL, options, [("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert (session.get_providers(), ort.get_device()) == (["CPUExecutionProvider"], "CPU")
    assert [y.tolist() for y in session.run(None, FEED)] == [[[3, 6]], [1, 2]]
    assert [y.tolist() for y in session.run(["size", "y"], {"x": [[1], [2]], "gain": [2]})] == [[2, 1], [[2], [4]]]
    answers = queue.Queue()
    session.run_async(["y"], FEED, lambda outputs, data, error: answers.put((outputs[0].tolist(), data, error)), 7)
    assert answers.get(timeout=60) == ([[3, 6]], 7, "")


@BOTH
def test_binding(ort):
    session, target = ort.InferenceSession(MODEL), np.zeros((1, 2), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_ortvalue_input("gain", ort.OrtValue.ortvalue_from_numpy(FEED["gain"]))
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(target))
    binding.bind_output("size")
    session.run_with_iobinding(binding)
    assert [y.tolist() for y in [target, *binding.copy_outputs_to_cpu()]] == [[[3, 6]], [[3, 6]], [1, 2]]


@BOTH
def test_a_free_size_can_be_fixed(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 5)
    session = ort.InferenceSession(build("(float[n] x) => (float[n] y) { y = Neg(x) }"), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [5]


@BOTH
def test_bytes_with_a_folder_of_external_data(ort, tmp_path):
    model = onnx.load_from_string(build("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([2, 3])))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = ort.InferenceSession((tmp_path / "model.onnx").read_bytes(), options)
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [2, 6]


MISUSE = {
    "ValueError": lambda session: session.run(None, {}),
    "InvalidArgument type": lambda session: session.run(None, FEED | {"x": np.zeros((1, 2))}),
    "InvalidArgument rank": lambda session: session.run(None, FEED | {"x": FEED["x"][0]}),
    "InvalidArgument input": lambda session: session.run(None, FEED | {"z": FEED["x"]}),
    "InvalidArgument output": lambda session: session.run(["z"], FEED),
    "NoSuchFile": lambda session: type(session)("missing.onnx"),
    "InvalidProtobuf": lambda session: type(session)(b"junk"),
    "TypeError": lambda session: type(session)(3),
}


@BOTH
@pytest.mark.parametrize("name", MISUSE)
def test_misuse(ort, name):
    session = ort.InferenceSession(MODEL)
    with pytest.raises(Exception) as caught:
        MISUSE[name](session)
    assert caught.typename == name.split()[0]


def test_what_is_not_built_names_the_way_in_ulna():
    with pytest.raises(Exception, match="custom_ops"):
        face.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(AttributeError, match=r"ulna\.load"):
        _ = face.LoraAdapter
