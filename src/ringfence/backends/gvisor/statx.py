"""A library of eight instructions, without which `ls -l` and `stat` fail on Debian 12's runsc.

Until February 2023, gVisor's `statx` refused the flag AT_NO_AUTOMOUNT, which coreutils 9.1 passes.
This takes the place of the C library's function, and drops the flag. It is no part of the wall.
"""

import struct

FIXED_IN = 20230227

_X86_64 = bytes.fromhex(
    "4d89c1"  # mov r9, r8
    "4989c8"  # mov r8, rcx
    "89d1"  # mov ecx, edx
    "80e5f7"  # and ch, ~(AT_NO_AUTOMOUNT >> 8)
    "4889f2"  # mov rdx, rsi
    "4889fe"  # mov rsi, rdi
    "bf4c010000"  # mov edi, SYS_statx
    "ff25"  # jmp [syscall], whose distance follows
)
_NAMES = b"\0statx\0syscall\0"
# Where each part is, in the file and in memory.
_DYNAMIC, _HASH, _SYMBOLS, _STRINGS, _RELOCATION, _SLOT, _CODE, _END = range(256, 2304, 256)


def library() -> bytes:
    """An ELF shared object for x86-64 that defines `statx`, and needs `syscall`."""
    segment, symbol = struct.Struct("<2I6Q").pack, struct.Struct("<IBBHQQ").pack
    header = struct.pack("<2HI3QI6H", 3, 62, 1, 0, 64, 0, 0, 64, 56, 3, 64, 0, 0)
    segments = (
        segment(1, 7, 0, 0, 0, _END, _END, 4096)  # all of it is loaded
        + segment(2, 6, _DYNAMIC, _DYNAMIC, _DYNAMIC, 256, 256, 8)
        + segment(0x6474E551, 6, 0, 0, 0, 0, 0, 16)  # the stack needn't be executable
    )
    tags = {
        4: _HASH,
        5: _STRINGS,
        6: _SYMBOLS,
        7: _RELOCATION,
        8: 24,
        9: 24,
        10: len(_NAMES),
        11: 24,
    }
    parts = (
        b"\x7fELF\2\1\1".ljust(16, b"\0") + header + segments,
        b"".join(struct.pack("<2Q", *tag) for tag in tags.items()),
        struct.pack("<6I", 1, 3, 1, 0, 0, 0),  # one bucket, which holds the first symbol
        bytes(24) + symbol(1, 0x12, 0, 1, _CODE, 0) + symbol(7, 0x12, 0, 0, 0, 0),
        _NAMES,
        struct.pack("<3Q", _SLOT, 2 << 32 | 6, 0),  # the second symbol's address goes in the slot
        b"",
        _X86_64 + struct.pack("<i", _SLOT - (_CODE + len(_X86_64) + 4)),
    )
    return b"".join(part.ljust(256, b"\0") for part in parts)
