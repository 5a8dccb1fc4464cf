"""The file jobs that read, in the guest.

The limits here only make errors quick. The host enforces its own as well.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys

from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.guest.streams import widen, write_all
from ringfence.safefs import folders, globs

MAX_SEARCHED = 500_000
MAX_HOLES = 2 << 30
_MAX_UNSIZED = 16 << 20
_SAMPLE_EVERY = 8 << 20

kernel_tells_holes = True
"""False on gVisor and over 9P, where no file appears to have holes."""


def read(path: str, limit: int) -> None:
    fd = folders.open_regular(path, os.O_RDONLY)
    if os.fstat(fd).st_size > limit:
        raise OSError(errno.EFBIG, records.TOO_BIG_TO_READ, path)
    while data := os.read(fd, records.CHUNK):
        write_all(1, data)


def list_names(path: str) -> None:
    with os.scandir(os.fsencode(path)) as entries, open(1, "wb", closefd=False) as output:
        for entry in entries:
            output.write(entry.name + b"\0")


def describe(path: str) -> None:
    found = os.lstat(path)
    if is_link := stat.S_ISLNK(found.st_mode):
        with contextlib.suppress(OSError):
            found = os.stat(path)
    write_all(1, records.STAT.pack(is_link, found.st_mode, found.st_size, found.st_mtime))


class Details:
    """Describes files, with the names that the sandbox has for their owners."""

    def __init__(self) -> None:
        self._users, self._groups = _accounts("/etc/passwd"), _accounts("/etc/group")

    def of(self, name: str, path: str) -> records.Detail:
        found, link = os.lstat(path), ""
        if stat.S_ISLNK(found.st_mode):
            link = os.readlink(path)
            with contextlib.suppress(OSError):
                found = os.stat(path)
        user, group = str(found.st_uid), str(found.st_gid)
        owners = self._users.get(user, user), self._groups.get(group, group)
        numbers = found.st_mode, found.st_size, found.st_mtime_ns
        return records.Detail(name, *numbers, *owners, link, "", _attributes(path))


def _accounts(path: str) -> dict[str, str]:
    """Names by id, parsed here since the C library's look-up could load the sandbox's code."""
    try:
        fd = folders.open_regular(path, os.O_RDONLY)
    except OSError:
        return {}
    lines = [os.fsdecode(line).split(":") for line in os.read(fd, records.CHUNK).splitlines()]
    os.close(fd)
    return {fields[2]: fields[0][:64] for fields in reversed(lines) if len(fields) > 2}


def attribute_names(path: str) -> list[str]:
    """The extended attributes that are the user's, where the system keeps any."""
    with contextlib.suppress(OSError):
        if hasattr(os, "listxattr"):
            return [name for name in os.listxattr(path) if name.startswith("user.")]
    return []


def _attributes(path: str) -> tuple[tuple[str, str], ...]:
    """The user's extended attributes of `path`, as many as fit in a record."""
    pairs, left = [], records.MAX_DETAIL // 2
    for name in attribute_names(path):
        with contextlib.suppress(OSError):
            value = os.getxattr(path, name)
            if (left := left - len(os.fsencode(name)) - len(value) - 2) < 0:
                break
            pairs.append((name, os.fsdecode(value.replace(b"\0", b""))))
    return tuple(pairs)


def send_details(top: str, depth: int) -> None:
    """Describe `top` itself, or with a `depth`, that many levels of what is in it."""
    details, batch = Details(), bytearray()
    if not depth:
        return write_all(1, details.of("", top).pack())
    closed: set[str] = set()
    for name, found in folders.walk(top, folders.Names(), closed):
        path = folders.beneath(top, name)
        closed.clear()
        if stat.S_ISDIR(found.st_mode) and (
            name.count("/") + 1 >= depth or not os.access(path, os.R_OK | os.X_OK)
        ):
            closed.add(name)
        with contextlib.suppress(FileNotFoundError):
            batch += details.of(name, path).pack()
        if len(batch) >= records.MAX_DETAIL:
            write_all(1, bytes(batch))
            batch.clear()
    write_all(1, bytes(batch))


