import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support import tflite_programs as programs
from tests.support.onnx_models import build
from tests.support.tflite_models import Op, Subgraph, given, result, write
from ulna.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    graph = "(float[n] a, float[n] b) => (float[n] z, float[n] y) { z = Sub(a, b) t = Add(a, b) y = Neg(t) }"
    Path("m.onnx").write_bytes(build(graph))
    x, inner = given(np.uint8([0, 0]), (0.5, 10), name="x"), result(np.int8, (0.5, 0), (2,), name="../inner")
    halved = result(np.int8, (1.0, 1), (2,), name="y:0")
    Path("q.tflite").write_bytes(write(Subgraph([Op("QUANTIZE", [x], [inner]), Op("QUANTIZE", [inner], [halved])])))
    for name, text in {"a": "1 2\n", "b": "10\t20.5", "c": "11,15", "real": "0.5 2.5"}.items():
        Path(name).write_text(text)


def execute(line, fails=False):
    done = CliRunner().invoke(main, ["execute-network", *line.split()], catch_exceptions=False)
    assert bool(done.exit_code) == fails, done.output
    return done.output


def answers(line):
    return [text.strip() for text in execute(line).splitlines() if text.startswith(("y: ", "y:0: ", "z: "))]


def test_names_set_the_order_and_files_go_round():
    assert answers("-m m.onnx -c CpuAcc -c CpuRef -s 2:2 -d a,b") == [
        "y: -11.000000 -22.500000",
        "z: -9.000000 -18.500000",
    ]
    for pool in ("", "-P 2"):
        found = answers(f"-m m.onnx -c CpuRef -s 2:2 -i b,a -o z -d a,b,b,a -I 3 {pool}")
        assert found == ["z: 9.000000 18.500000", "z: -9.000000 -18.500000", "z: 9.000000 18.500000"]


def test_quantized_values():
    assert answers("-m q.tflite -d c") == answers("-m q.tflite -d real -q -T delegate") == ["y:0: 2 4"]
    assert answers("-m q.tflite -d c -T tflite --dequantize-output=false") == ["y:0: 1 3"]
    assert answers("-m q.tflite -d c --dequantize-output=true") == ["y:0: 1.000000 3.000000"]
    assert answers("-m q.tflite") == ["y:0: -4 -4"]


def test_state_lasts_under_the_interpreter():
    Path("s.tflite").write_bytes(write(*programs.accumulator()))
    assert "12.000000 24.000000" in execute("-m s.tflite -d a -I 2 -T tflite")
    assert "12.000000 24.000000" not in execute("-m s.tflite -d a -I 2")


def test_written_outputs_and_comparisons():
    assert answers("-m q.tflite -d c -N -w out") == []
    assert Path("out").read_text() == "y:0: 2 4 "
    assert execute("-m q.tflite -d c -C out -B CpuRef").count("root mean square error: 0\n") == 2
    assert "root mean square error: 1\n" in execute("-m q.tflite -d c -T tflite -C out")
    assert "root mean square error: 0\n" in execute("-m q.tflite -A")
    execute("-m m.onnx -s 2:2 -d a,b -o z,y -w z.npy,y")
    assert execute("-m m.onnx -s 2:2 -d a,b -o z,y -C z.npy,y").count("root mean square error: 0\n") == 2


def test_intermediate_layers():
    records = [json.loads(line) for line in execute("-m q.tflite -d c -p").splitlines() if line.startswith("{")]
    assert {record["layerName"]: record["data"] for record in records} == {"../inner": [1, 5], "y:0": [2, 4]}
    execute("-m q.tflite -d c -F")
    written = [json.loads(path.read_text()) for path in Path("ArmNNIntermediateLayerOutputs").iterdir()]
    assert sorted(written, key=str) == sorted(records, key=str)


def test_profile_drawing_and_idle_flags():
    output = execute("-m m.onnx -c CpuRef -e -v -f onnx-binary --enable-fast-math --tuning-level 2")
    assert "Execute_#2" in json.loads(output[output.index("{") :])["ArmNN"]["inference_measurements_#1"]
    assert Path("m.dot").read_text().startswith("digraph")
    assert output.count("has no effect in Ulna") == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m m.onnx -d a,b", "a holds 2 numbers, but input 'a' has 1"),
        ("-m m.onnx -d a", "1 input files do not divide among 2 inputs"),
        ("-m m.onnx -s 2", "-s needs a shape"),
        ("-m m.onnx -i a,c", "the model's inputs are ['a', 'b']"),
        ("-m m.onnx -o t", "the model's outputs are"),
        ("-m m.onnx -c Tpu", "None of the preferred backends"),
        ("-m m.onnx -x 1", "no subgraph 1"),
        ("-m m.onnx -r 0.000001", "greater than provided threshold time"),
        ("-m q.tflite -d real", "need -q"),
        ("-m q.tflite -d c -w c", "would replace the input c"),
        ("-m q.tflite -w q.tflite", "would replace the input q.tflite"),
        ("-m q.tflite -w nowhere/out", "there is no folder"),
        ("-m q.tflite -d missing", "No such file"),
    ],
)
def test_failure(line, message):
    assert message in execute(line, fails=True)
