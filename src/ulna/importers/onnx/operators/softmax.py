"""Softmax and its kin, and the logarithm that ends a log-softmax which is spelled out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.importers.onnx.call import Call
from ulna.importers.onnx.encodings import is_narrow
from ulna.importers.onnx.operators.elementwise import activate
from ulna.importers.onnx.table import translates
from ulna.ir.graph import Node, Tensor
from ulna.ir.op import check
from ulna.ir.quantization import Encoding
from ulna.ir.sizes import product
from ulna.ir.types import FLOAT32
from ulna.ops.compose import (
    cast,
    reduce,
    reshape,
)
from ulna.ops.conversion import Cast
from ulna.ops.reduction import ArgReduce, Reduce, Softmax

_LARGEST_HALF = 65504


def _rows(call: Call, x: Tensor, opset: int) -> tuple[Tensor, int]:
    """Before opset 13, softmax runs over its axis and all those after it."""
    axis = call.axis(x, -1 if opset >= 13 or call.op_type == "QLinearSoftmax" else 1)
    if opset >= 13:
        return x, axis
    return reshape(call.emit, x, (*x.shape[:axis], product(x.shape[axis:]))), axis


def softmax_of(call: Call, x: Tensor, opset: int, output: Encoding | None) -> Tensor:
    emit, is_log, output = call.emit, call.op_type == "LogSoftmax", output if is_narrow(x) else None
    rows, axis = _rows(call, x if output else call.real(x), opset)
    if output or not (is_log or rows.dtype == np.float16):
        return reshape(emit, emit.add(Softmax(axis, 1.0, is_log, output), rows), x.shape)
    check(rows.type.is_float, "it takes floats, not {}", rows.dtype)
    wide = cast(emit, rows, np.promote_types(rows.dtype, FLOAT32))
    shifted = call.subtract(wide, reduce(emit, wide, "max", [axis], True))
    if is_log:
        y = call.subtract(shifted, _log_of_exponentials(call, shifted, [axis]))
    else:
        y = _half_softmax(call, shifted, axis)
    return reshape(emit, cast(emit, y, rows.dtype), x.shape)


def _half_softmax(call: Call, shifted: Tensor, axis: int) -> Tensor:
    """The standard defines softmax as steps that each round to the input's type. A sum past its range stays wide."""

    def rounded(x: Tensor) -> Tensor:
        return cast(call.emit, cast(call.emit, x, np.float16), FLOAT32)

    powers = rounded(call.unary("exp", rounded(shifted)))
    sums = reduce(call.emit, powers, "sum", [axis], True)
    return call.divide(powers, call.select(call.binary("less", sums, _LARGEST_HALF), rounded(sums), sums))


def _log_of_exponentials(call: Call, shifted: Tensor, axes: Sequence[int]) -> Tensor:
    """`log(sum(exp(shifted)))`, where the largest element is 0. Leaving its 1 out of the sum keeps a tiny result."""
    is_peak = call.binary("equal", shifted, 0)
    others = reduce(call.emit, call.select(is_peak, 0, call.unary("exp", shifted)), "sum", axes, True)
    peaks = reduce(call.emit, cast(call.emit, is_peak, shifted.dtype), "sum", axes, True)
    return call.unary("log1p", call.add(others, call.subtract(peaks, 1)))


def _uncast(x: Tensor) -> Tensor:
    """`x` before any change of width, such as the rounding that follows each float16 operator."""
    while x.producer and isinstance(x.producer.op, Cast) and x.producer.inputs[0].type.is_float:
        x = x.producer.inputs[0]
    return x


def _producer(x: Tensor, title: str) -> Node | None:
    node = _uncast(x).producer
    return node if node and node.op.title == title else None


@translates("Log", takes="real")
def log(call: Call, x: Tensor) -> Tensor:
    """A log-softmax that is spelled out in small operators is as precise as the operator."""
    total = _producer(x, "reduce_sum")
    powers = total and _producer(total.inputs[0], "exp")
    shift = powers and _producer(powers.inputs[0], "subtract")
    peak = shift and _producer(shift.inputs[1], "reduce_max")
    if total and shift and peak and x.type.is_float and isinstance(total.op, Reduce):
        is_own_peak = _uncast(peak.inputs[0]) is _uncast(shift.inputs[0]) and peak.op == Reduce("max", total.op.axes)
        if is_own_peak and shift.output.dtype == x.dtype == peak.output.dtype:
            return _log_of_exponentials(call, shift.output, total.op.axes)
    return activate(call, "log", x)


@translates("Softmax", "LogSoftmax", keeps_half=True, takes="real")
def softmax(call: Call, x: Tensor) -> Tensor:
    return softmax_of(call, x, call.opset, call.wanted)


@translates("Hardmax")
def hardmax(call: Call, x: Tensor) -> Tensor:
    rows, axis = _rows(call, x, call.opset)
    best = call.emit.add(ArgReduce("max", axis), rows)
    hot = call.binary("equal", best, call.positions(rows.shape[axis], axis, rows.rank))
    return reshape(call.emit, cast(call.emit, hot, x.dtype), x.shape)
