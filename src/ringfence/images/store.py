"""The store: unpacked images by digest, and the names that lead to them.

    v1/roots/DIGEST/   config.json, root/, and what back ends derive from them
    v1/names/HASH      one name, as JSON
    v1/work/           leased folders, where things are built and taken apart

Everything arrives and leaves by one rename, so a crash leaves only an abandoned lease. A process
that uses an image holds a shared lock on its folder, and deleting it needs the exclusive one;
until that can be had, a file in the folder marks it as unwanted.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator

import msgspec

from ringfence import safefs, state
from ringfence.linux.lease import Lease, abandoned

_VERSION = "v1"
_UNWANTED = "unwanted"
_SHORT_DIGEST = re.compile("(?:sha256:)?([0-9a-f]{12,64})")

_held: dict[str, int] = {}


class Name(msgspec.Struct):
    name: str
    digest: str
    stamp: str = ""  # of the file or folder, if the name is a path


def _place(kind: str) -> str:
    return state.state_folder(f"images/{_VERSION}/{kind}")


def folder_of(digest: str) -> str:
    return f"{_place('roots')}/{digest.removeprefix('sha256:')}"


def workplace() -> contextlib.AbstractContextManager[str]:
    """A private folder on the store's file system, removed afterwards."""
    sweep()
    return _leased()


@contextlib.contextmanager
def _leased() -> Iterator[str]:
    lease = Lease(_place("work"))
    try:
        yield lease.path
    finally:
        with contextlib.suppress(OSError):
            safefs.remove(lease.path)
        lease.release()


def add(built: str, digest: str) -> None:
    """Move a finished folder in, and hold it. If somebody was quicker, theirs is as good."""
    while not hold(digest):
        _flush(built)
        try:
            os.rename(built, folder_of(digest))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{folder_of(digest)}/{_UNWANTED}")


def _flush(folder: str) -> None:
    """After a power cut, the rename mustn't be there without the files."""
    import ctypes

    fd = os.open(folder, os.O_RDONLY)
    try:
        getattr(ctypes.CDLL(None), "syncfs", os.fsync)(fd)
    finally:
        os.close(fd)


def hold(digest: str) -> bool:
    """Keep an image's files for as long as this process lives. False if it isn't there."""
    folder = folder_of(digest)
    if (known := _held.get(folder)) is not None and _is_at(known, folder):
        return True
    if (fd := _lock(folder, fcntl.LOCK_SH)) is None:
        return False
    _held[folder] = fd
    return True


def _lock(folder: str, how: int) -> int | None:
    with contextlib.ExitStack() as undo, contextlib.suppress(FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        undo.callback(os.close, fd)
        fcntl.flock(fd, how)
        if _is_at(fd, folder):  # It may have been removed during the wait.
            undo.pop_all()
            return fd
    return None


def _is_at(fd: int, folder: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(folder))
    except OSError:
        return False


def remove(digest: str) -> bool:
    """Unlist an image at once. Returns False if its files have to stay, as they are in use."""
    folder = folder_of(digest)
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(f"{folder}/{_UNWANTED}", os.O_CREAT, 0o600))
    for name in names():
        if name.digest == digest:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_name_file(name.name))
    sweep()
    return not os.path.exists(folder)


def sweep() -> None:
    """Delete what dead processes were working on, and removed images that nobody uses now."""
    for left in abandoned(_place("work")):
        with contextlib.suppress(OSError):
            safefs.remove(left)
    for folder in filter(_is_unwanted, map(folder_of, os.listdir(_place("roots")))):
        with _leased() as work, contextlib.suppress(BlockingIOError):
            if (fd := _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
                try:
                    if _is_unwanted(folder):
                        os.rename(folder, f"{work}/removed")
                finally:
                    os.close(fd)


def _is_unwanted(folder: str) -> bool:
    return os.path.exists(f"{folder}/{_UNWANTED}")


def digests() -> list[str]:
    found = sorted(os.listdir(_place("roots")))
    return [f"sha256:{name}" for name in found if not _is_unwanted(folder_of(name))]


def names() -> list[Name]:
    folder = _place("names")
    return [name for file in os.listdir(folder) if (name := _read_name(f"{folder}/{file}"))]


def find(name: str, stamp: str | None = None) -> str | None:
    """The digest that a name, or the start of a digest, stands for."""
    if short := _SHORT_DIGEST.fullmatch(name):
        matches = [each for each in digests() if each.startswith(f"sha256:{short[1]}")]
        return matches[0] if len(matches) == 1 else None
    found = _read_name(_name_file(name))
    return found.digest if found and stamp in (None, found.stamp) else None


def is_digest(name: str) -> bool:
    return bool(_SHORT_DIGEST.fullmatch(name))


def give_name(name: Name, work: str) -> None:
    with open(f"{work}/name", "wb") as file:
        file.write(msgspec.json.encode(name))
    os.replace(file.name, _name_file(name.name))


def _name_file(name: str) -> str:
    return f"{_place('names')}/{hashlib.sha256(os.fsencode(name)).hexdigest()}"


def _read_name(path: str) -> Name | None:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=Name)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None
