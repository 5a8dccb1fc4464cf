"""Git's index file, versions 2 to 4: what it stages, and its skip-worktree bits.

Git takes an entry with that bit as unchanged without looking at the file, which is what a hidden
file needs. `sparse-checkout` clears the bit, so assume-unchanged is set beside it.
Damaged input raises ValueError.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Optional

MAX_SIZE = 64 << 20
_MAX_NAME = 1 << 14
_MAX_NAMES = 4 * MAX_SIZE  # Version 4 shares prefixes, so names can far outgrow the file.
_OFFSETS = (b"EOIE", b"IEOT")
_CACHES = (b"TREE", b"UNTR", b"FSMN", *_OFFSETS)
_HASHES = {20: "sha1", 32: "sha256"}
_STAT_SIZE = 40
_ASSUME_UNCHANGED, _EXTENDED, _STAGE, _NAME_LENGTH = 0x8000, 0x4000, 0x3000, 0xFFF
_SKIP_WORKTREE = 0x4000  # In the extended flags.
_STAT = struct.Struct(">10I")
_FLAGS = struct.Struct(">H")

Entries = dict[bytes, Optional[tuple[bytes, int, int]]]
"""By name: an entry's status and id, its flags and its extended flags; or None for no entry."""


class Staged(NamedTuple):
    id: bytes
    is_watched: bool
    """Git has seen the file and compares with it: it is merged, and no flag says otherwise."""


def is_index(path: str) -> bool:
    return path.endswith("/index") and "/.git/" in f"/{path}"


def digest(data: bytes) -> str:
    """A hash of what is staged, apart from the file times that `git status` caches."""
    try:
        index = _Index(data)
    except ValueError:
        return hashlib.sha256(data).hexdigest()
    summed = hashlib.sha256()
    for start, end, _, _, _ in index.entries:
        summed.update(data[start + 24 : start + 28] + data[start + _STAT_SIZE : end])
    for extension in index.extensions:
        if not extension.startswith(_CACHES):
            summed.update(extension)
    return f"index:{summed.hexdigest()}"


def names(data: bytes) -> list[bytes]:
    """The tracked paths. A sparse index gives a folder that it leaves out with a final slash."""
    return [name for _, _, _, _, name in _Index(data).entries if name]


def staged(data: bytes, paths: Iterable[bytes]) -> tuple[dict[bytes, Staged], str | None]:
    """The entries at or beneath `paths`, and the name of a split index's shared file."""
    index = _Index(data)
    wanted, found = set(index.beneath(tuple(paths))), {}
    for start, _, flags, more, name in index.entries:
        if name in wanted:
            has_times = any(data[start : start + 16])
            is_watched = has_times and not (more or flags & (_ASSUME_UNCHANGED | _STAGE))
            found[name] = Staged(index.id_at(start), is_watched)
    link = next((each for each in index.extensions if each.startswith(b"link")), None)
    return found, f"sharedindex.{link[8 : 8 + index.id_size].hex()}" if link else None


def skip(data: bytes, paths: Iterable[bytes]) -> bytes:
    """Set skip-worktree and assume-unchanged on the entries at or beneath the relative `paths`."""
    paths = tuple(paths)
    if not _may_list(data, paths):
        return data
    index = _Index(data)
    return index.with_bits(dict.fromkeys(index.beneath(paths), (True, True)))


def assume_unchanged(data: bytes, paths: Iterable[bytes]) -> bytes:
    """As `skip`, but with skip-worktree cleared."""
    index = _Index(data)
    return index.with_bits(dict.fromkeys(index.beneath(tuple(paths)), (False, True)))


def id_size(data: bytes) -> int:
    return _Index(data).id_size


def differences(
    data: bytes, paths: Iterable[bytes], tree: dict[bytes, tuple[int, bytes]]
) -> tuple[Entries, Entries]:
    """The index's and the tree's entries for the files at or beneath `paths` on which they differ.

    `tree` has a mode and an id by name. A file with a conflict is passed over.
    """
    index, tree = _Index(data), dict(tree)
    wanted = set(index.beneath(tuple(paths)))
    ours: Entries = {}
    for start, _, flags, more, name in index.entries:
        if name not in wanted:
            continue
        if flags & _STAGE or tree.get(name) == (
            _STAT.unpack_from(data, start)[6],
            index.id_at(start),
        ):
            tree.pop(name, None)
        else:
            ours[name] = data[start : start + _STAT_SIZE + index.id_size], flags, more
    theirs: Entries = dict.fromkeys(ours)
    for name, (mode, target) in tree.items():
        ours.setdefault(name, None)
        status = bytes(24) + mode.to_bytes(4, "big") + bytes(12)
        theirs[name] = status + target, min(len(name), _NAME_LENGTH), 0
    return ours, theirs


