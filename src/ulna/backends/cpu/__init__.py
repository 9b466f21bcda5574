"""The cpu backend: machine code written for one network and one processor."""

from ulna.backends.protocol import Declined, Executable, Segment, Settings
from ulna.ir.graph import Node


class CpuBackend:
    name = "cpu"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def lower(self, node: Node) -> Declined:
        return Declined(f"there is no kernel for {node.op.title}")

    def build(self, segment: Segment) -> Executable:
        raise AssertionError("no node is accepted")
