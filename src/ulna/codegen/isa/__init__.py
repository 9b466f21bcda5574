"""The instruction sets, and which of them this processor has."""

from __future__ import annotations

import functools
import platform
from pathlib import Path

from ulna.codegen.isa import x86
from ulna.codegen.isa.base import Dot, Isa

__all__ = ["INSTRUCTION_SETS", "Dot", "Isa", "host_isa"]

INSTRUCTION_SETS = {isa.name: isa for isa in (*x86.INSTRUCTION_SETS, Isa("neon", "aarch64-unknown-linux-gnu"))}

_AVX2 = {"avx2", "fma", "bmi1", "bmi2", "f16c", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_X86_FLAGS = {
    "avx512-vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx-vnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
    "x86-64": set(),
}


@functools.cache
def host_isa() -> Isa | None:
    """The best instruction set of this processor. LLVM could tell, but importing it takes longer than a load."""
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return INSTRUCTION_SETS["neon"]
    if machine != "x86_64":
        return None
    flags = _x86_flags()
    return next(INSTRUCTION_SETS[name] for name, needed in _X86_FLAGS.items() if needed <= flags)


def _x86_flags() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    except OSError:
        return set()
