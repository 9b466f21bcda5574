"""The exceptions of `onnxruntime.capi.onnxruntime_pybind11_state`."""


class Fail(Exception):
    """The model cannot be loaded or run."""


class InvalidArgument(Exception):
    """An input or an output's name does not fit the model."""


class NoSuchFile(Exception):
    """The model's file is missing."""


class InvalidProtobuf(Exception):
    """The file is not a valid ONNX model."""


class NotImplemented(Exception):
    """The model, or a call, needs something that Ulna does not implement."""


# Programs name these in `except` clauses. Ulna raises none of them.


class InvalidGraph(Exception):
    pass


class RuntimeException(Exception):
    pass


class EPFail(Exception):
    pass
