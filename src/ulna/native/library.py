"""Gets machine code for generators, from the cache or the compiler, and maps it into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import llvmlite

import ulna.codegen
from ulna.codegen.isa import Isa
from ulna.errors import UlnaError
from ulna.native import cache
from ulna.native.linker import ALIGNMENT, link

libc = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None


@functools.cache
def _generator_digest() -> str:
    """Covers all that turns a spec into an image, so that no change to it finds stale code."""
    here = Path(__file__)  # Its suffix is .pyc where only compiled modules are installed, as on some boards.
    generators = sorted(Path(ulna.codegen.__file__).parent.rglob(f"*{here.suffix}"))
    try:
        sources = [path.read_bytes() for path in (*generators, here.with_stem("worker"), here.with_stem("linker"))]
    except OSError:
        raise UlnaError(
            "the cpu backend needs Ulna installed as files, not in an archive or a frozen program; "
            'install it with pip, or use backends=["reference"]'
        ) from None
    return hashlib.sha256(b"".join(sources) + llvmlite.__version__.encode()).hexdigest()


@functools.cache
def libc_address(name: str) -> int:
    return ctypes.cast(getattr(libc, name), ctypes.c_void_p).value or 0


def images_for(
    isa: Isa,
    generators: Mapping[str, Callable[[], str]],
    progress: Callable[[int, int], None] | None = None,
) -> list[bytes]:
    """An image for each generator of IR. Its key in the mapping must describe all that it depends on."""
    store, target = cache.Cache(), cache.key_of(_generator_digest(), repr(isa))
    keys = {cache.key_of(target, description): generate for description, generate in generators.items()}
    images = {key: store.read(key) for key in keys}
    if missing := [key for key, image in images.items() if image is None]:
        from ulna.native.compiler import compile_modules

        objects = compile_modules(isa, [keys[key] for key in missing])
        for done, (key, elf) in enumerate(zip(missing, objects, strict=True), 1):
            images[key] = image = link(elf)
            store.write(key, image)
            if progress:
                progress(done, len(missing))
    return [image for image in images.values() if image is not None]


def _flush_instructions(start: int, size: int) -> None:
    """On Arm, the instruction cache does not see what was written as data."""
    if sys.platform == "darwin":
        ctypes.CDLL(None).sys_icache_invalidate(ctypes.c_void_p(start), ctypes.c_size_t(size))
    else:
        # Without GCC's library this falls to Linux, which flushes a new page when it first becomes executable.
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](ctypes.c_void_p(start), ctypes.c_void_p(start + size))


class Library:
    """Images in executable memory, which is unmapped when this object goes. It is never writable and executable."""

    def __init__(self, images: Sequence[bytes]) -> None:
        assert libc
        padded = [image + bytes(-len(image) % ALIGNMENT) for image in images]
        size = sum(map(len, padded))
        try:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise UlnaError(f"there is no memory for the model's code: {error.strerror}") from None
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.addresses = []
        for image in padded:
            self.addresses.append(start + self._memory.tell())
            self._memory.write(image)
        _flush_instructions(start, size)
        if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
            reason = os.strerror(ctypes.get_errno())
            raise UlnaError(f'this system does not let Ulna run generated code ({reason}); use backends=["reference"]')
