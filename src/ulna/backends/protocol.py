"""What the runtime asks of a backend.

The runtime offers each node to `lower`. It groups neighbouring nodes that went to one backend into a segment, and
has the backend `build` that. Within a segment the backend is free to fuse nodes and to store tensors as it likes.
Between segments, tensors are NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ulna.errors import UlnaError, UnsupportedError
from ulna.ir.graph import Node, Tensor
from ulna.ir.limits import Limits
from ulna.ir.sizes import Sizes


@dataclass(frozen=True)
class Settings:
    """What the user asked of the backends.

    Attributes:
        progress: Is told how many kernels are compiled, and of how many.
        isa: The name of the instruction set to write code for, in place of this processor's.
        device: The OpenCL device, as `load` takes it.
        half_precision: Lets a backend keep float tensors in 16 bits.
    """

    threads: int = 1
    optimize: bool = True
    limits: Limits = field(default_factory=Limits)
    progress: Callable[[int, int], None] | None = None
    isa: str | None = None
    device: str | int | None = None
    half_precision: bool = False


class Unavailable(UnsupportedError):
    """A backend cannot start on this machine. The message says what to install."""


class Closed(UlnaError):
    """The model was closed before or during a run."""

    def __init__(self, message: str = "the model is closed; load it again to run it") -> None:
        super().__init__(message)


class Declined(NamedTuple):
    """Why a backend does not take a node."""

    reason: str


@dataclass(eq=False)
class Segment:
    """Nodes that run together, each with what `lower` returned for it.

    `inputs` leaves out constants. `outputs` are distinct, and each comes from one of the nodes.
    """

    nodes: list[Node]
    lowered: list[Any]
    inputs: list[Tensor]
    outputs: list[Tensor]


class Work(NamedTuple):
    """One kernel call, for reports. `arithmetic` is the type that it multiplies, such as "float32" or "int8"."""

    kernel: str
    backend: str
    origins: tuple[str, ...]
    multiply_adds: int = 0
    bytes_moved: int = 0
    arithmetic: str = ""


class Timing(NamedTuple):
    """The time that one thread spent on a call, in nanoseconds of `time.monotonic_ns`. Thread 0 is the caller."""

    work: Work
    start: int
    end: int
    thread: int = 0


class Trace:
    """The timings of a run.

    A backend may defer making them until they are read. Work between runs would let the helper threads fall asleep,
    and the next run would be slower than one that is not timed.
    """

    def __init__(self) -> None:
        self._parts: list[Callable[[], Iterable[Timing]]] = []

    def add(self, *timings: Timing) -> None:
        self._parts.append(lambda: timings)

    def defer(self, make: Callable[[], Iterable[Timing]]) -> None:
        self._parts.append(make)

    def __iter__(self) -> Iterator[Timing]:
        return (timing for make in self._parts for timing in make())


class Allocation(NamedTuple):
    """A piece of working memory, and the indices of the first and the last call that use it."""

    name: str
    offset: int
    size: int
    first: int
    last: int


class Outline(NamedTuple):
    """What a segment does for given sizes. `notes` explain fusions that were declined.

    A runner keeps its `memory` from run to run, unless that `is_temporary`.
    """

    calls: list[Work]
    memory: list[Allocation]
    notes: list[str]
    is_temporary: bool = False


class Staging(NamedTuple):
    """The arrays that a small segment reads and writes, which keep their content between runs.

    `start` makes a run and returns 0, or a status that `fail` raises as an error.
    """

    inputs: list[NDArray]
    outputs: list[NDArray]
    start: Callable[[], int]
    fail: Callable[[int], None]


class Turn(NamedTuple):
    """One turn of a loop whose body is a segment. All arrays are aligned, writable and C-contiguous.

    The segment runs from `inputs` to `outputs`. Then the `rows` are collected, and each of `copies` is made from its
    first array to its second. The loop goes on while `flag` holds.
    """

    inputs: list[NDArray]
    outputs: list[NDArray]
    rows: list[NDArray]
    copies: list[tuple[NDArray, NDArray]]
    flag: NDArray


class Bound(Protocol):
    """A runner whose sizes are settled."""

    can_repeat: bool

    def repeat(self, turn: Turn, stacks: Sequence[NDArray], most: int) -> int:
        """Takes from 1 to `most` turns, and says how many. Each turn's rows go to the next place in their stacks."""

    def staging(self) -> Staging | None:
        """None if an input or an output is too large to be worth copying."""

    def run(self, inputs: Sequence[NDArray], out: Sequence[NDArray | None] | None) -> list[NDArray]:
        """As `Runner.run`, but `out` may be short, and an array there of the wrong shape is passed over."""


class Runner(Protocol):
    """A segment with working memory of its own. One thread uses it at a time."""

    def run(
        self,
        inputs: Sequence[NDArray],
        sizes: Sizes,
        out: Sequence[NDArray | None] | None = None,
        trace: Trace | None = None,
    ) -> list[NDArray]:
        """Returns C-contiguous arrays that the caller owns, and leaves the inputs alone.

        The inputs have the right types and shapes, but any strides. An array in `out` is aligned and C-contiguous,
        overlaps no input, and may be written and returned in place of a new one.
        """

    def bind(self, sizes: Sizes) -> Bound | None:
        """Does beforehand all that depends only on the sizes, or returns None if that would gain nothing."""


class Executable(Protocol):
    """A segment's code and weights, which its runners share."""

    def compile(self) -> None:
        """Does the slow work. It is called once, before the first `runner`."""

    def runner(self) -> Runner: ...

    def outline(self, sizes: Sizes) -> Outline:
        """Needs no `compile`."""

    def cancel(self) -> None:
        """Any thread may call it. Runs that are under way, and all later ones, raise `Closed`."""


class Backend(Protocol):
    """One that `has_own_memory` copies tensors to a device, which placement weighs against the work."""

    name: str
    has_own_memory: bool

    def lower(self, node: Node) -> Any:
        """Whatever `build` needs for this node, or `Declined`."""

    def build(self, segment: Segment) -> Executable: ...
