"""One module for each family of TFLite's operators. Importing a module enters its operators in the table."""

from ulna.importers.tflite.operators import custom, elementwise, layers, movement

__all__ = ["custom", "elementwise", "layers", "movement"]
