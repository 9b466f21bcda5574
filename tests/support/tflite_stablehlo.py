"""Cases for the StableHLO operators that LiteRT runs."""

from dataclasses import replace

import numpy as np

from tests.support.tflite_models import Op, Subgraph, constant, given, ints, like, options, result
from tests.support.tflite_samples import F32, I32, I64, one, sample


def combining(case, name):
    """The case with a subgraph that combines two elements by the operator `name`, or else keeps the second."""
    a, b, y = (like(case.subgraphs[0].outputs[0]) for _ in range(3))
    body = Subgraph([Op(name, [a, b], [y])], [a, b]) if name else Subgraph([], [a, b], [b])
    return replace(case, subgraphs=[*case.subgraphs, body])


def stablehlo(rng):
    for kind, role in [("float32", constant), ("int32", given)]:
        x, fill = sample(rng, kind, (3, 1, 4)), sample(rng, kind, (), role=role)
        yield one("DILATE", kind, [x, ints(2, 5, 3), fill], like(x))
        table = options(
            "StablehloPad", edgePaddingLow=[1, 0, -2], edgePaddingHigh=[-1, 2, 3], interiorPadding=[0, 1, 2]
        )
        yield one("STABLEHLO_PAD", kind, [x, fill], like(x), table)
    yield from _windows(rng)
    yield from _gathers(rng)
    yield from _scatters(rng)


def _windows(rng):
    forms = {
        "STABLEHLO_ADD": ("float32", 0.5, [1, 5, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1], [0, 0, 4, 0, 0, 0]),
        "STABLEHLO_MAXIMUM": ("float32", -np.inf, [1, 3, 2], [1, 2, 2], [1, 1, 1], [1, 1, 2], [0, 0, 1, 1, 0, 1]),
        "STABLEHLO_MINIMUM": ("int32", 4, [2, 2, 1], [1, 1, 3], [1, 2, 1], [1, 3, 1], [1, 0, -1, 2, 0, 0]),
        "MUL": ("int32", 1, [1, 1, 3], [1, 1, 1], [1, 1, 1], [1, 1, 1], [0] * 6),
        "LOGICAL_AND": ("bool", True, [1, 2, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1], [0] * 6),
    }
    fields = ["windowDimensions", "windowStrides", "baseDilations", "windowDilations", "padding"]
    for name, (kind, first, *window) in forms.items():
        x, table = sample(rng, kind, (2, 5, 7)), options("StablehloReduceWindow", **dict(zip(fields, window)))
        table.bodySubgraphIndex = 1
        yield combining(
            one("STABLEHLO_REDUCE_WINDOW", name, [x, constant(np.array(first, kind))], like(x), table), name
        )


def _gathers(rng):
    forms = {
        "rows": (I32([[2], [0], [9]]), (3, 4, 5), [1, 2], [0], [0], 1, [1, 4, 5]),
        "matrix": (I64([[[3], [1]], [[0], [2]]]), (3, 2, 2, 5), [0, 3], [1], [1], 2, [3, 1, 5]),
        "blocks": (I32([[0, 4, 1], [1, 0, 2]]), (2, 3, 3, 2), [0, 2, 3], [], [2, 0], 0, [2, 3, 2]),
        "elements": (I32([[[2, 3, 4], [0, 1, 0]]]), (1, 2), [], [0, 1, 2], [0, 1, 2], 2, [1, 1, 1]),
    }
    fields = ["offsetDims", "collapsedSliceDims", "startIndexMap", "indexVectorDim", "sliceSizes"]
    for label, (indices, shape, *layout) in forms.items():
        x, table = sample(rng, F32, (3, 4, 5)), options("StablehloGather", **dict(zip(fields, layout)))
        yield one("STABLEHLO_GATHER", label, [x, given(indices)], like(x, shape=shape), table)


def _scatters(rng):
    forms = {
        None: ("float32", I32([[2], [0], [3], [-1]]), (4, 4, 5), [1, 2], [0], [0], 1),
        "STABLEHLO_ADD": ("float32", I64([[[1], [1]], [[0], [9]]]), (3, 2, 2, 5), [0, 3], [1], [1], 2),
        "STABLEHLO_MAXIMUM": ("int32", I32([[0, 4, -1], [1, 0, 2]]), (2, 3, 3, 2), [0, 2, 3], [], [2, 0], 0),
        "STABLEHLO_MULTIPLY": ("int32", I32([[2, 3, 4], [2, 3, 4], [0, 4, 0]]), (3,), [], [0, 1, 2], [0, 1, 2], 1),
    }
    fields = ["updateWindowDims", "insertedWindowDims", "scatterDimsToOperandDims", "indexVectorDim"]
    for name, (kind, indices, shape, *layout) in forms.items():
        inputs = [sample(rng, kind, (3, 4, 5)), given(indices), sample(rng, kind, shape)]
        table = options("StablehloScatter", updateComputationSubgraphIndex=1, **dict(zip(fields, layout)))
        yield combining(one("STABLEHLO_SCATTER", name or "replace", inputs, result(kind), table), name)
