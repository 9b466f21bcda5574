"""A stand-in for a model, which gives chosen outputs, for testing what comes before and after a run."""

from types import SimpleNamespace

import numpy as np

from ulna import TensorInfo


def stand_in(shape, dtype="float32", quantization=None, *, outputs=(), **metadata):
    arrays = {f"y{index}": np.asarray(array) for index, array in enumerate(outputs)}
    return SimpleNamespace(
        inputs=[TensorInfo("x", shape, np.dtype(dtype), quantization)],
        outputs=[TensorInfo(name, array.shape, array.dtype) for name, array in arrays.items()],
        metadata=metadata,
        run=lambda inputs: arrays,
    )
