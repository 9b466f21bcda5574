"""Reads ONNX models. `table.OPERATORS` lists what `operators/` translates."""

from ulna.importers.onnx.source import open_onnx

__all__ = ["open_onnx"]