def replace(data: bytes, entries: Entries) -> bytes:
    """The index with `entries` in place of its own of those names, and without its caches."""
    if not entries:
        return data
    index = _Index(data)
    if any(extension[:1].islower() for extension in index.extensions):
        raise ValueError("a split or sparse index has entries elsewhere")
    fixed = _STAT_SIZE + index.id_size
    rows = [
        (n, (data[at : at + fixed], f, m)) for at, _, f, m, n in index.entries if n not in entries
    ]
    rows += [(name, entry) for name, entry in entries.items() if entry]
    version = 4 if index.version == 4 else 3 if any(more for _, (_, _, more) in rows) else 2
    parts, last = [struct.pack(">4sII", b"DIRC", version, len(rows))], b""
    for name, (head, flags, more) in sorted(rows, key=lambda row: row[0]):
        head += b"".join(map(_FLAGS.pack, (flags, more) if flags & _EXTENDED else (flags,)))
        if version == 4:
            parts.append(head + _number(len(last)) + name + b"\0")
        else:
            parts.append(head + name + bytes(8 - (len(head) + len(name)) % 8))
        last = name
    parts += [extension for extension in index.extensions if not extension.startswith(_CACHES)]
    body = b"".join(parts)
    return body + index.checksum(body)


def _number(value: int) -> bytes:
    """As version 4 says how much of the last name to drop."""
    digits = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        digits.insert(0, 0x80 | value & 0x7F)
    return bytes(digits)


def unskip(data: bytes, paths: Iterable[bytes], host: bytes, shown_ns: int = 1 << 63) -> bytes:
    """Give the entries at or beneath `paths` the two bits that they have in the index `host`.

    `shown_ns` is the mtime of the index that `data` was made from. A file as new as that may have
    changed with its times the same. Git marks such an entry when it next writes the index, by a
    size of 0, but not one that it skips.
    """
    paths = tuple(paths)
    if not (_may_list(data, paths) or _may_list(host, paths)):
        return data
    index, own, moved = _Index(data), {}, []
    if _may_list(host, paths):
        hosts = _Index(host)
        own = {name: _bits(flags, more) for _, _, flags, more, name in hosts.entries}
        hidden = set(hosts.beneath(paths))
        ids = {hosts.id_at(start) for start, _, _, _, name in hosts.entries if name in hidden}
        # `git mv` takes the bits along.
        moved = [
            name
            for start, _, flags, _, name in index.entries
            if flags & _ASSUME_UNCHANGED and name not in own and index.id_at(start) in ids
        ]
    bits = {name: own.get(name, (False, False)) for name in (*index.beneath(paths), *moved)}
    marked = bytearray(data)
    for start, _, _, _, name in index.entries:
        if name in bits and _STAT.unpack_from(data, start)[2] >= shown_ns // 10**9:
            marked[start + _STAT_SIZE - 4 : start + _STAT_SIZE] = bytes(4)
    if marked != data:
        body = bytes(marked[: -index.id_size])
        index.data = body + index.checksum(body)
    return index.with_bits(bits)


def restat(
    data: bytes, look: Callable[[bytes], tuple[os.stat_result, os.stat_result] | None]
) -> bytes:
    """The index for a copy of its checkout. `look` gives the status of a file and of its copy.

    An entry that matches the file is updated to match the copy, which has the same mtime. One that
    doesn't is left so that it can't match the copy either.
    """
    index = _Index(data)
    result = bytearray(data[: -index.id_size])
    for start, _, _, _, name in index.entries:
        if not name or not (found := look(name)):
            continue
        known = _STAT.unpack_from(data, start)
        file, copy = (_stat_fields(each, known[6]) for each in found)
        # Git doesn't compare the device.
        matches = known[:4] + known[5:] == file[:4] + file[5:]
        if matches and file[2:4] == copy[2:4]:
            _STAT.pack_into(result, start, *copy)
        elif not matches and (known[2], known[9]) == (copy[2], copy[9]):
            # With `core.checkStat=minimal`, git would go by this mtime and size alone.
            _STAT.pack_into(result, start, *known[:2], 0, 0, *known[4:])
    return bytes(result) + index.checksum(result)


def _stat_fields(found: os.stat_result, mode: int) -> tuple[int, ...]:
    times = *divmod(found.st_ctime_ns, 10**9), *divmod(found.st_mtime_ns, 10**9)
    fields = *times, found.st_dev, found.st_ino, mode, found.st_uid, found.st_gid, found.st_size
    return tuple([field & 0xFFFFFFFF for field in fields])


