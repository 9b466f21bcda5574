"""Builds a network in Python. Its public names are exported at the top level."""

from ulna.builder.builder import Builder
from ulna.builder.network import Network
from ulna.builder.tensor import Tensor

__all__ = ["Builder", "Network", "Tensor"]
