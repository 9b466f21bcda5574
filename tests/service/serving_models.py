"""Small models for the tests of serving, and a way to run a script in a process of its own."""

import subprocess
import sys
import textwrap
import threading

import numpy as np

import ulna
from tests.support.demo import DETECTOR, ROOT
from tests.support.onnx_models import build

SCALED = build("(float[n] x) => (float[n] y) { y = local.Scale <factor = 3.0> (x) }")


def scale(x, factor):
    return x * np.float32(factor)


def picture(seed=0):
    info = ulna.load(DETECTOR, backends=["reference"]).inputs[0]
    return np.random.default_rng(seed).integers(0, 128, info.default_shape).astype(info.dtype)


def as_bytes(outputs):
    return {name: array.tobytes() for name, array in outputs.items()}


def mirror():
    """Returns its input reversed, which goes wrong if done in place, and its input doubled."""
    b = ulna.Builder()
    x = b.input("x", ("n", 4))
    return b.build({"reversed": x[::-1], "doubled": x + x})


class Gate:
    """A model whose runs note their input, and then wait until `opened` is set. A negative input fails."""

    def __init__(self, **options):
        self.entered, self.opened, self.seen = threading.Event(), threading.Event(), []
        self.model = ulna.load(SCALED, custom_ops={"Scale": self._scale}, **options)

    def _scale(self, x, factor):
        self.seen.append(int(x[0]))
        self.entered.set()
        assert self.opened.wait(60)
        if x[0] < 0:
            raise ValueError("negative")
        return scale(x, factor)

    def hold(self):
        future = self.model.submit([0])
        assert self.entered.wait(60)
        return future


def run_script(text, *arguments):
    """Its standard output. It must end by itself, and cleanly."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(text), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def endless():
    """One native call of several seconds in little memory, and its input."""
    b = ulna.Builder()
    x = y = b.input("x", (1024, 1024))
    for _ in range(400):
        y = y @ x
    return b.build(y), np.eye(1024, dtype=np.float32)
