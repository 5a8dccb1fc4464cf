"""Reads a root folder on the host: to detect a change, to pack it, and to resolve paths in it."""

import errno
import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator

from ringfence import state
from ringfence.images.limits import MAX_SIZE, BadImage, Budget

_MAX_LINKS = 40
_MAX_STEPS = 512


def walk(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """The files, folders and links in `folder`, parents first. Mounts in it are not entered."""
    folder = os.path.realpath(folder)
    if os.path.commonpath([folder, os.path.realpath(state.state_root())]) == folder:
        raise BadImage("ringfence's own state is in that folder; name one that holds only a root")
    device, budget, pending = os.stat(folder).st_dev, Budget(MAX_SIZE), [""]
    while pending:
        inside = pending.pop()
        for name in sorted(os.listdir(f"{folder}/{inside}")):
            found = os.lstat(f"{folder}/{inside}{name}")
            if stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                budget.add_entry()
                budget.spend(found.st_size)
                yield inside + name, found
                if stat.S_ISDIR(found.st_mode) and found.st_dev == device:
                    pending.append(f"{inside}{name}/")


def stamp(path: str) -> str:
    """A hash that changes whenever the file or folder does."""
    parts = hashlib.sha256()
    for name, found in walk(path) if os.path.isdir(path) else [("", os.stat(path))]:
        parts.update(repr((name, found.st_ino, found.st_size, found.st_ctime_ns)).encode())
    return parts.hexdigest()


def pack(folder: str, layer: str) -> None:
    def as_roots(info: tarfile.TarInfo) -> tarfile.TarInfo:
        info.uid, info.gid, info.uname, info.gname = 0, 0, "", ""
        info.mtime = int(info.mtime) if info.isreg() else 0
        return info

    with tarfile.open(layer, "w") as archive:
        for name, _ in walk(folder):
            archive.add(f"{folder}/{name}", name, recursive=False, filter=as_roots)


def follow(root: str, path: str) -> str:
    """Resolve `path` as a sandbox would: no link leads out of `root`. Its end need not exist."""
    done: list[str] = []
    pending, links = path.split("/")[::-1], 0
    for _ in range(_MAX_STEPS):
        if not pending:
            return "/" + "/".join(done)
        name = pending.pop()
        if name == "..":
            del done[-1:]
        elif name not in ("", "."):
            here = "/".join((root, *done, name))
            if not os.path.islink(here):
                done.append(name)
                continue
            if (links := links + 1) > _MAX_LINKS:
                break
            text = os.readlink(here)
            done = [] if text.startswith("/") else done
            pending += text.split("/")[::-1]
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
