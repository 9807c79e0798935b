"""Reading the symbols of an object file: ELF on Linux, and Mach-O on macOS."""

import struct
from collections.abc import Iterator

_SYMBOL_TABLE = 2  # Both a type of ELF's sections, and one of Mach-O's load commands.
_MACH_HEADER_BYTES = 32


def undefined_symbols(image: bytes) -> list[str]:
    """The symbols that the object needs from outside."""
    read = _elf_symbols if image.startswith(b"\x7fELF") else _mach_symbols
    names, symbols = read(image)
    return [
        names[name : names.index(0, name)].decode()
        for name, section in symbols
        if name and not section
    ]


def _elf_symbols(image: bytes) -> tuple[bytes, Iterator[tuple[int, ...]]]:
    """The text of all names, and each symbol's place in it and its section."""
    table, size, count = struct.unpack_from("<40xQ10xHH", image)
    sections = [struct.unpack_from("<4xI16xQQI", image, table + n * size) for n in range(count)]
    _, start, length, link = next(section for section in sections if section[0] == _SYMBOL_TABLE)
    return image[sections[link][1] :], struct.iter_unpack("<I2xH16x", image[start : start + length])


def _mach_symbols(image: bytes) -> tuple[bytes, Iterator[tuple[int, ...]]]:
    place = _MACH_HEADER_BYTES
    while (command := struct.unpack_from("<II", image, place))[0] != _SYMBOL_TABLE:
        place += command[1]
    start, count, names = struct.unpack_from("<8xIII", image, place)
    return image[names:], struct.iter_unpack("<IxB10x", image[start : start + 16 * count])
