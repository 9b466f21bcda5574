"""Bounds on what a model may ask for."""

from dataclasses import dataclass

from ulna.errors import ModelError
from ulna.ir.sizes import bounds
from ulna.ir.types import TensorType


@dataclass(frozen=True)
class Limits:
    """Bounds on what a model may ask for. The defaults are well above what real models need.

    Attributes:
        memory: Bytes of working memory for one run, inputs included, and of constants computed while loading.
        rank: Dimensions of a tensor.
        nodes: Nodes in a graph, once short loops are unrolled.
        nesting: Depth of subgraphs within subgraphs.
        iterations: Turns of one loop in one run.
    """

    memory: int = 4 << 30
    rank: int = 16
    nodes: int = 200_000
    nesting: int = 32
    iterations: int = 10_000_000


def check_limit(limits: Limits, name: str, value: int, what: str) -> None:
    """Raises `ModelError` if `value` is past the limit called `name`."""
    limit = getattr(limits, name)
    if value > limit:
        raise ModelError(f"{what} is {value:,}, past the limit of {limit:,}; raise it with limits=Limits({name}=...)")


def check_type(limits: Limits, tensor: TensorType) -> None:
    check_limit(limits, "rank", tensor.rank, "a tensor's rank")
    # An empty tensor counts as if it had one row, so that its strides cannot overflow either.
    least_bytes = tensor.dtype.itemsize
    for size in tensor.shape:
        least_bytes *= max(bounds(size)[0], 1)
    if least_bytes > limits.memory:
        check_limit(limits, "memory", least_bytes, f"the size in bytes of a {tensor} tensor")
