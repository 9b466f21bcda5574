"""How many cores this process may use."""

import contextlib
import os
from pathlib import Path

# For cgroups v2 and then v1: the controller's folder, and the files that hold a group's quota and period.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that affinity allows, capped by the quota of a container or a service."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for controller, names in _QUOTA_FILES.items():
        for group in _groups(memberships, controller):
            try:
                quota, period = map(int, " ".join((cgroup / controller / group / x).read_text() for x in names).split())
            except (OSError, ValueError):  # no such controller, or a quota of "max"
                continue
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def _groups(memberships: Path, controller: str) -> tuple[Path, ...]:
    """This process's group and those above it. A container usually sees its own group as the top."""
    with contextlib.suppress(OSError, ValueError):
        for line in memberships.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                return group, *group.parents
    return (Path(),)
