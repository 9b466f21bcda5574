"""What the operators over pictures share: the place of the channels, and the attributes of a sliding window."""

from __future__ import annotations

from dataclasses import replace

from ulna.importers.onnx.call import Call
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.sizes import Shape
from ulna.ops.compose import (
    move_axis,
)
from ulna.ops.window import Window


def channels_last(call: Call, x: Tensor) -> Tensor:
    check(x.rank >= 2, "{} has no channel axis", x.type)
    return move_axis(call.emit, x, 1, -1)


def channels_first(call: Call, x: Tensor) -> Tensor:
    return move_axis(call.emit, x, -1, 1)


def explicit_window(call: Call, kernel: tuple[int, ...]) -> Window:
    """The window as the attributes spell it out, whatever `auto_pad` says."""
    window = Window.valid(kernel, call.integers("strides", ()), call.integers("dilations", ()))
    window.output_space(window.spans)
    pads = call.integers("pads", ()) or (0,) * 2 * len(kernel)
    check(len(pads) == 2 * len(kernel), "there are {} pads for {} spatial axes", len(pads), len(kernel))
    return replace(window, padding=tuple(zip(pads, pads[len(kernel) :])))


def padding_mode(call: Call) -> str:
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"


def window_over(call: Call, space: Shape, kernel: tuple[int, ...]) -> Window:
    check(len(kernel) == len(space), "the kernel {} does not fit {} spatial axes", list(kernel), len(space))
    window, mode = explicit_window(call, kernel), padding_mode(call)
    if mode == "VALID":
        return replace(window, padding=((0, 0),) * len(kernel))
    return window if mode == "NOTSET" else window.same(space, odd_first=mode == "SAME_LOWER")
