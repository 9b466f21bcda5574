"""Fourier transforms and mel filters. ONNX holds a complex number as a last axis of size 2."""

from __future__ import annotations

import numpy as np

from ulna.importers.onnx.call import Call
from ulna.importers.onnx.table import translates
from ulna.ir.graph import Tensor
from ulna.ir.op import check, check_axis
from ulna.ir.sizes import require_at_least, require_equal
from ulna.ir.types import FLOAT32
from ulna.ops.compose import cast, expand_axes, split, squeeze_axes, stack
from ulna.ops.indexing import Gather
from ulna.ops.signal import Fft


def _transform(call: Call, x: Tensor, op: Fft) -> Tensor:
    emit = call.emit
    check(x.type.is_float and int(x.shape[-1]) in (1, 2), "the last axis of {} must have size 1 or 2", x.type)
    wide = cast(emit, x, np.promote_types(x.dtype, FLOAT32))
    parts = [squeeze_axes(emit, part, [-1]) for part in split(emit, wide, -1, [1] * int(x.shape[-1]))]
    y = emit.add(op, call.binary("complex", *parts) if len(parts) == 2 else parts[0])
    results = [y] if y.type.is_float else [call.unary("real", y), call.unary("imag", y)]
    return cast(emit, stack(emit, results, -1), x.dtype)


@translates("DFT")
def dft(call: Call, x: Tensor, length: Tensor | None = None, given_axis: Tensor | None = None) -> Tensor:
    axis = call.single(given_axis, "the axis") if given_axis else call.integer("axis", -2 if call.opset >= 20 else 1)
    axis, inverse, one_sided = check_axis(axis, x.rank), call.flag("inverse"), call.flag("onesided")
    natural = 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]
    return _transform(call, x, Fft(axis, call.size(length, "the length") if length else natural, inverse, one_sided))


@translates("STFT")
def stft(call: Call, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None) -> Tensor:
    x = expand_axes(call.emit, x, [2]) if x.rank == 2 else x
    check(x.rank == 3 and (window is None or window.rank == 1), "it takes [batch, samples, 1 or 2] and a vector")
    hop = require_at_least(call.size(step, "the frame step"), 1, "the frame step")
    width = call.size(length, "the frame length") if length else window.shape[0] if window else x.shape[1]
    count = (require_at_least(x.shape[1], width, "the signal's length") - width) // hop + 1
    places = call.add(call.multiply(call.positions(count, 0, 2), hop), call.positions(width, 1, 2))
    frames = call.emit.add(Gather(1), x, places)
    if window:
        require_equal(window.shape[0], width, "the lengths of the window and of a frame")
        # Products rounded to float32 can cancel to exactly 0 in a steady signal. Vocoders divide by the result.
        wide = (cast(call.emit, each, np.float64) for each in (frames, expand_axes(call.emit, window, [1])))
        frames = call.multiply(*wide)
    return cast(call.emit, _transform(call, frames, Fft(2, width, False, call.flag("onesided", True))), x.dtype)


@translates("MelWeightMatrix")
def mel_weights(call: Call, bands: Tensor, length: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    count, size, samples, low, high = (call.single(x, "a setting") for x in (bands, length, rate, lowest, highest))
    check(min(count, size, samples) > 0 and 0 <= low <= high < np.inf, "its settings are out of range")
    call.emit.budget.require(int(32 * size * count), "the mel filters")
    low, high = (2595 * np.log10(1 + hertz / 700) for hertz in (low, high))
    corners = 700 * (10 ** ((low + np.arange(count + 2) * ((high - low) / (count + 2))) / 2595) - 1)
    places, bins = (size + 1) * corners // samples, np.arange(size // 2 + 1)[:, None]
    left, centre, right = places[:-2], places[1:-1], places[2:]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    triangles = np.where(bins == centre, 1, np.maximum(np.minimum(rising, falling), 0))
    return call.emit.table(triangles, call.dtype("output_datatype", FLOAT32))