def collect(patterns: list[str], budget: int) -> None:
    """Send the regular files that match, passing over each that doesn't fit in `budget`."""
    seen, searched = set(), iter(range(MAX_SEARCHED))
    left_out = False
    for pattern in patterns:
        for name in globs.expand("", pattern, searched):
            if name in seen:
                continue
            seen.add(name)
            try:
                fd = folders.open_regular(name, os.O_RDONLY, follow=False)
            except OSError:
                continue
            found = os.fstat(fd)
            cost = found.st_size + len(os.fsencode(name))
            if cost <= budget:
                budget -= cost
                write_all(1, _head(name, found, found.st_size))
                _send_content(fd, name, found.st_size)
            else:
                left_out = True
            os.close(fd)
    if left_out:
        raise OSError(errno.EFBIG, "")


def _head(name: str, found: os.stat_result, size: int) -> bytes:
    mtime_ns = min(max(found.st_mtime_ns, 0), (1 << 63) - 1)
    return Record(records.FILE, name, found.st_mode, size, mtime_ns).pack()


def _send_content(fd: int, path: str, left: int) -> None:
    if sys.platform == "linux" and left > records.CHUNK:
        widen(1)
        with contextlib.suppress(OSError):  # Not every file system can; reading says what is wrong.
            while left and (count := os.sendfile(1, fd, None, min(left, records.CHUNK))):
                left -= count
    while left:
        if not (data := os.read(fd, min(left, records.CHUNK))):
            raise OSError(errno.EIO, records.SHRANK, path)
        write_all(1, data)
        left -= len(data)


def _is_hidden(found: os.stat_result, is_mounted: bool) -> bool:
    """Whether the isolation denied the access, by a mount or a rule, and not the file's mode."""
    if is_mounted and (stat.S_ISDIR(found.st_mode) or not found.st_size):
        return True
    needed = 0o5 if stat.S_ISDIR(found.st_mode) else 0o4
    mode = found.st_mode >> 6 if found.st_uid == os.geteuid() else found.st_mode
    return mode & needed == needed


def _send_unseen(names: list[str]) -> None:
    for name in names:
        write_all(1, Record(records.UNSEEN, name).pack())


