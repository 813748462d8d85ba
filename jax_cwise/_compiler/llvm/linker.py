"""Links one x86-64 ELF object into an image that runs at any address, and so needs no LLVM.

The image has a slot for each function of the C library, which kernels/cpu/code.cc fills. A stub
that jumps through each slot follows, and then the object's code and constants.
"""

import struct
from typing import NamedTuple

from jax_cwise._compiler.ir.faults import require

_SYMBOL_TABLE, _RELOCATIONS, _IS_LOADED = 2, 4, 2
_RELATIVE_TO_THE_PLACE = 2, 4  # R_X86_64_PC32 and R_X86_64_PLT32.
_SLOT_BYTES = 8
_INDIRECT_JUMP = struct.Struct("<2si2x")


class LinkedCode(NamedTuple):
    image: bytes
    symbols: str  # The names for the slots, separated by spaces.
    entry: int


class _Section(NamedTuple):
    kind: int
    flags: int
    start: int
    size: int
    link: int
    info: int
    alignment: int


def link(elf: bytes, entry: str) -> LinkedCode:
    headers, count = struct.unpack_from("<40xQ12xH", elf)
    table = elf[headers : headers + 64 * count]
    sections = [_Section(*x) for x in struct.iter_unpack("<4xIQ8xQQIIQ8x", table)]

    def contents(section: _Section) -> bytes:
        return elf[section.start : section.start + section.size]

    (symbol_table,) = (x for x in sections if x.kind == _SYMBOL_TABLE)
    names = contents(sections[symbol_table.link])
    symbols = [
        (names[name : names.index(0, name)].decode(), section, value)
        for name, section, value in struct.iter_unpack("<I2xHQ8x", contents(symbol_table))
    ]
    imported = [name for name, section, _ in symbols if name and not section]

    slots = _SLOT_BYTES * len(imported)
    image = bytearray(slots) + _INDIRECT_JUMP.pack(b"\xff\x25", -slots - 6) * len(imported)
    starts = {}
    for number, section in enumerate(sections):
        if section.flags & _IS_LOADED:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents(section)

    def address_of(name: str, section: int, value: int) -> int:
        return starts[section] + value if section else slots + _SLOT_BYTES * imported.index(name)

    for section in (x for x in sections if x.kind == _RELOCATIONS and x.info in starts):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
            require(kind in _RELATIVE_TO_THE_PLACE, "the code is independent of its position")
            place = starts[section.info] + offset
            struct.pack_into("<i", image, place, address_of(*symbols[symbol]) + addend - place)
    start = next(address_of(*x) for x in symbols if x[0] == entry)
    return LinkedCode(bytes(image), " ".join(imported), start)
