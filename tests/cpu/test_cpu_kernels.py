"""Holds `cpu` to `reference` on the seeded kernel cases. benchmarks/kernels.py tries many more."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cpu_harness import load_case, sharing_every_call
from tests.support.kernel_cases import FAMILIES, kernel_cases

ROOT = Path(__file__).parents[2]


def python(code):
    return subprocess.run([sys.executable, "-X", "faulthandler", "-c", code], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_number_of_threads_agrees_with_reference(family):
    found = []
    with sharing_every_call():
        for case in kernel_cases(family):
            for threads in (1, 2, 5):
                found += [
                    f"{threads} threads: {line}" for line in case.differences(load_case(case, threads=threads).run)
                ]
    assert not found, "\n".join(found)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_portable_instruction_set_agrees_with_reference(family):
    cases = kernel_cases(family)[: max(FAMILIES[family] // 3, 3)]
    found = [line for case in cases for line in case.differences(load_case(case, "x86-64", threads=1).run)]
    assert not found, "\n".join(found)


def test_unfused_kernels_agree_with_reference():
    cases = kernel_cases("layer_chain", "normalization", "moves")[::2] + kernel_cases("shared_weights")
    found = [line for case in cases for line in case.differences(load_case(case, optimize=False, threads=1).run)]
    assert not found, "\n".join(found)


def test_kernels_stay_within_their_buffers():
    result = python("""
from tests.support.cpu_harness import guarded_differences
from tests.support.kernel_cases import kernel_cases
for case in kernel_cases():
    print(case, flush=True)
    assert not (found := guarded_differences(case)), found
""")
    assert result.returncode == 0, f"{result.stdout.splitlines()[-1:]}\n{result.stderr}"


@pytest.mark.parametrize(("side", "offset"), [("front", -1), ("back", 100)])
def test_one_byte_past_a_guarded_buffer_ends_the_process(side, offset):
    result = python(f"""
import ctypes
from tests.support.cpu_harness import guarded
array, address = guarded(100, {side!r})
print(len(ctypes.string_at(address, 100)), flush=True)
ctypes.string_at(address + {offset}, 1)
""")
    assert result.stdout == "100\n" and result.returncode < 0
