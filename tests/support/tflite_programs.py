"""Small TFLite models with several subgraphs, variables, packed storage or detection, as `Case`s."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.support.tflite_models import Op, Subgraph, constant, given, ints, options, result
from tests.support.tflite_samples import F32, I32, Case


def floats(*shape, **more):
    return result(F32, shape=shape, **more)


def counter(limit, grows=False):
    """`for i in range(limit): x = x * 0.5 + step`, where `limit` is a tensor. If it `grows`, x doubles in length."""

    def parameters():
        return [result(I32), floats(3, signature=(-1,) if grows else None), result(I32), floats(3)]

    i, x, count, step = given_to_test = parameters()
    test = Subgraph([Op("LESS", [i, count], [result(bool)])], given_to_test)
    i, x, count, step = given_to_body = parameters()
    next_i, half, next_x = result(I32), floats(3), floats(3)
    update = (
        Op("CONCATENATION", [half, x], [next_x], options("Concatenation"))
        if grows
        else Op("ADD", [half, step], [next_x])
    )
    ops = [Op("ADD", [i, ints(1)], [next_i]), Op("MUL", [x, constant(F32(0.5))], [half]), update]
    body = Subgraph(ops, given_to_body, [next_i, next_x, count, step])
    inputs, outputs = [ints(0), given(F32([1, 2, 3])), limit, given(F32([0.1, -1, 4]))], parameters()
    loop = Op("WHILE", inputs, outputs, options("While", condSubgraphIndex=1, bodySubgraphIndex=2))
    return [Subgraph([loop], outputs=outputs[:2]), test, body]


def choice(condition):
    """`tanh(x) if condition else x[:2]`, whose shape depends on the branch."""
    a, b = floats(4), floats(4)
    table = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    return [
        Subgraph([Op("IF", [condition, given(F32([1, -2, 3, 0.5]))], [floats(4, signature=(-1,))], table)]),
        Subgraph([Op("TANH", [a], [floats(4)])], [a]),
        Subgraph([Op("SLICE", [b, ints([0]), ints([2])], [floats(2)])], [b]),
    ]


def switch(index):
    """One of three functions of x."""
    table = options("StablehloCase", branchSubgraphIndices=[1, 2, 3])
    branches = [Subgraph([Op(name, [x := floats(4)], [floats(4)])], [x]) for name in ("TANH", "NEG", "ABS")]
    return [Subgraph([Op("STABLEHLO_CASE", [index, given(F32([1, -2, 3, 0.5]))], [floats(4)], table)]), *branches]


def handle(name="total"):
    resource = result(I32, element="resource")
    return resource, Op("VAR_HANDLE", [], [resource], options("VarHandle", container="", sharedName=name))


def _add_to(resource, x):
    before, after = floats(2), floats(2)
    return [
        Op("READ_VARIABLE", [resource], [before]),
        Op("ADD", [before, x], [after]),
        Op("ASSIGN_VARIABLE", [resource, after], []),
    ]


def accumulator(inside=None, control=None):
    """Adds its input to a variable that starts at [10, 20]: directly, or in an "IF" or a "WHILE" under `control`."""
    resource, declare = handle()
    initializer = Subgraph([declare, Op("ASSIGN_VARIABLE", [resource, constant(F32([10, 20]))], [])])
    x, (resource, declare), others = given(F32([1, 2.5])), handle(), []
    ops = _add_to(resource, x)
    if inside == "IF":
        (own, declare_own), y, z = handle(), floats(2), floats(2)
        others = [
            Subgraph([declare_own, *_add_to(own, y), Op("NEG", [y], [floats(2)])], [y]),
            Subgraph([Op("ABS", [z], [floats(2)])], [z]),
        ]
        ops = [Op("IF", [control, x], [floats(2)], options("If", thenSubgraphIndex=2, elseSubgraphIndex=3))]
    if inside == "WHILE":

        def parameters():
            return [result(I32), result(I32, element="resource"), floats(2)]

        tested, (left, own, y), fewer = parameters(), parameters(), result(I32)
        test = Subgraph([Op("GREATER", [tested[0], ints(0)], [result(bool)])], tested)
        others = [
            test,
            Subgraph([*_add_to(own, y), Op("SUB", [left, ints(1)], [fewer])], [left, own, y], [fewer, own, y]),
        ]
        ops = [
            Op(
                "WHILE",
                [control, resource, x],
                parameters(),
                options("While", condSubgraphIndex=2, bodySubgraphIndex=3),
            )
        ]
    once = Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    return [Subgraph([once, declare, *ops, Op("READ_VARIABLE", [resource], [floats(2)])]), initializer, *others]


def composite(callee=1):
    x, y = floats(2, 3), floats(2, 3)
    table = options("StableHLOComposite", name="test.swish", decompositionSubgraphIndex=callee, compositeAttributes=[0])
    return [
        Subgraph(
            [Op("STABLEHLO_COMPOSITE", [given(np.arange(-3, 3, dtype=F32).reshape(2, 3))], [floats(2, 3)], table)]
        ),
        Subgraph([Op("LOGISTIC", [x], [y]), Op("MUL", [x, y], [floats(2, 3)])], [x]),
    ]


def sparse(dense, block=None):
    """A matrix in compressed rows, of single elements or of blocks."""
    height, width = block or (1, 1)
    tiles = dense.reshape(len(dense) // height, height, -1, width).transpose(0, 2, 1, 3)
    is_stored = tiles.any((2, 3))
    segments = schema.Int32VectorT(np.concatenate([[0], is_stored.sum(1).cumsum()]).tolist())
    columns = schema.Uint8VectorT(np.nonzero(is_stored)[1].tolist())
    levels = [schema.DimensionMetadataT(0, len(tiles)), schema.DimensionMetadataT(1, 0, 1, segments, 3, columns)]
    levels += [schema.DimensionMetadataT(0, size) for size in block or ()]
    layout = schema.SparsityParametersT(list(range(len(levels))), [0, 1] if block else [], levels)
    return constant(dense, stored=tiles[is_stored].tobytes(), sparsity=layout)


def densified(dtype, block):
    rng = np.random.default_rng(1)
    dense = (rng.integers(1, 99, (4, 12)) * (rng.random((4, 12)) < 0.2)).astype(dtype)
    weights = result(dtype, shape=(4, 12))
    ops = [Op("DENSIFY", [sparse(dense, block)], [weights]), Op("CAST", [weights], [floats(4, 12)])]
    return [Subgraph([*ops, Op("ADD", [ops[1].outputs[0], given(rng.random(12, F32))], [floats(4, 12)])])]


def detector(regular, declared=F32):
    rng = np.random.default_rng(2)
    settings = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2, "use_regular_nms": regular}
    settings |= {
        "nms_score_threshold": 0.1,
        "nms_iou_threshold": 0.5,
        "y_scale": 10.0,
        "x_scale": 10.0,
        "h_scale": 5.0,
        "w_scale": 5.0,
    }
    inputs = [
        given(rng.random((1, 20, 4), F32)),
        given(rng.random((1, 20, 3), F32)),
        constant(rng.random((20, 4), F32)),
    ]
    return [
        Subgraph(
            [
                Op(
                    "TFLite_Detection_PostProcess",
                    inputs,
                    [result(declared) for _ in range(4)],
                    flexbuffers.Dumps(settings),
                )
            ]
        )
    ]


def computed_bounds():
    """Slices and reshapes by a count that only the data reveals."""
    x = given(np.linspace(-1, 2, 120, dtype=F32).reshape(10, 12))
    sums, flags, numbers, count, shape = floats(), result(bool), result(I32), result(I32), result(I32)
    rows, tail = floats(), floats()
    ops = [
        Op("SUM", [x, ints([1])], [sums], options("Reducer")),
        Op("GREATER", [sums, constant(F32(0))], [flags]),
        Op("CAST", [flags], [numbers]),
        Op("SUM", [numbers, ints([0])], [count], options("Reducer", keepDims=True)),
        Op("CONCATENATION", [count, ints([-1])], [shape], options("Concatenation")),
        Op("SLICE", [x, ints(1, 2), shape], [rows]),
        Op("STRIDED_SLICE", [rows, ints([1]), count, ints([1])], [tail], options("StridedSlice")),
        Op("RESHAPE", [rows, shape], [floats()]),
    ]
    return [Subgraph(ops, outputs=[tail, *ops[-1].outputs])]


def all_programs():
    programs = {
        "while-unrolled": counter(ints(5)),
        "while-long": counter(ints(600)),
        "while-given": counter(given(I32(7))),
        "while-never": counter(given(I32(0))),
        "while-growing": counter(given(I32(3)), grows=True),
        "if-true": choice(given([True])),
        "if-false": choice(given([False])),
        "if-constant": choice(constant([False])),
        **{f"case-{index}": switch(given(I32(index))) for index in (-1, 0, 1, 3)},
        "case-constant": switch(ints(1)),
        "variable": accumulator(),
        "variable-if-true": accumulator("IF", given(True)),
        "variable-if-false": accumulator("IF", given(False)),
        "variable-while-given": accumulator("WHILE", given(I32(3))),
        "variable-while-unrolled": accumulator("WHILE", ints(3)),
        "composite": composite(),
        "sparse-float32": densified(F32, None),
        "sparse-float16-blocks": densified(np.float16, (2, 3)),
        "sparse-int8-blocks": densified(np.int8, (1, 4)),
        "detection-fast": detector(False),
        "detection-regular": detector(True),
        "detection-declared-uint8": detector(False, np.uint8),
        "computed-bounds": computed_bounds(),
    }
    return [Case(name, subgraphs) for name, subgraphs in programs.items()]
