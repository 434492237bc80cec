"""Bytes that are built into a library.

Neither form names a file for the assembler to look for. Such a search depends on the working folder
and the include path, and so can find another library's file, or none under link-time optimisation.
"""

import struct

from compiler.ir.sizes import round_up

DATA_ALIGNMENT = 64

_WORDS_PER_LINE = 5

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
# ELF's numbers: a 64-bit little-endian file, the kinds of section, and a hidden global array.
_IDENTITY, _RELOCATABLE, _X86_64 = b"\x7fELF\x02\x01\x01", 1, 62
_PROGBITS, _SYMTAB, _STRTAB = 1, 2, 3
_ALLOC, _LARGE = 0x2, 0x1000_0000
_GLOBAL_OBJECT, _HIDDEN = 0x11, 2


def c_array(name: str, content: bytes) -> str:
    """A constant array with the content and at least one zero byte after it.

    It is written in 64-bit words, which a C compiler reads far faster than bytes.
    """
    padded = content.ljust(round_up(len(content) + 1, 8), b"\0")
    words = [f"{word:#x}," for (word,) in struct.iter_unpack("<Q", padded)]
    lines = [
        "".join(words[at : at + _WORDS_PER_LINE]) for at in range(0, len(words), _WORDS_PER_LINE)
    ]
    return "\n".join([f"static const uint64_t {name}[] = {{", *lines, "};\n"])


def object_header(symbol: str, size: int) -> bytes:
    """The start of an x86-64 object file that defines `symbol` as the `size` bytes that follow.

    They are in the section for large constants. A linker puts that beyond the code and the other
    data, which must all lie within 2 GiB of each other.
    """
    names = ["", ".strtab", ".symtab", ".lrodata", ".note.GNU-stack", symbol]
    strings = "".join(f"{name}\0" for name in names).encode()
    name_at = [sum(len(name) + 1 for name in names[:count]) for count in range(len(names))]
    section_count, strings_section, data_section = len(names) - 1, 1, 3
    symbols = bytes(_SYMBOL.size)
    symbols += _SYMBOL.pack(name_at[-1], _GLOBAL_OBJECT, _HIDDEN, data_section, 0, size)
    symbols_at = _FILE_HEADER.size + section_count * _SECTION_HEADER.size
    strings_at = symbols_at + len(symbols)
    data_at = round_up(strings_at + len(strings), DATA_ALIGNMENT)
    # Each has its type, flags, address, offset, size, link, info, alignment and size of an entry.
    sections = [
        (0,) * 9,
        (_STRTAB, 0, 0, strings_at, len(strings), 0, 0, 1, 0),
        (_SYMTAB, 0, 0, symbols_at, len(symbols), strings_section, 1, 8, _SYMBOL.size),
        (_PROGBITS, _ALLOC | _LARGE, 0, data_at, size, 0, 0, DATA_ALIGNMENT, 0),
        # This empty section tells the linker that the stack need not be executable.
        (_PROGBITS, 0, 0, data_at, 0, 0, 0, 1, 0),
    ]
    start = _FILE_HEADER.pack(
        *(_IDENTITY, _RELOCATABLE, _X86_64, 1, 0, 0, _FILE_HEADER.size, 0, _FILE_HEADER.size, 0, 0),
        *(_SECTION_HEADER.size, section_count, strings_section),
    )
    headers = [_SECTION_HEADER.pack(at, *x) for at, x in zip(name_at, sections, strict=False)]
    return b"".join([start, *headers, symbols, strings]).ljust(data_at, b"\0")
