"""Tries damaged TFLite files. Each must run or raise `UlnaError`, in good time.

Run from the repository's root: python -m benchmarks.mutate_tflite --count 100000
"""

import argparse
import signal
import sys
import traceback
from collections import Counter

from tests.support.tflite_mutations import damaged_model, try_damaged_model


class Hang(BaseException):
    """Raised in an attempt that takes too long."""


def interrupt(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--backends", default="reference", help="comma-separated")
    parser.add_argument("--seconds", type=float, default=10, help="processor time after which an attempt is a hang")
    arguments = parser.parse_args()
    signal.signal(signal.SIGPROF, interrupt)
    outcomes, places = Counter(), set()
    for seed in range(arguments.first, arguments.first + arguments.count):
        signal.setitimer(signal.ITIMER_PROF, arguments.seconds)
        try:
            outcomes[try_damaged_model(seed, arguments.backends.split(","))] += 1
        except (Exception, Hang) as error:
            outcomes["FAULT"] += 1
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/ulna/" in frame.filename]
            place = " < ".join(f"{frame.filename.split('/ulna/')[-1]}:{frame.lineno}" for frame in frames[:-4:-1])
            if place not in places:
                places.add(place)
                print(f"seed {seed} ({damaged_model(seed)[0].name}): {error!r:.150} at {place}", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(outcomes))
    return 1 if places else 0


if __name__ == "__main__":
    sys.exit(main())
