"""Git's index: file times never change the digest, and what is staged always does."""

import struct

from ringfence.git import index as gitindex


def seeds() -> list[bytes]:
    return [_index(version, bytes(40), b"name", bytes(20)) for version in (2, 4)]


def check(data: bytes) -> None:
    assert gitindex.digest(data) != gitindex.digest(
        _index(2, bytes(40), data.hex().encode(), bytes(20))
    )
    status, name = data[:40].ljust(40), data[40:].replace(b"\0", b"") or b"a"
    untimed = bytes(24) + status[24:28] + bytes(12)
    for version in (2, 3, 4):
        digest = gitindex.digest(_index(version, status, name, bytes(20)))
        assert digest == gitindex.digest(_index(version, untimed, name, bytes(20)))
        assert digest != gitindex.digest(_index(version, status, name, b"1" * 20))
        assert digest != gitindex.digest(_index(version, status, name + b"x", bytes(20)))


def _index(version: int, status: bytes, name: bytes, blob: bytes) -> bytes:
    entry = status + blob + struct.pack(">H", min(len(name), 0xFFF)) + b"\0" * (version == 4) + name
    entry += bytes(1 if version == 4 else 8 - len(entry) % 8)
    return struct.pack(">4sII", b"DIRC", version, 1) + entry + b"TREE\0\0\0\1x" + bytes(20)
