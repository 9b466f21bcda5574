"""The cpu backend: machine code written for one network and one processor.

It adds its kernels to the common scheduler. `tiling` is the cost model, `chains` joins calls to run in bands, and
`tables` puts the calls in the form that the native driver walks.
"""

import os
import platform

from ulna.backends.common.lowering import lower
from ulna.backends.common.tasks import Task, Unlowerable
from ulna.backends.cpu.executable import CpuExecutable
from ulna.backends.cpu.lowering import lowerings_for
from ulna.backends.protocol import Declined, Segment, Settings
from ulna.codegen.isa import INSTRUCTION_SETS, host_isa
from ulna.ir.graph import Node


class CpuBackend:
    name = "cpu"
    has_own_memory = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.isa = INSTRUCTION_SETS[settings.isa] if settings.isa else host_isa() if os.name == "posix" else None
        self._lowerings = lowerings_for(self.isa) if self.isa else {}

    def lower(self, node: Node) -> Task | Declined:
        if self.isa is None:
            return Declined(f"there are no kernels for {platform.system()} on {platform.machine()}")
        try:
            return lower(node, self._lowerings)
        except Unlowerable as reason:
            return Declined(str(reason))

    def build(self, segment: Segment) -> CpuExecutable:
        assert self.isa
        return CpuExecutable(segment, self.isa, self._settings)
