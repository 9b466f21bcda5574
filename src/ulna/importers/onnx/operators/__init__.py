"""One module for each family of ONNX operators. Importing a module adds its translators to the table."""

from ulna.importers.onnx.operators import (  # noqa: F401
    activations,
    control,
    einsum,
    elementwise,
    generators,
    indexing,
    microsoft,
    movement,
    normalization,
    pooling,
    products,
    quantized,
    recurrent,
    reduction,
    resize,
    sampling,
    shapes,
    signal,
    softmax,
)
