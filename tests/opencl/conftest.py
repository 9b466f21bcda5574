from dataclasses import replace

import pytest

import ulna
from ulna.backends.opencl.device import open_device

# What the extensions compute, in plain OpenCL C, for devices that lack them.
PLAIN_DOT = "int DOT4(char4 a, char4 b) { int4 p = convert_int4(a) * convert_int4(b); return p.x + p.y + p.z + p.w; }"


@pytest.fixture
def device():
    try:
        return open_device(None)
    except ulna.UnsupportedError as reason:
        pytest.skip(str(reason))


def features_of_a_gpu(device):
    """As on a Mali: narrow vectors, dot products of bytes, shared reductions, and no correctly rounded division."""
    dot = device.features.integer_dot or PLAIN_DOT
    return replace(device.features, lanes=4, divides_exactly=False, team=32, integer_dot=dot)


@pytest.fixture
def like_a_gpu(device, monkeypatch):
    monkeypatch.setattr(device, "features", features_of_a_gpu(device))
    return device
