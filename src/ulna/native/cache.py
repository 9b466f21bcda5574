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

from ulna.errors import UlnaError

LARGEST_BYTES = 256 << 20

_ENTRY = re.compile(r"[0-9a-f]{32}\.code(\.[0-9]+-[0-9]+)?")  # with a suffix while it is being written
_NO_HOME = "~"  # how the folder starts for a user without a home, who gets no cache
_DIGEST_BYTES = 32
_BLOCK_BYTES = 4096  # An entry takes whole blocks of the disk.
_TALLY = "written"  # a file with one byte for each block that was written since the last trim


def folder() -> Path:
    """`ULNA_CACHE`, or the platform's cache for this user."""
    if chosen := os.environ.get("ULNA_CACHE"):
        return Path(os.path.expanduser(chosen))  # A Dockerfile or a service's settings leave a ~ as it is.
    import platformdirs

    try:
        return platformdirs.user_cache_path("ulna")
    except RuntimeError:
        return Path(_NO_HOME, ".cache", "ulna")


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _open(path: str, flags: int) -> int:
    """The folder keeps others out. Its files are readable, so that opening it up shares a warmed cache."""
    return os.open(path, flags | os.O_NONBLOCK, 0o644)


def _blocks(size: int) -> int:
    return size // _BLOCK_BYTES + 1


class Cache:
    """The cache folder as it is now. It is made, private to this user, at the first write."""

    def __init__(self) -> None:
        self.folder = folder()
        # Elsewhere, a file's owner and mode do not say who can write to it.
        self._is_usable = os.name == "posix" and self.folder.parts[:1] != (_NO_HOME,)

    def read(self, key: str) -> bytes | None:
        if not self._is_usable:
            return None
        try:
            with open(self.folder / f"{key}.code", "rb", opener=_open) as file:
                status = os.fstat(file.fileno())
                if not (_is_trusted(self.folder.stat()) and _is_trusted(status)):
                    return None
                entry = file.read(min(status.st_size, LARGEST_BYTES)) or b""
        except OSError:
            return None
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return content if digest == _digest(key, content) else None

    def write(self, key: str, content: bytes) -> bool:
        """Says whether the entry is now stored."""
        if not self._is_usable:
            return False
        path, entry = self.folder / f"{key}.code", _digest(key, content) + content
        partial = Path(f"{path}.{os.getpid()}-{threading.get_ident()}")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_trusted(self.folder.stat()):
                return False
            self._make_room(_blocks(len(entry)))
            with open(partial, "wb", opener=_open) as file:
                file.write(entry)
            partial.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            return False
        return True

    def _make_room(self, blocks: int) -> None:
        """Listing the folder is slow, so it is trimmed to leave some room, and again once the tally has used that."""
        spare = LARGEST_BYTES // 16
        with open(self.folder / _TALLY, "ab", buffering=0, opener=_open) as tally:
            tally.write(bytes(blocks))
            if tally.tell() * _BLOCK_BYTES > spare:
                tally.truncate(0)
                _remove_oldest(self.folder, LARGEST_BYTES - spare - blocks * _BLOCK_BYTES)


def _entries(place: Path) -> list[tuple[os.stat_result, str]]:
    """Only Ulna's own files, since the user may have named a folder that holds others."""
    found = []
    with contextlib.suppress(OSError), os.scandir(place) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):
                if _ENTRY.fullmatch(entry.name):
                    found.append((entry.stat(), entry.path))
    return found


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    entries = _entries(folder())
    return len(entries), sum(status.st_size for status, _ in entries)


def _remove_oldest(place: Path, largest_bytes: int) -> None:
    """Removes the entries that were used longest ago, until the rest fit."""
    total = 0
    for status, path in sorted(_entries(place), key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
        total += _blocks(status.st_size) * _BLOCK_BYTES
        if total > largest_bytes:
            with contextlib.suppress(OSError):
                os.unlink(path)


def clear() -> None:
    _remove_oldest(folder(), 0)
    with contextlib.suppress(OSError):
        (folder() / _TALLY).unlink()


def open_for_reading() -> bool:
    """Lets every user read the entries, and the folder too unless it holds anything else. Says whether it did."""
    place = folder()
    try:
        entries = list(place.glob("*.code"))
        for entry in entries:
            entry.chmod(0o644)
        if entries and not place.stat().st_mode & stat.S_IXOTH:
            if any(not _ENTRY.fullmatch(path.name) and path.name != _TALLY for path in place.iterdir()):
                return False
            place.chmod(0o755)
    except OSError as error:
        raise UlnaError(f"cannot make {place} readable: {error}") from None
    return True
