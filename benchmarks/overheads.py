"""What Ulna costs besides its kernels: a call, start-up, idle processor time, and growth with a model's size.

python -m benchmarks.overheads
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
from ai_edge_litert.interpreter import Interpreter

import ulna
from benchmarks.peers import litert, paired_ratio, random_feed
from benchmarks.serving import MOBILENET, MODELS, print_table
from tests.support.tflite_models import Op, Subgraph, given, result, write

FIRST_ANSWERS = {
    "Ulna": "import ulna, numpy; ulna.load(path).run(numpy.zeros((1, 224, 224, 3), 'uint8'))",
    "LiteRT": "from ai_edge_litert.interpreter import Interpreter; import numpy; i = Interpreter(path); "
    "i.allocate_tensors(); i.set_tensor(i.get_input_details()[0]['index'], numpy.zeros((1, 224, 224, 3), 'uint8')); "
    "i.invoke(); i.get_tensor(i.get_output_details()[0]['index'])",
}


def against(what, ours, theirs, unit, target):
    """A row from two lists of measurements that were taken in turns."""
    scale = {"µs": 1e6, "ms": 1e3, "MB": 1e-6}[unit]
    measured = " against ".join(f"{statistics.median(values) * scale:,.2f}" for values in (ours, theirs))
    return what, f"{measured} {unit}", f"{paired_ratio(ours, theirs):.2f}", target


def in_turns(first, second, rounds):
    return zip(*[(first(), second()) for _ in range(rounds)])


def one_operator(name, signature):
    x = np.ones((1, 16), np.float32)
    edges = [given(x, signature=signature)], [result(np.float32, shape=x.shape, signature=signature)]
    data = write(Subgraph([Op("RELU", *edges)]))
    peer = Interpreter(model_content=data, num_threads=1)
    peer.allocate_tensors()
    names = {"model": ulna.load(data), "peer": peer, "x": x}
    statements = "model.run(x)", "peer.set_tensor(0, x); peer.invoke(); peer.get_tensor(1)"
    ours, theirs = (timeit.Timer(statement, globals=names) for statement in statements)
    times = in_turns(lambda: ours.timeit(2000) / 2000, lambda: theirs.timeit(2000) / 2000, 50)
    return against(f"One operator, {name}: a run against LiteRT's", *times, "µs", "at most 1")


def first_answer(engine, cache, folder):
    """The seconds from before any import, and the sum of the peak resident bytes of the process and its workers."""
    script = f"import sys, time; path = sys.argv[1]; start = time.perf_counter(); {FIRST_ANSWERS[engine]}; "
    script += "print(time.perf_counter() - start, flush=True); sys.stdin.read()"
    # An installed package has its bytecode.
    settings = {"ULNA_CACHE": f"{folder}/{cache}", "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script, MOBILENET], env=os.environ | settings, **pipes) as child:
        seconds = float(child.stdout.readline())
        family = [child, *psutil.Process(child.pid).children(recursive=True)]
        statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in family)
    return seconds, sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) * 1024


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        for engine in FIRST_ANSWERS:
            first_answer(engine, "filled", folder)
        for state, caches, slowest, largest in [("an empty", "abc", 60, 350), ("a filled", ["filled"] * 7, 8, 130)]:
            runs = np.array([[first_answer(engine, cache, folder) for engine in FIRST_ANSWERS] for cache in caches])
            seconds, peaks = runs.T
            what = f"MobileNet v2 int8 with {state} cache"
            yield against(f"{what}: import to first answer, against LiteRT", *seconds, "ms", f"at most {slowest}")
            yield against(f"{what}: peak memory of all processes, against LiteRT", *peaks, "MB", f"{largest} MB")


def keyword_spotting():
    def processor_time(run, calls=25):
        start = time.process_time()
        for _ in range(calls):
            run(feed)
            time.sleep(0.032)
        return (time.process_time() - start) / calls

    path = MODELS / "mlperf_tiny_kws_int8.tflite"
    model, peer = ulna.load(path), litert(path, 1)
    feed = random_feed(model)
    times = in_turns(lambda: processor_time(model.run), lambda: processor_time(peer), 5)
    return against(
        "Keyword spotting every 32 ms: processor time, against LiteRT on one thread", *times, "µs", "at most 1"
    )


def network(batch=2, height=48, blocks=10):
    """Residual blocks of a depthwise and a pointwise convolution."""
    rng, b = np.random.default_rng(0), ulna.Builder()
    x = b.input("x", (batch, height, 48, 32))
    for _ in range(blocks):
        inner = b.relu(b.conv(x, rng.normal(0, 0.1, (32, 3, 3, 1)), padding="same", groups=32))
        x = x + b.conv(inner, rng.normal(0, 0.1, (32, 1, 1, 32)))
    return b.build(x)


def costs(source):
    """The processor seconds of a load and of a run, then the peak bytes that each allocates."""
    model = ulna.load(source, threads=1)
    feed = random_feed(model)
    loading = timeit.timeit(lambda: ulna.load(source, threads=1), timer=time.process_time, number=1)
    running = min(timeit.repeat(lambda: model.run(feed), timer=time.process_time, number=1, repeat=4))
    tracemalloc.start()
    fresh = ulna.load(source, threads=1)
    loaded, loading_peak = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    fresh.run(feed)
    running_peak = tracemalloc.get_traced_memory()[1] - loaded
    tracemalloc.stop()
    return loading, running, loading_peak, running_peak


def scaling():
    measures = [("time to load", "ms"), ("time to run", "ms"), ("memory to load", "MB"), ("memory to run", "MB")]
    for name, larger in [("batch", {"batch": 20}), ("pixels", {"height": 480}), ("nodes", {"blocks": 100})]:
        sources = network(**larger), network()
        found = np.array([[costs(source) for source in sources] for _ in range(3)])
        for (measure, unit), pairs in zip(measures, found.T):
            yield against(f"Ten times the {name}: {measure}", *pairs, unit, "at most 11")


def rows():
    yield one_operator("fixed shape", None)
    yield one_operator("free batch", (-1, 16))
    yield from start_up()
    yield keyword_spotting()
    yield from scaling()


if __name__ == "__main__":
    print_table(rows())
