"""RNN and SVDF, and what all recurrent layers share: their layouts, their state and their two directions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ulna.importers.tflite.call import FLOAT_WEIGHTED, WEIGHTED, Call, activate, binary, operator
from ulna.importers.tflite.operators.products import bias_at, weights_for
from ulna.ir.graph import Tensor
from ulna.ir.op import check
from ulna.ir.sizes import Shape, require_equal
from ulna.ops import flow
from ulna.ops.compose import concat, expand_axes, move_axis, reshape, slice_axis, squeeze_axes
from ulna.ops.emitter import Emitter
from ulna.ops.products import Conv, FullyConnected
from ulna.ops.window import Window


def read_state(call: Call, position: int, shape: Shape) -> Tensor:
    declared = call.declared_input(position)
    check(declared.is_variable, f"its state, {declared}, is not a variable")
    return call.scope.translation.variables.read_tensor(call.emit, declared, shape)


def write_state(call: Call, position: int, value: Tensor) -> None:
    call.scope.translation.variables.values[call.declared_input(position)] = value


def sequence_at(call: Call, position: int) -> Tensor:
    """An input as [time, batch, features]. The operators that take one step have no `time_major` option."""
    if not hasattr(call.options, "time_major"):
        return expand_axes(call.emit, call.input(position, rank=2), [0])
    x = call.input(position, rank=3)
    return x if call.options.time_major else _swap_time_and_batch(call.emit, x)


def as_output(call: Call, sequence: Tensor) -> Tensor:
    """The inverse of `sequence_at`."""
    if not hasattr(call.options, "time_major"):
        return squeeze_axes(call.emit, sequence, [0])
    return sequence if call.options.time_major else _swap_time_and_batch(call.emit, sequence)


def _swap_time_and_batch(emit: Emitter, x: Tensor) -> Tensor:
    first, second, features = x.shape
    return reshape(emit, x, (second, first, features)) if 1 in (first, second) else move_axis(emit, x, 0, 1)


def both_directions(
    call: Call, auxiliary: int, auxiliary_weights: int, layer: Callable[[Sequence[Tensor], bool], Tensor]
) -> list[Tensor]:
    """Runs `layer(inputs, backwards)` each way. An auxiliary input without weights is the backward layer's input."""
    forward = backward = [sequence_at(call, 0)]
    if call.optional(auxiliary) and call.optional(auxiliary_weights):
        forward = backward = [*forward, sequence_at(call, auxiliary)]
    elif call.optional(auxiliary):
        backward = [sequence_at(call, auxiliary)]
    outputs = [as_output(call, layer(forward, False)), as_output(call, layer(backward, True))]
    return [concat(call.emit, outputs, -1)] if call.options.merge_outputs else outputs


def _rnn_layer(call: Call, inputs: Sequence[Tensor], backwards: bool = False) -> Tensor:
    """The node's inputs hold, for each direction, the weights, the recurrent weights, the bias and the state."""
    emit, x, first = call.emit, inputs[0], 1 + 4 * backwards
    check(x.type.is_float, f"the input must be float, not {x.dtype}")
    driven = emit.add(FullyConnected(), x, weights_for(call, x, first, rank=2), *bias_at(call, first + 2))
    for extra in inputs[1:]:
        product = emit.add(FullyConnected(), extra, weights_for(call, x, 10 + backwards, rank=2))
        driven = binary(emit, "add", driven, product)
    recurrent = weights_for(call, x, first + 1, rank=2)
    require_equal(recurrent.shape[0], driven.shape[2], "the numbers of units")

    def cell(inner: Emitter, tensors: list[Tensor]) -> list[Tensor]:
        hidden, row, weights = tensors
        total = binary(inner, "add", row, inner.add(FullyConnected(), hidden, weights))
        return [activate(inner, total, call.options.activation)] * 2

    state = read_state(call, first + 3, driven.shape[1:])
    last, outputs = flow.scan(emit, [driven], [state], [recurrent], cell, backwards)
    write_state(call, first + 3, last)
    return outputs


@operator("RNN", FLOAT_WEIGHTED, "RNN")
@operator("UNIDIRECTIONAL_SEQUENCE_RNN", FLOAT_WEIGHTED, "SequenceRNN")
def _rnn(call: Call) -> Tensor:
    return as_output(call, _rnn_layer(call, [sequence_at(call, 0)]))


@operator("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT_WEIGHTED, "BidirectionalSequenceRNN")
def _bidirectional_rnn(call: Call) -> list[Tensor]:
    return both_directions(call, 9, 10, lambda inputs, backwards: _rnn_layer(call, inputs, backwards))


@operator("SVDF", WEIGHTED, "SVDF")
def _svdf(call: Call) -> Tensor:
    """Each filter remembers its last features. A unit sums `rank` filters over time, which is a grouped convolution."""
    emit, x, rank = call.emit, call.input(0, rank=2), call.options.rank
    feature_weights, time_weights = weights_for(call, x, 1, rank=2), weights_for(call, x, 2, rank=2)
    batch, filters, memory = x.shape[0], int(time_weights.shape[0]), time_weights.shape[1]
    check(0 < rank <= filters and filters % rank == 0, f"{filters} filters do not form units of rank {rank}")
    past = read_state(call, 4, (batch, filters, memory))
    features = emit.add(FullyConnected(past.type.encoding(call.rounding)), x, feature_weights)
    recent = concat(emit, [slice_axis(emit, past, 2, 1, memory - 1), expand_axes(emit, features, [2])], 2)
    write_state(call, 4, recent)
    units = filters // rank
    weights = reshape(emit, time_weights, (units, 1, 1, rank * memory))
    op = Conv(Window.valid((1, 1)), units, call.encoding)
    sums = emit.add(op, reshape(emit, recent, (batch, 1, 1, filters * memory)), weights, *bias_at(call, 3))
    result = reshape(emit, sums, (batch, units))
    # LiteRT's integer kernel leaves the activation to the range of the output.
    return result if result.quantization else call.activated(result)
