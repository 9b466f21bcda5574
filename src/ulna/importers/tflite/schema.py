"""The numbers and layouts of TFLite's schema: operator codes, tensor types and options."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ulna.importers.tflite.flatbuffer import Table

_BUILTINS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE
    STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE
    STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG
    STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT
    STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
BUILTIN_NAMES = dict(enumerate(_BUILTINS.split()))


class ElementType(NamedTuple):
    """A tensor type. `dtype` is None if Ulna has none for it. A type with `bits` is widened to `dtype` at load."""

    name: str
    dtype: np.dtype | None = None
    bits: int = 0


def _plain(name: str) -> ElementType:
    return ElementType(name, np.dtype(name))


ELEMENT_TYPES = dict(
    enumerate(
        [
            *map(_plain, ["float32", "float16", "int32", "uint8", "int64"]),
            ElementType("string"),
            *map(_plain, ["bool", "int16", "complex64", "int8", "float64", "complex128", "uint64"]),
            ElementType("resource", np.dtype(np.int32)),  # A handle is a constant that numbers its variable.
            ElementType("variant"),
            *map(_plain, ["uint32", "uint16"]),
            ElementType("int4", np.dtype(np.int8), 4),
            ElementType("bfloat16", np.dtype(np.float32), 16),
            ElementType("int2", np.dtype(np.int8), 2),
            ElementType("uint4", np.dtype(np.uint8), 4),
            ElementType("float8_e4m3fn"),
            ElementType("float8_e5m2"),
        ]
    )
)

SECOND_UNION = 256  # added to the tags of `BuiltinOptions2`, to keep them apart from those of `BuiltinOptions`

# For each options table: its tag in the union, and its fields in slot order as `name:type` or `name:type=default`.
# A type is a `struct` code, "s" for a string, or "*" and a code for a vector.
OPTIONS = {
    "Conv2D": (1, "padding:b stride_w:i stride_h:i activation:b dilation_w:i=1 dilation_h:i=1"),
    "DepthwiseConv2D": (2, "padding:b stride_w:i stride_h:i multiplier:i activation:b dilation_w:i=1 dilation_h:i=1"),
    "Pool2D": (5, "padding:b stride_w:i stride_h:i filter_w:i filter_h:i activation:b"),
    "SVDF": (6, "rank:i activation:b"),
    "RNN": (7, "activation:b"),
    "FullyConnected": (8, "activation:b weights_format:b keep_num_dims:?"),
    "Softmax": (9, "beta:f"),
    "Concatenation": (10, "axis:i activation:b"),
    "Add": (11, "activation:b"),
    "L2Norm": (12, "activation:b"),
    "LocalResponseNormalization": (13, "radius:i bias:f alpha:f beta:f"),
    "LSTM": (14, "activation:b cell_clip:f projection_clip:f kernel_type:b"),
    "ResizeBilinear": (15, "new_height:i new_width:i align_corners:? half_pixel_centers:?"),
    "Reshape": (17, "new_shape:*i"),
    "SpaceToDepth": (19, "block_size:i"),
    "Mul": (21, "activation:b"),
    "Gather": (23, "axis:i batch_dims:i"),
    "Reducer": (27, "keep_dims:?"),
    "Sub": (28, "activation:b"),
    "Div": (29, "activation:b"),
    "Squeeze": (30, "squeeze_dims:*i"),
    "SequenceRNN": (31, "time_major:? activation:b"),
    "StridedSlice": (32, "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?"),
    "TransposeConv": (49, "padding:b stride_w:i stride_h:i activation:b"),
    "FakeQuant": (58, "min:f max:f num_bits:i narrow_range:?"),
    "Pack": (59, "values_count:i axis:i"),
    "OneHot": (61, "axis:i"),
    "Unpack": (64, "num:i axis:i"),
    "BidirectionalSequenceLSTM": (69, "activation:b cell_clip:f projection_clip:f merge_outputs:? time_major:?=1"),
    "BidirectionalSequenceRNN": (70, "time_major:? activation:b merge_outputs:?"),
    "UnidirectionalSequenceLSTM": (71, "activation:b cell_clip:f projection_clip:f time_major:?"),
    "ResizeNearestNeighbor": (74, "align_corners:? half_pixel_centers:?"),
    "LeakyRelu": (75, "alpha:f"),
    "MirrorPad": (77, "mode:b"),
    "ReverseSequence": (87, "seq_dim:i batch_dim:i"),
    "If": (92, "then_subgraph:i else_subgraph:i"),
    "While": (93, "cond_subgraph:i body_subgraph:i"),
    "DepthToSpace": (94, "block_size:i"),
    "BatchMatMul": (101, "adj_x:? adj_y:?"),
    "Cumsum": (102, "exclusive:? reverse:?"),
    "CallOnce": (103, "init_subgraph:i"),
    "Conv3D": (
        106,
        "padding:b stride_d:i stride_w:i stride_h:i activation:b dilation_d:i=1 dilation_w:i=1 dilation_h:i=1",
    ),
    "VarHandle": (111, "container:s shared_name:s"),
    "Random": (114, "seed:q seed2:q"),
    "Bucketize": (115, "boundaries:*f"),
    "Gelu": (116, "approximate:?"),
    "StableHLOComposite": (SECOND_UNION + 21, "name:s decomposition_subgraph:i"),
}


@functools.cache
def _layouts() -> dict[int, list[tuple[str, str, int]]]:
    def field(text: str) -> tuple[str, str, int]:
        name, code, *default = text.replace("=", ":").split(":")
        return name, code, int(*default)

    return {tag: [field(text) for text in fields.split()] for tag, fields in OPTIONS.values()}


def read_options(kind: str, tag: int, table: Table | None) -> SimpleNamespace:
    """An operator's options. As in LiteRT, a table that is missing or of another kind gives the defaults."""
    expected = OPTIONS[kind][0]
    values: dict[str, object] = {}
    for slot, (name, code, default) in enumerate(_layouts()[expected]):
        if table is None or tag != expected:
            values[name] = "" if code == "s" else () if code[0] == "*" else default
        elif code == "s":
            values[name] = table.string(slot)
        else:
            values[name] = (
                tuple(table.array(slot, code[1]).tolist()) if code[0] == "*" else table.scalar(slot, code, default)
            )
    return SimpleNamespace(**values)
