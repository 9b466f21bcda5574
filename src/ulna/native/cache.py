"""The cache of compiled code. It is disposable, and whatever goes wrong with it only costs a compile.

It holds code that will be run, so it is read only if nobody but this user or root can write to it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import threading
from pathlib import Path

LARGEST_BYTES = 256 << 20

_ENTRY = re.compile(r"[0-9a-f]{32}\.code(\.[0-9]+-[0-9]+)?")  # with a suffix while it is being written
_DIGEST_BYTES = 32


def folder() -> Path:
    """`ULNA_CACHE`, or the platform's cache for this user."""
    if chosen := os.environ.get("ULNA_CACHE"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("ulna")


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


class Cache:
    """The cache folder as it is now. It is made, private to this user, at the first write."""

    def __init__(self) -> None:
        self.folder = folder()

    def read(self, key: str) -> bytes | None:
        try:
            with open(
                self.folder / f"{key}.code", "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)
            ) as f:
                if not (_is_trusted(self.folder.stat()) and _is_trusted(os.fstat(f.fileno()))):
                    return None
                entry = f.read(LARGEST_BYTES) or b""
        except OSError:
            return None
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return content if digest == _digest(key, content) else None

    def write(self, key: str, content: bytes) -> bool:
        """Says whether the entry is now stored."""
        path = self.folder / f"{key}.code"
        partial = Path(f"{path}.{os.getpid()}-{threading.get_ident()}")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_trusted(self.folder.stat()):
                return False
            # The folder keeps others out. Its entries are readable, so that opening it up shares a warmed cache.
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
                file.write(_digest(key, content) + content)
            partial.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            return False
        return True


def _entries() -> list[tuple[os.stat_result, str]]:
    """Only Ulna's own files, since the user may have named a folder that holds others."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):
                if _ENTRY.fullmatch(entry.name):
                    found.append((entry.stat(), entry.path))
    return found


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    entries = _entries()
    return len(entries), sum(status.st_size for status, _ in entries)


def trim(largest_bytes: int = LARGEST_BYTES) -> None:
    """Removes the entries that were used longest ago, until the rest fit."""
    total = 0
    for status, path in sorted(_entries(), key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
        total += max(status.st_size, 4096)
        if total > largest_bytes:
            with contextlib.suppress(OSError):
                os.unlink(path)


def clear() -> None:
    trim(0)