def _bits(flags: int, more: int) -> tuple[bool, bool]:
    return bool(more & _SKIP_WORKTREE), bool(flags & _ASSUME_UNCHANGED)


def _may_list(data: bytes, paths: tuple[bytes, ...]) -> bool:
    """A search is far quicker than parsing, and before version 4 names are stored whole."""
    if data[7:8] == b"\4" or b"" in paths:
        return bool(data and paths)
    return any(path + end in data for path in paths for end in (b"\0", b"/"))


class _Index:
    def __init__(self, data: bytes) -> None:
        if len(data) > MAX_SIZE:
            raise ValueError(f"a git index may have at most {MAX_SIZE >> 20} MiB")
        self.data = data
        for self.id_size in _HASHES:  # The file doesn't say whether its ids are SHA-1 or SHA-256.
            try:
                self._parse()
            except (ValueError, IndexError, struct.error):
                continue
            return
        raise ValueError("not a git index of version 2, 3 or 4")

    def _parse(self) -> None:
        data = self.data
        signature, self.version, count = struct.unpack_from(">4sII", data)
        if signature != b"DIRC" or self.version not in (2, 3, 4):
            raise ValueError
        # Start, end before any padding, flags, extended flags, name.
        self.entries: list[tuple[int, int, int, int, bytes]] = []
        at, name, total = 12, b"", 0
        for _ in range(count):
            start, more, kept = at, 0, 0
            at += _STAT_SIZE + self.id_size + 2
            (flags,) = _FLAGS.unpack_from(data, at - 2)
            if flags & _EXTENDED:
                (more,) = _FLAGS.unpack_from(data, at)
                at += 2
            if self.version == 4:  # A number says how much of the last name to drop.
                dropped = data[at] & 0x7F
                while data[at] & 0x80 and dropped <= _MAX_NAME:
                    at += 1
                    dropped = (dropped + 1) << 7 | data[at] & 0x7F
                at, kept = at + 1, len(name) - dropped
            end = data.index(b"\0", at, at + _MAX_NAME) + 1
            name = name[:kept] + data[at : end - 1]
            total += len(name)
            if kept < 0 or total > _MAX_NAMES or min(len(name), 0xFFF) != flags & _NAME_LENGTH:
                raise ValueError
            self.entries.append((start, end, flags, more, name))
            at = end if self.version == 4 else end + (start - end) % 8
        self.extensions: list[bytes] = []
        while at < len(data) - self.id_size and len(self.extensions) < 64:
            end = at + 8 + struct.unpack_from(">I", data, at + 4)[0]
            self.extensions.append(data[at:end])
            at = end
        if at != len(data) - self.id_size:
            raise ValueError

    def id_at(self, start: int) -> bytes:
        return self.data[start + _STAT_SIZE : start + _STAT_SIZE + self.id_size]

    def beneath(self, paths: tuple[bytes, ...]) -> Iterator[bytes]:
        exact = set(paths)
        folders = tuple(path + b"/" if path else b"" for path in paths)
        for _, _, _, _, name in self.entries:
            # A sparse folder's entry must keep its bit.
            if (name in exact or name.startswith(folders)) and name[-1:] not in (b"/", b""):
                yield name

    def with_bits(self, bits: dict[bytes, tuple[bool, bool]]) -> bytes:
        """The file with skip-worktree and assume-unchanged as `bits` has them, by name."""
        data, parts, changed, extended = self.data, [], False, False
        for start, end, flags, more, name in self.entries:
            entry = data[start:end]
            wanted = bits.get(name)
            if wanted and wanted != _bits(flags, more) and not flags & _STAGE:
                fixed = _STAT_SIZE + self.id_size
                rest = entry[fixed + (4 if flags & _EXTENDED else 2) :]
                more = more & ~_SKIP_WORKTREE | _SKIP_WORKTREE * wanted[0]
                flags = flags & ~_ASSUME_UNCHANGED | _ASSUME_UNCHANGED * wanted[1]
                words = (flags | _EXTENDED, more) if more else (flags & ~_EXTENDED,)
                entry = entry[:fixed] + b"".join(map(_FLAGS.pack, words)) + rest
                changed = True
            extended |= bool(more)
            parts.append(entry if self.version == 4 else entry + bytes(-len(entry) % 8))
        if not changed:
            return data
        version = 4 if self.version == 4 else 3 if extended else 2
        parts += [extension for extension in self.extensions if not extension.startswith(_OFFSETS)]
        body = struct.pack(">4sII", b"DIRC", version, len(self.entries)) + b"".join(parts)
        return body + self.checksum(body)

    def checksum(self, body: bytes | bytearray) -> bytes:
        return hashlib.new(_HASHES[self.id_size], body, usedforsecurity=False).digest()
