import subprocess
import sys

PROGRAM = """
import importlib.util, sys
import onnxruntime, pyarmnn, tflite_runtime.interpreter
from ai_edge_litert import interpreter, schema_py_generated
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import beside

assert tflite_runtime.interpreter is interpreter
classes = onnxruntime.InferenceSession, pyarmnn.IRuntime, interpreter.Interpreter
assert all(cls.__module__.startswith("ulna.compat.") for cls in (*classes, InvalidArgument))
assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("tflite_runtime")
print(__name__, sys.argv[1:])
sys.exit(3)
"""


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)


def test_a_program_runs_unchanged(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "beside.py").touch()
    for start, folder in (([tmp_path / "app.py"], None), (["-m", "app"], tmp_path)):
        done = python("-m", "ulna.compat", *start, "-h", "x", cwd=folder)
        assert (done.returncode, done.stdout, done.stderr) == (3, "__main__ ['-h', 'x']\n", "")


def test_nothing_is_replaced_unless_asked_and_a_late_call_warns():
    code = "import ulna.compat.onnxruntime, onnxruntime; print(onnxruntime.__name__); ulna.compat.install()"
    done = python("-c", code)
    assert done.stdout == "onnxruntime\n"
    assert "onnxruntime was imported before install()" in done.stderr
