"""Times the opencl backend beside cpu, and fails if MobileNet v2 takes more than ten times as long.

python -m benchmarks.opencl [--device D] [--half-precision] [MODEL or part of a shared model's name ...]

Both use the whole processor if the device is PoCL, whose times say nothing of a GPU's.
"""

import argparse
import statistics
import sys
import time

import ulna
from benchmarks.peers import SHARED, machine, paired_ratio, random_feed, take_turns
from benchmarks.speed import find_models, label, shapes_at_run
from ulna.backends.opencl.device import choose

USUAL_MODELS = ["mobilenet_v2_1.0_224_int8", "mobilenet_v1", "resnet8"]
SLOWEST_MOBILENET_V2 = 10  # times cpu's


def measure(path, options):
    """Prints a row, and returns opencl's time over cpu's."""
    start = time.perf_counter()
    model = ulna.load(
        path, backends=["opencl", "cpu", "reference"], device=options.device, half_precision=options.half_precision
    )
    loading = time.perf_counter() - start
    engines = {"opencl": model.run, "cpu": ulna.load(path).run}
    times = take_turns(engines, random_feed(model, shapes_at_run(path)), options.rounds)
    ratio = paired_ratio(times["opencl"], times["cpu"])
    medians = " | ".join(f"{statistics.median(each) * 1e3:.3f}" for each in times.values())
    print(f"| {label(path)} | {medians} | {ratio:.1f} | {loading:.1f} |", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=USUAL_MODELS)
    parser.add_argument("--device")
    parser.add_argument("--half-precision", action="store_true")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if not (paths := find_models(options.models)):
        parser.exit(1, f"There are no such models under {SHARED}. Set ULNA_SHARED, or name model files.\n")
    try:
        device = choose(ulna.devices(), options.device)
    except ulna.UlnaError as error:
        parser.exit(1, f"{error}\n")
    print(f"{machine()}\n{device.name} ({device.platform}), {device.compute_units} compute units\n")
    print("| Model | opencl, ms | cpu, ms | opencl over cpu | Load on opencl, s |\n| --- | ---: | ---: | ---: | ---: |")
    ratios = {path.name: measure(path, options) for path in paths}
    if any(ratio > SLOWEST_MOBILENET_V2 for name, ratio in ratios.items() if "mobilenet_v2" in name):
        return f"MobileNet v2 takes more than {SLOWEST_MOBILENET_V2} times as long as on cpu."
    return 0


if __name__ == "__main__":
    sys.exit(main())
