"""The opencl backend: OpenCL C 1.2 written for one network and one device.

Fusion, views and layout are those of `backends.common`. `lowering` adds the products and pools, `kernels` writes the
source, `program` builds it, and `runner` enqueues it. pyopencl is imported only when a device is asked for.
"""

from ulna.backends.common.tasks import Task, Unlowerable
from ulna.backends.opencl.device import open_device
from ulna.backends.opencl.executable import OpenClExecutable
from ulna.backends.opencl.lowering import lower
from ulna.backends.protocol import Declined, Segment, Settings
from ulna.ir.graph import Node


class OpenClBackend:
    """Raises `Unavailable` if there is no package, driver or device."""

    name = "opencl"
    has_own_memory = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._device = open_device(settings.device)

    def lower(self, node: Node) -> Task | Declined:
        try:
            return lower(node, self._device.features, self._settings.half_precision)
        except Unlowerable as reason:
            return Declined(str(reason))

    def build(self, segment: Segment) -> OpenClExecutable:
        return OpenClExecutable(segment, self._device, self._settings)
