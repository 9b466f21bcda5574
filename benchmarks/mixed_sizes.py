"""Times 200 calls of mixed sizes beside ONNX Runtime, after one first call and with an empty cache.

python -m benchmarks.mixed_sizes
"""

import os
import resource
import tempfile
import time

import numpy as np

import ulna
from benchmarks.peers import SHARED, machine, onnx_runtime, random_feed

CALLS = 200


def sentence(rng):
    return [1, int(rng.integers(4, 129))]


def page(rng):
    return [1, 3, *(32 * rng.integers(5, 21, 2)).tolist()]


def measure(path, draw_shape):
    """Each engine's total seconds. They take turns on each input, on one thread, so that neither spins beside."""
    model, rng = ulna.load(path, threads=1), np.random.default_rng(0)
    engines = {"Ulna": model.run, "ONNX Runtime": onnx_runtime(path, 1)}
    totals, shapes = dict.fromkeys(engines, 0.0), set()
    for call in range(CALLS + 1):
        shape = draw_shape(rng)
        feed = random_feed(model, {info.name: shape for info in model.inputs})
        shapes.add(tuple(shape))
        for name, run in engines.items():
            start = time.perf_counter()
            run(feed)
            totals[name] += (time.perf_counter() - start) * bool(call)
    return totals["Ulna"], totals["ONNX Runtime"], len(shapes)


def main():
    print(machine(), end="\n\n")
    print("| Model | Distinct sizes | Ulna, s | ONNX Runtime, s | Ulna over ONNX Runtime | Peak of both, MB |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, draw_shape in (("minilm_l6_v2_dynamic_int8", sentence), ("ppocr_v4_det_float32", page)):
        with tempfile.TemporaryDirectory() as os.environ["ULNA_CACHE"]:
            own, peer, count = measure(SHARED / f"models/onnx/{name}.onnx", draw_shape)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"| {name} | {count} | {own:.2f} | {peer:.2f} | {own / peer:.2f} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
