import json

import pytest

import ulna
from tests.support.demo import DETECTOR, SCENE, ulna_command


@pytest.fixture
def device():
    try:
        return ulna.devices()[0]
    except ulna.UnsupportedError as error:
        pytest.skip(str(error))


def test_devices_are_listed(device):
    assert device.name in ulna_command("devices").stdout
    assert json.loads(ulna_command("devices", "--json").stdout)[0]["index"] == device.index


def test_the_device_is_chosen_by_number_or_name(device):
    for choice in (device.index, device.name[:6]):
        assert "on opencl" in ulna_command("inspect", DETECTOR, "--backends", "opencl,cpu", "--device", choice).stdout
    refused = ulna_command("run", DETECTOR, SCENE, "--backends", "opencl", "--device", "no such thing", status=1)
    assert "no such thing" in refused.output


def test_a_profile_shows_the_device_and_its_transfers(device, subtraction, tmp_path):
    flags = "--backends", "opencl", "--shape", "a=64", "--shape", "b=64", "--runs", 1, "--trace", tmp_path / "t.json"
    kernels = json.loads(ulna_command("profile", subtraction, *flags, "--json").stdout)["kernels"]
    assert [kernel["kernel"] for kernel in kernels] == ["upload", "subtract", "download"]
    assert [kernel["bytes_moved"] for kernel in kernels] == [512, 768, 256]
    assert "opencl device" in (tmp_path / "t.json").read_text()
