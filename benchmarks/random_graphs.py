"""Runs seeded random graphs, and reports each whose answers depend on the optimizer or on the backend.

python benchmarks/random_graphs.py --count 10000
python benchmarks/random_graphs.py --first 123 --count 1 --show
"""

import argparse
import faulthandler
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.random_graphs import RandomGraph, differences

# Each is compared with `reference` without the optimizer.
CHECKS = {
    "optimizer": {"backends": ["reference"]},
    "cpu": {"threads": 2},
    "cpu-unoptimized": {"optimize": False, "threads": 1},
}


def problems(model, checks):
    for check in checks:
        try:
            yield from (f"{check}: {line}" for line in differences(model, **CHECKS[check])[:1])
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            yield f"{check}: {error!r} at {Path(place.filename).name}:{place.lineno}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200, help="how many seeds to run")
    parser.add_argument("--check", choices=CHECKS, action="append", help="may be repeated; default: optimizer and cpu")
    parser.add_argument("--show", action="store_true", help="print each graph before it runs")
    options = parser.parse_args()
    faulthandler.enable()
    failed = 0
    for seed in range(options.first, options.first + options.count):
        model = RandomGraph(seed)
        if options.show:
            print(f"seed {seed}\n{model}", flush=True)
        found = list(problems(model, options.check or ["optimizer", "cpu"]))
        for line in found:
            print(f"seed {seed}, {line}", flush=True)
        failed += bool(found)
    print(f"{failed} of {options.count} graphs differ")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
