"""Tells what a git index stages, apart from the file times that `git status` caches in it."""

import hashlib
import struct

MAX_SIZE = 64 << 20
_CACHES = (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT")
_EXTENDED = 0x4000


def is_index(path: str) -> bool:
    return path.endswith("/index") and "/.git/" in f"/{path}"


def digest(data: bytes) -> str:
    for id_size in (20, 32):  # The file doesn't say whether its ids are SHA-1 or SHA-256.
        try:
            return _staged(data, id_size)
        except (ValueError, IndexError, struct.error):
            continue
    return hashlib.sha256(data).hexdigest()


def _staged(data: bytes, id_size: int) -> str:
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    staged, at = hashlib.sha256(), 12
    for _ in range(count):
        name = at + 40 + id_size + 2
        if struct.unpack_from(">H", data, name - 2)[0] & _EXTENDED:
            name += 2
        if version == 4:  # A number says how much of the last name to drop.
            while data[name] & 0x80:
                name += 1
            name += 1
        end = data.index(b"\0", name) + 1
        staged.update(data[at + 24 : at + 28] + data[at + 40 : end])  # mode; id, flags, name
        at = end if version == 4 else end + (at - end) % 8
    while at < len(data) - id_size:
        extension, size = struct.unpack_from(">4sI", data, at)
        if extension not in _CACHES:
            staged.update(data[at : at + 8 + size])
        at += 8 + size
    if at != len(data) - id_size:
        raise ValueError
    return f"index:{staged.hexdigest()}"
