"""What a forked child must repair, since it has its parent's locks but none of the threads that held them."""

from __future__ import annotations

# These have fork handlers of their own, which fail if they are registered while another thread is forking.
import concurrent.futures.thread  # noqa: F401
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

_IMPORT_WAIT_SECONDS = 10


class HasLocks(Protocol):
    def after_fork(self) -> None: ...


_owners: weakref.WeakSet[HasLocks] = weakref.WeakSet()
_loads: list[int] = []  # the thread of each load that is under way


def repair_after_fork(owner: HasLocks) -> None:
    _owners.add(owner)


@contextmanager
def loading() -> Iterator[None]:
    """Marks work that imports modules on first use."""
    thread = threading.get_ident()
    _loads.append(thread)
    try:
        yield
    finally:
        _loads.remove(thread)


def _module_locks() -> dict[str, Any]:
    return getattr(sys.modules["_frozen_importlib"], "_module_locks", {})


def _wait_for_imports() -> None:
    """Holds a fork back while another thread's load is importing, since half a package cannot always be mended."""
    this, deadline = threading.get_ident(), time.monotonic() + _IMPORT_WAIT_SECONDS
    while (others := set(_loads) - {this}) and time.monotonic() < deadline:
        if not any(getattr(reference(), "owner", None) in others for reference in list(_module_locks().values())):
            return
        time.sleep(0.001)


def _forget_broken_imports() -> None:
    """Python leaves a module that a lost thread was importing locked and half made. The child imports it anew."""
    locks = _module_locks()
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) != threading.get_ident():
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


def _repair() -> None:
    if set(_loads) - {threading.get_ident()}:
        _forget_broken_imports()
        _loads[:] = [thread for thread in _loads if thread == threading.get_ident()]
    for owner in list(_owners):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_imports, after_in_child=_repair)
