"""The errors of the cpu backend's float functions, in units in the last place."""

import math

import numpy as np

import ulna

_SMALLEST_NORMAL = 1.2e-38

# Each function in float64, and the largest argument that its bound is stated for.
FUNCTIONS = {
    "exp": (np.exp, math.inf),
    "log": (np.log, math.inf),
    "tanh": (np.tanh, math.inf),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), math.inf),
    "erf": (lambda x: np.fromiter(map(math.erf, x.tolist()), float), math.inf),
    "sin": (np.sin, 1e6),
    "cos": (np.cos, 1e6),
}


def arguments(step):
    """Every `step`th float32, and those next to the multiples of pi/2, where sines and cosines are hardest."""
    for first in range(0, 2**32, step << 20):
        yield np.arange(first, min(first + (step << 20), 2**32), step).astype(np.uint32).view(np.float32)
    yield (np.arange(int(2e6 / math.pi)) * (math.pi / 2)).astype(np.float32)


def largest_error(name, step):
    """The error, and the argument that gives it."""
    exact, reach = FUNCTIONS[name]
    b = ulna.Builder()
    model = ulna.load(b.build(b.unary(name, b.input("x", ["n"]))), backends=["cpu"], threads=1)
    worst = (0.0, 0.0)
    for chunk in arguments(step):
        x = chunk[np.abs(chunk) <= reach]
        if not x.size:
            continue
        with np.errstate(all="ignore"):
            got, want = model.run(x)["output"], exact(x.astype(float))
            rounded = want.astype(np.float32)
            errors = np.abs(got - want) / np.spacing(np.abs(rounded))
        is_right = (
            (got == rounded) | (np.isnan(got) & np.isnan(want)) | ((got == 0) & (np.abs(want) < _SMALLEST_NORMAL))
        )
        errors = np.where(is_right, 0, np.nan_to_num(errors, nan=math.inf))
        worst = max(worst, (float(errors.max()), float(x[errors.argmax()])))
    return worst