class Sender:
    """Sends the file or folder `top`, of at most `limit` bytes, under the name "".

    With `read_locked`, what its owner has locked is read all the same, and what is somebody else's
    and can't be read is marked as unseen.
    """

    def __init__(self, top: str, limit: int, read_locked: bool) -> None:
        self._top = top
        self._left = limit
        self._read_locked = read_locked
        self._holes = 0
        self._unlocked: list[tuple[str, int]] = []  # the unlocked paths, and their real modes

    def run(self) -> None:
        top = self._top
        found = os.stat(top)
        if not stat.S_ISDIR(found.st_mode):
            return self._send_file(folders.open_regular(top, os.O_RDONLY), "", top)
        write_all(1, Record(records.FOLDER, "", found.st_mode).pack())
        mounts = folders.Mounts(top)
        unseen = mounts.hidden
        # A remote workspace has no stand-ins for hidden paths, and they must not look deleted.
        absent: dict[str, list[str]] = {}
        for name in sorted(unseen):
            try:
                os.lstat(folders.beneath(top, name))
            except FileNotFoundError:
                absent.setdefault(os.path.dirname(name), []).append(name)
            except OSError:
                pass  # Its folder is locked, or is no folder any more.
        _send_unseen(absent.get("", []))
        try:
            for name, found in folders.walk(top, folders.Names(), unseen):
                path = folders.beneath(top, name)
                self._lock_again(path)
                try:
                    if name not in unseen:
                        self._send(name, path, found)
                        if stat.S_ISDIR(found.st_mode):
                            _send_unseen(absent.get(name, []))
                        continue
                except FileNotFoundError:
                    continue
                except PermissionError:
                    if not (self._read_locked or _is_hidden(found, name in mounts.foreign)):
                        raise
                    unseen.add(name)
                _send_unseen([name])
        finally:
            self._lock_again("")

    def _send(self, name: str, path: str, found: os.stat_result) -> None:
        if stat.S_ISLNK(found.st_mode):
            return write_all(1, Record(records.LINK, name, link=os.readlink(path)).pack())
        is_folder = stat.S_ISDIR(found.st_mode)
        if not (is_folder or stat.S_ISREG(found.st_mode)):
            return
        if self._read_locked and folders.unlock(path, found, 0o500 if is_folder else 0o400):
            self._unlocked.append((path, found.st_mode & 0o777))
        if not is_folder:
            fd = folders.open_regular(path, os.O_RDONLY, follow=False)
            self._lock_again(path)
            return self._send_file(fd, name, path)
        if not os.access(path, os.R_OK | os.X_OK):
            raise OSError(errno.EACCES, "", path)
        write_all(1, Record(records.FOLDER, name, found.st_mode).pack())

    def _lock_again(self, now_at: str) -> None:
        while self._unlocked and not now_at.startswith(f"{self._unlocked[-1][0]}/"):
            os.chmod(*self._unlocked.pop())

    def _send_file(self, fd: int, name: str, path: str) -> None:
        try:
            found = os.fstat(fd)
            size, whole = found.st_size, bytearray()
            if small := size <= records.CHUNK:
                # The sizes in /proc and /sys mean nothing, so a small file is measured by reading.
                while data := os.read(fd, max(size, 65536)):
                    whole += data
                    if len(whole) > _MAX_UNSIZED:
                        raise OSError(errno.EFBIG, "", path)
                size = len(whole)
            elif not kernel_tells_holes:
                self._holes += _sample_holes(fd, size)
            elif (holes := size - found.st_blocks * 512) > 0:
                # Few blocks may also mean a file system that compresses.
                self._holes += holes if os.lseek(fd, 0, os.SEEK_HOLE) < size else 0
                os.lseek(fd, 0, os.SEEK_SET)
            self._left -= size
            if self._holes > MAX_HOLES:
                raise OSError(errno.EFBIG, records.TOO_SPARSE, path)
            if self._left < 0:
                raise OSError(errno.EFBIG, records.TOO_BIG, path)
            write_all(1, _head(name, found, size) + whole)
            _send_content(fd, path, 0 if small else size)
        finally:
            os.close(fd)


class ChangeSender(Sender):
    """Sends this folder, with an unseen entry for each file whose `fingerprint` is `known`."""

    def __init__(self, limit: int, known: dict[str, bytes]) -> None:
        super().__init__(".", limit, True)
        self._known = known

    def run(self) -> None:
        """Check the total size before sending, since holes and hard links evade `disk`."""
        with contextlib.suppress(PermissionError):
            sizes = (found.st_size for _, found in folders.walk(".", folders.Names(), set()))
            if sum(sizes) > self._left:
                raise OSError(errno.EFBIG, records.TOO_BIG, ".")
        super().run()

    def _send_file(self, fd: int, name: str, path: str) -> None:
        if name in self._known and self._known[name] == fingerprint(fd):
            os.close(fd)
            return write_all(1, Record(records.UNSEEN, name).pack())
        os.lseek(fd, 0, os.SEEK_SET)
        super()._send_file(fd, name, path)


def fingerprint(fd: int) -> bytes:
    """A hash of a file's content and mode, except for the owner's read and write bits."""
    import hashlib

    digest = hashlib.sha256(b"%03o" % (os.fstat(fd).st_mode & 0o177))
    while data := os.read(fd, records.CHUNK):
        digest.update(data)
    return digest.digest()


def _sample_holes(fd: int, size: int) -> int:
    """About how much of a file is zeros, up to just over `MAX_HOLES`."""
    holes, page = 0, bytes(4096)
    for start in range(0, size - _SAMPLE_EVERY + 1, _SAMPLE_EVERY):
        place = start + int.from_bytes(os.urandom(4), "big") % _SAMPLE_EVERY
        holes += _SAMPLE_EVERY * (os.pread(fd, len(page), place) == page)
        if holes > MAX_HOLES:
            break
    return holes
