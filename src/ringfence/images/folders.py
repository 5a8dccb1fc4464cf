"""Reads a root folder on the host: to detect a change, to pack it, and to resolve paths in it."""

import errno
import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator

from ringfence import state
from ringfence.images.limits import MAX_SIZE, BadImage, Budget
from ringfence.safefs import real_paths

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
        for name, found in _statuses(f"{folder}/{inside}"):
            if stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                budget.add_entry()
                budget.spend(found.st_size)
                yield inside + name, found
                if stat.S_ISDIR(found.st_mode) and found.st_dev == device:
                    pending.append(f"{inside}{name}/")


def _statuses(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with real_paths.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name, reverse=True)
        while entries:  # An entry keeps its status in memory, so each is dropped in turn.
            entry = entries.pop()
            yield entry.name, entry.stat(follow_symlinks=False)


def stamp(path: str) -> str:
    """A hash that changes whenever the file or folder does."""
    parts = hashlib.sha256()
    for name, found in walk(path) if os.path.isdir(path) else [("", os.stat(path))]:
        parts.update(repr((name, found.st_ino, found.st_size, found.st_ctime_ns)).encode())
    return parts.hexdigest()


def pack(folder: str, layer: str) -> None:
    """Write the tar file `layer`, in which root owns everything and only files have times."""
    folder = os.path.realpath(folder)
    with tarfile.open(layer, "w") as archive:
        for name, found in walk(folder):
            if stat.S_ISREG(found.st_mode):
                _add_file(archive, f"{folder}/{name}", name)
                continue
            info = tarfile.TarInfo(name)
            info.type, info.mode = tarfile.DIRTYPE, found.st_mode
            if stat.S_ISLNK(found.st_mode):
                info.type, info.linkname = tarfile.SYMTYPE, real_paths.readlink(f"{folder}/{name}")
            archive.addfile(info)


def _add_file(archive: tarfile.TarFile, path: str, name: str) -> None:
    with open(real_paths.open_file(path), "rb") as file:
        info = archive.gettarinfo(arcname=name, fileobj=file)
        info.uid, info.gid, info.uname, info.gname = 0, 0, "", ""
        info.mtime = int(info.mtime) if info.isreg() else 0  # It may be a hard link.
        archive.addfile(info, file)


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
