"""A Fourier transform ahead of a filter bank."""

import numpy as np
import pytest

from tests.passes.rewriting import titles, weights
from ulna.ops.conversion import Cast
from ulna.ops.elementwise import Unary
from ulna.ops.products import FullyConnected
from ulna.ops.signal import Fft

REAL = Cast(np.dtype(np.float32))


def filtered(fft, part):
    def build(emit, x):
        spectrum = emit.add(part, emit.add(fft, x))
        return emit.add(FullyConnected(), spectrum, weights(emit, 5, spectrum.shape[-1]), weights(emit, 5))

    return build


@pytest.mark.parametrize("part", [REAL, Unary("real")])
@pytest.mark.parametrize("fft", [Fft(1, 16, one_sided=True), Fft(1, 15, one_sided=True), Fft(1, 12)])
def test_the_real_part_of_a_spectrum_folds_into_the_filters(fft, part):
    assert titles(filtered(fft, part), ("n", fft.length)) == "FullyConnected"


@pytest.mark.parametrize(
    ("fft", "part"),
    [(Fft(1, 16), Unary("abs")), (Fft(1, 16, inverse=True), REAL), (Fft(0, 16), REAL), (Fft(1, 20), REAL)],
)
def test_any_other_transform_stays(fft, part):
    assert titles(filtered(fft, part), (16, 16)).startswith("Fft")
