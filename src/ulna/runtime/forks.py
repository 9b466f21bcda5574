"""What a forked child must repair, since it has its parent's locks but none of the threads that held them."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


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


def _forget_broken_imports() -> None:
    """Python leaves a module that a lost thread was importing locked and half made. The child imports it anew."""
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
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
    os.register_at_fork(after_in_child=_repair)
