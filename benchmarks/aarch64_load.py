"""Runs `ulna.load` on two threads in an AArch64 Python, and compares its answers with this machine's.

benchmarks/aarch64_python.sh makes that Python and calls this script. Its arguments are shared models, or names of
instruction sets. A name runs the kernel cases, whose free sizes an export cannot have, with code compiled here.
"""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import ulna
from ulna.backends.protocol import Trace
from ulna.codegen.isa import host_isa

PROCESSORS = {"neon": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "max"}


def model_inside(path, folder):
    model = ulna.load(path, backends=["cpu"], threads=2)
    feed, calls = dict(np.load(Path(folder, "inputs.npz"))), Trace()
    for _ in range(10):  # A helper joins when it wakes, which may be after the first run.
        outputs = model._variants.run(list(feed.values()), trace=calls)[: len(model.outputs)]
        if helped := sum(call.thread == 1 for call in calls):
            break
    np.savez(Path(folder, "outputs.npz"), *outputs)
    print(f"{Path(path).name} on {platform.machine()}, {host_isa().name}, {helped} calls helped: ", end="")


def cases_inside():
    from tests.support.kernel_cases import kernel_cases

    cases = kernel_cases()
    loads = ((case, ulna.load(case, backends=["cpu", *case.backends], threads=2)) for case in cases)
    faults = [line for case, model in loads for line in case.differences(model.run)]
    print(
        *faults, f"{len(cases)} kernel cases on {platform.machine()}, {host_isa().name}: {len(faults)} faults", sep="\n"
    )
    return bool(faults)


def call_inside(python, isa, cache, *arguments):
    environment = os.environ | {"QEMU_CPU": PROCESSORS[isa], "ULNA_CACHE": cache, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.call([python, __file__, "--inside", *arguments], env=environment)


def check_model(python, path, isa):
    """With an empty cache, so the AArch64 llvmlite compiles every kernel."""
    from tests.arm.boards import ModelCase

    case = ModelCase(Path(path))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), **case.feed)
        if call_inside(python, isa, folder, path, folder):
            return True
        faults = case.compare(dict(zip(case.expected, np.load(Path(folder, "outputs.npz")).values())))
    print(*faults or ["the same bytes" if case.is_integer else "agrees"], flush=True)
    return bool(faults)


def check_cases(python, isa):
    from tests.arm.foreign import executables
    from tests.support.kernel_cases import kernel_cases

    with tempfile.TemporaryDirectory() as folder:
        os.environ["ULNA_CACHE"] = folder
        for case in kernel_cases():
            for executable in executables(case, isa):
                executable.images()
        return call_inside(python, isa, folder)


def main(python, *subjects):
    if python == "--inside":
        return model_inside(*subjects) if subjects else cases_inside()
    failed = [check_cases(python, name) for name in subjects if name in PROCESSORS]
    failed += [check_model(python, name, isa) for name in subjects if name not in PROCESSORS for isa in PROCESSORS]
    return any(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
