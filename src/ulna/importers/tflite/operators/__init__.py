"""One module for each family of TFLite's operators. Importing a module enters its operators in the table."""

from ulna.importers.tflite.operators import (
    control,
    custom,
    elementwise,
    indexing,
    lstm,
    movement,
    products,
    recurrent,
    reductions,
    sizes,
    stablehlo,
    windows,
)

__all__ = [
    "control",
    "custom",
    "elementwise",
    "indexing",
    "lstm",
    "movement",
    "products",
    "recurrent",
    "reductions",
    "sizes",
    "stablehlo",
    "windows",
]
