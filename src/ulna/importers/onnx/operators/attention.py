"""The transformer operators that ONNX Runtime's optimizer and its weight quantizer write."""

from __future__ import annotations

import math

import numpy as np

from ulna.errors import UnsupportedError
from ulna.importers.onnx.call import Call
from ulna.importers.onnx.operators.products import multiply_matrices
from ulna.importers.onnx.table import translates
from ulna.ir.graph import Tensor
from ulna.ir.limits import check_limit
from ulna.ir.op import check
from ulna.ir.sizes import ceil_div
from ulna.ir.types import INT32
from ulna.ops.compose import cast, expand_axes, reduce, reshape, split, transpose
from ulna.ops.indexing import Gather
from ulna.ops.products import FullyConnected
from ulna.ops.reduction import Normalize, Softmax


@translates("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    call: Call,
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    places: Tensor | None = None,
    segments: Tensor | None = None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    mask: Tensor | None = None,
    place_ids: Tensor | None = None,
) -> list[Tensor]:
    emit = call.emit
    check(words and places and scale and offset and ids.rank == 2, "it needs [batch, tokens], tables and a scale")
    check(bool(segments) == bool(segment_ids), "segment numbers and their table come together")
    assert words and places
    total = call.add(
        emit.add(Gather(0), words, ids), emit.add(Gather(0), places, place_ids or call.positions(ids.shape[1]))
    )
    if segments and segment_ids:
        total = call.add(total, emit.add(Gather(0), segments, segment_ids))
    y = call.affine(emit.add(Normalize("layer", call.number("epsilon", 1e-12)), total), scale, offset)
    counted = call.binary("equal", mask, 1) if mask else call.binary("not_equal", ids, ids)
    return [y, reduce(emit, cast(emit, counted, INT32), "sum", [1], False), total]


@translates("com.microsoft.Attention", note="encoders only: no past, causal mask or rotation")
def attention(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
) -> Tensor:
    if past or past_length or call.gives(1) or call.flag("unidirectional") or call.flag("do_rotary"):
        raise UnsupportedError("a past, a causal mask and rotation are not implemented; use the unoptimized model")
    emit, heads = call.emit, call.integer("num_heads")
    check(x.rank == 3 and weights.rank == 2 and heads > 0, "{} and {} heads do not fit {}", weights.type, heads, x.type)
    widths = call.integers("qkv_hidden_sizes", ()) or (int(weights.shape[1]) // 3,) * 3
    check(len(widths) == 3 and sum(widths) == weights.shape[1] and min(widths) >= heads, "its widths do not fit")
    projected = emit.add(FullyConnected(), x, transpose(emit, weights, (1, 0)), *filter(None, [bias]))
    query, key, value = (
        transpose(emit, reshape(emit, part, (*x.shape[:2], heads, width // heads)), order)
        for part, width, order in zip(
            split(emit, projected, 2, widths), widths, [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)]
        )
    )
    scale = call.number("scale", 0.0) or 1 / math.sqrt(widths[0] // heads)
    scores = call.affine(multiply_matrices(call, query, key), scale, score_bias)
    if mask:
        blocked = call.scalar(call.number("mask_filter_value", -10000.0), x.dtype)
        scores = call.add(scores, call.select(_visible(call, mask, x), 0, blocked))
    mixed = multiply_matrices(call, emit.add(Softmax(3), scores), value)
    return reshape(emit, transpose(emit, mixed, (0, 2, 1, 3)), (*x.shape[:2], widths[2]))


def _visible(call: Call, mask: Tensor, x: Tensor) -> Tensor:
    """From lengths, or a mask over keys or over queries and keys, to one over [batch, heads, queries, keys]."""
    if mask.rank in (2, 3):
        return expand_axes(call.emit, call.binary("greater", mask, 0), [1, 2][: 4 - mask.rank])
    if mask.rank != 1 or (isinstance(x.shape[0], int) and mask.shape != x.shape[:1]):
        raise UnsupportedError(f"a mask of {mask.type} is not implemented")
    lengths = reshape(call.emit, mask, (x.shape[0], 1, 1, 1))
    return call.binary("less", call.positions(x.shape[1], dtype=mask.dtype), lengths)


@translates("com.microsoft.MatMulNBits", note="the weights are widened to floats at load")
def matmul_bits(
    call: Call,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    depth, outputs, block, bits = (
        call.integer("K"),
        call.integer("N"),
        call.integer("block_size"),
        call.integer("bits", 4),
    )
    if groups or bits not in (2, 4, 8) or call.flag("weight_prepacked"):
        raise UnsupportedError("weights must have 2, 4 or 8 bits, lie in consecutive blocks, and not be prepacked")
    check(min(depth, outputs, block) > 0, "its sizes must be positive")
    check_limit(call.emit.limits, "memory", 4 * outputs * (depth + block), "the size in bytes of the widened weights")
    blocks = int(ceil_div(depth, block))

    def unpacked(tensor: Tensor, *shape: int) -> np.ndarray:
        data = call.value(tensor, "the weights").reshape(*shape[:-1], -1)
        if data.dtype != np.uint8:
            return data
        fields = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
        return fields.reshape(*shape[:-1], -1)[..., : shape[-1]]

    centres = unpacked(zero_points, outputs, blocks)[..., None] if zero_points else 2 ** (bits - 1)
    steps = unpacked(packed, outputs, blocks, block).astype(x.dtype) - centres
    real = (steps * call.value(scales, "the scales").reshape(outputs, blocks, 1)).reshape(outputs, -1)[:, :depth]
    return call.emit.add(FullyConnected(), x, call.emit.constant(real, x.dtype), *filter(None, [bias]))
