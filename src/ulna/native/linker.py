"""Turns a kernel's ELF object into an image that runs at any address.

A kernel calls nothing and refers only to its own constants, so linking is a few relocations. Doing it here means
that a process which finds its kernels in the cache never imports LLVM, which would take longer than all the rest.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from ulna.errors import UlnaError

ALIGNMENT = 64  # of an image's address, and so the most that a section may ask for

_ALLOCATED, _EXECUTABLE = 2, 4
_SYMBOLS, _RELOCATIONS = 2, 4
_X86_RELATIVE = (2, 4)  # R_X86_64_PC32 and PLT32
_ARM_PAGE, _ARM_LOW_BITS = 275, {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # the shift of each *_LO12_NC


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int


def link(elf: bytes) -> bytes:
    """The image of an object with one function, which starts at its first byte."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * index)) for index in range(count)]
    image, starts = bytearray(), {}
    for index, section in sorted(enumerate(sections), key=lambda item: not item[1].flags & _EXECUTABLE):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % ALIGNMENT)
            starts[index] = len(image)
            image += elf[section.offset : section.offset + section.size]
    symbols = next(section for section in sections if section.kind == _SYMBOLS)
    for section in sections:
        if section.kind == _RELOCATIONS and section.target in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", elf[section.offset :][: section.size]):
                name, _, _, home, value = struct.unpack_from("<IBBHQ", elf, symbols.offset + 24 * symbol)
                if home not in starts:
                    text = elf[sections[symbols.link].offset + name :].partition(b"\0")[0].decode()
                    raise UlnaError(f"a generated kernel calls {text}, which Ulna does not link")
                _relocate(image, kind, starts[section.target] + offset, starts[home] + value + addend)
    return bytes(image)


def _relocate(image: bytearray, kind: int, place: int, target: int) -> None:
    if kind in _X86_RELATIVE:
        struct.pack_into("<i", image, place, target - place)
        return
    (instruction,) = struct.unpack_from("<I", image, place)
    # ADRP counts in pages, which would tie the image to an address. ADR counts in bytes and reaches 1 MB, so it
    # takes ADRP's place, with the "pages" counted from the start of the image.
    if kind == _ARM_PAGE and abs(distance := (target & ~0xFFF) - place) < 1 << 20:
        instruction = instruction & 0x1F | 0x10000000 | (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5
    elif kind in _ARM_LOW_BITS:
        instruction = instruction & ~(0xFFF << 10) | (target & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    else:
        raise UlnaError(f"a generated kernel has a relocation of kind {kind}, which Ulna does not link")
    struct.pack_into("<I", image, place, instruction)
