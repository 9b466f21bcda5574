"""The exceptions that Ulna raises."""


class UlnaError(Exception):
    """The base of every error that Ulna raises."""


class ModelError(UlnaError):
    """The model is invalid: missing, damaged, inconsistent or past a limit."""


class UnsupportedError(UlnaError):
    """The model is valid, but needs something that is not implemented."""


class InputError(UlnaError):
    """An input or an argument does not fit the model."""
