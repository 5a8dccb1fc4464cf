"""Reads what the commit at HEAD has at some paths, from loose objects and packs.

The repository is hostile. What is damaged, past a limit, or kept in another way (a reftable, an
alternate, a partial clone's server) raises ValueError.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator

MAX_BYTES = 64 << 20  # in all, of what is read and of what is unpacked
MAX_READS = 20_000
MAX_PACKS = 256
_CHUNK = 1 << 13
_FOLDER = 0o40000
_OFFSET_DELTA, _ID_DELTA = 6, 7
_PACK_INDEX = struct.Struct(">8s256I")


def blob_id(data: bytes, algorithm: str = "sha1") -> bytes:
    """The id that git gives a file with these contents. `algorithm` is "sha1" or "sha256"."""
    summed = hashlib.new(algorithm, b"blob %d\0" % len(data), usedforsecurity=False)
    summed.update(data)
    return summed.digest()


class Objects:
    def __init__(
        self,
        folder: bytes,
        id_size: int,
        read: Callable[[bytes, int, int], bytes],
        names: Callable[[bytes], Iterable[bytes]],
    ) -> None:
        """`read` takes a path, a size and an offset, and gives nothing for a missing file."""
        self._own, self._id_size, self._read_at, self._names = folder, id_size, read, names
        self._room, self._reads_left = MAX_BYTES, MAX_READS
        self._shared = os.path.join(folder, self._read(folder + b"/commondir").strip())

    def at_head(self, paths: Iterable[bytes]) -> dict[bytes, tuple[int, bytes]]:
        """The mode and id of each file at or beneath the relative `paths`."""
        wanted, found = set(paths), {}
        above = {path[:at] for path in wanted for at, byte in enumerate(path) if byte == ord("/")}
        try:
            tree = self._object(self._head()).partition(b"\n")[0].removeprefix(b"tree ")
            pending = [(b"", bytes.fromhex(tree.decode()), False)]
            while pending:
                folder, tree, is_whole = pending.pop()
                for mode, name, target in self._entries(self._object(tree)):
                    self._spend(len(path := folder + name))
                    is_wanted = is_whole or path in wanted
                    if mode == _FOLDER and (is_wanted or path in above):
                        pending.append((path + b"/", target, is_wanted))
                    elif is_wanted:
                        found[path] = mode, target
        except (IndexError, struct.error, zlib.error, RecursionError, OverflowError):
            raise ValueError("a damaged git object") from None
        return found

    def _head(self) -> bytes:
        text = self._read(self._own + b"/HEAD").strip()
        if text.startswith(b"ref: "):
            name = text[5:]
            text = self._read(b"%s/%s" % (self._shared, name)).strip()
            if not text:
                packed = self._read(self._shared + b"/packed-refs", MAX_BYTES // 2)
                end = packed.index(b" %s\n" % name)
                text = packed[end - 2 * self._id_size : end]
        return bytes.fromhex(text.decode())

    def _entries(self, tree: bytes) -> Iterator[tuple[int, bytes, bytes]]:
        at = 0
        while at < len(tree):
            end = tree.index(b"\0", at)
            mode, name = tree[at:end].split(b" ", 1)
            at = end + 1 + self._id_size
            yield int(mode, 8), name, tree[end + 1 : at]

    def _object(self, name: bytes) -> bytes:
        text = name.hex().encode()
        if self._read(loose := b"%s/objects/%s/%s" % (self._shared, text[:2], text[2:]), 1):
            return self._inflate(loose, 0).partition(b"\0")[2]
        folder = self._shared + b"/objects/pack"
        lists = (each for each in self._names(folder) if each.endswith(b".idx"))
        for path in (b"%s/%s" % (folder, each) for each in itertools.islice(lists, MAX_PACKS)):
            if offset := self._offset(path, name):
                return self._unpack(path.removesuffix(b"idx") + b"pack", offset)
        raise ValueError("a missing git object")

    def _offset(self, path: bytes, name: bytes) -> int:
        """Where the pack whose index is at `path` has an object, or 0."""
        header, *ends = _PACK_INDEX.unpack(self._read(path, _PACK_INDEX.size))
        if header != b"\xfftOc\0\0\0\2":
            raise ValueError("not a pack index of version 2")
        size, first, count = self._id_size, [0, *ends][name[0]], ends[-1]
        names = self._read(path, (ends[name[0]] - first) * size, _PACK_INDEX.size + first * size)
        if (at := names.find(name)) % size or at < 0:
            return 0
        offsets = _PACK_INDEX.size + count * (size + 4)
        offset = int.from_bytes(self._read(path, 4, offsets + 4 * (first + at // size)), "big")
        if offset >> 31:  # Those past 2 GiB have a table of their own.
            place = offsets + 4 * count + 8 * (offset & 0x7FFFFFFF)
            return int.from_bytes(self._read(path, 8, place), "big")
        return offset

    def _unpack(self, pack: bytes, offset: int) -> bytes:
        head = self._read(pack, 64, offset)
        kind, at = head[0] >> 4 & 7, _past_number(head, 0)
        if kind == _ID_DELTA:
            base, end = self._object(head[at : at + self._id_size]), at + self._id_size
        elif kind == _OFFSET_DELTA:
            back, end = -1, _past_number(head, at)
            for byte in head[at:end]:
                back = (back + 1) << 7 | byte & 0x7F
            base = self._unpack(pack, offset - back)
        else:
            return self._inflate(pack, offset + at)
        return self._patch(base, self._inflate(pack, offset + end))

    def _patch(self, base: bytes, delta: bytes) -> bytes:
        result, at = bytearray(), _past_number(delta, _past_number(delta, 0))
        while at < len(delta):
            step, at = delta[at], at + 1
            if step & 0x80:  # Its bits say which bytes of an offset and a size follow.
                number = 0
                for place in (place for place in range(7) if step >> place & 1):
                    number, at = number | delta[at] << 8 * place, at + 1
                start = number & 0xFFFFFFFF
                part = base[start : start + (number >> 32 or 0x10000)]
            else:
                part, at = delta[at : at + step], at + step
            self._spend(len(part) + 64)
            result += part
        return bytes(result)

    def _inflate(self, path: bytes, offset: int) -> bytes:
        inflater, parts = zlib.decompressobj(), []
        while not inflater.eof:
            if not (data := self._read(path, _CHUNK, offset)):
                raise ValueError("a git object that ends early")
            parts.append(inflater.decompress(data))  # at most 1,032 times its size
            self._spend(len(parts[-1]))
            offset += len(data)
        return b"".join(parts)

    def _read(self, path: bytes, size: int = _CHUNK, offset: int = 0) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0 or not 0 <= size <= self._room or offset < 0:
            raise ValueError("too much to read of git's objects")
        self._spend(len(data := self._read_at(path, size, offset)))
        return data

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError("too much to read of git's objects")


def _past_number(data: bytes, at: int) -> int:
    """Each byte of a number but its last has the top bit set."""
    while data[at] & 0x80:
        at += 1
    return at + 1
