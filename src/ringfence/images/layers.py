"""Applies layers to a root. Every layer is hostile.

Nobody else can reach the root while it is built, so a path that `follow` has cleared of links
stays clear. All files become the caller's; setuid bits and extended attributes are dropped.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import tarfile
from typing import IO

from ringfence import safefs
from ringfence.images.limits import MAX_DEPTH, BadImage, Budget
from ringfence.images.paths import follow
from ringfence.images.streams import CHUNK, entries

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
# Many honest images carry these. They are left out, since a sandbox gets its own.
_USUAL_DEVICES = {
    f"dev/{name}" for name in "console full null ptmx random tty urandom zero".split()
}
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_LAST_TIME = 1 << 33
_OUR_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE)


class Root:
    def __init__(self, path: str, budget: Budget) -> None:
        self._path, self._budget = path, budget
        self._new: set[int] = set()  # hashes of what this layer made, which its whiteouts spare
        os.mkdir(path)
        os.chmod(path, 0o755)

    def apply(self, layer: IO[bytes]) -> None:
        self._new = set()
        for archive, member in entries(layer, seek=False):
            try:
                self._add(archive, member)
            except BadImage as error:
                raise BadImage(f"{member.name[:200]!r}: {error}") from None
            except OSError as error:
                if error.errno in _OUR_TROUBLE or not error.errno:
                    raise
                raise BadImage(f"{member.name[:200]!r}: {error.strerror}") from None

    def _add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        self._budget.add_entry()
        if member.size and not member.isreg():
            raise BadImage("only a file can have contents")
        if not (names := _split(member.name)):
            return
        if member.ischr() or member.isblk():
            if member.isblk() or "/".join(names) not in _USUAL_DEVICES:
                raise BadImage("a device can't be part of an image")
            return
        folder = self._folder(names[:-1])
        if names[-1].startswith(_WHITEOUT):
            self._white_out(folder, names[-1], member)
        elif not member.isfifo():
            self._make(f"{folder}/{names[-1]}", archive, member)

    def _folder(self, names: list[str]) -> str:
        """The real place of a folder, made if the layer has no entry for it."""
        path = self._path
        for count, name in enumerate(names, 1):
            path = f"{path}/{name}"
            if os.path.islink(path):
                path = self._path + follow(self._path, "/".join(names[:count])).rstrip("/")
                if not os.path.isdir(path):
                    raise BadImage(f"it lies behind the link {name!r}, aimed outside the image")
            elif not os.path.lexists(path):
                self._budget.add_entry()
                self._make_folder(path, 0o755)
            self._new.add(hash(path))
        return path

    def _make_folder(self, path: str, mode: int) -> None:
        if path.count("/", len(self._path)) > MAX_DEPTH:
            raise BadImage(f"it is more than {MAX_DEPTH} folders deep")
        if not _is_folder(path):
            _remove(path)
            os.mkdir(path)
        os.chmod(path, mode & 0o1777 | 0o700)

    def _make(self, path: str, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        self._new.add(hash(path))
        if member.isdir():
            return self._make_folder(path, member.mode)
        if member.islnk():
            return self._hard_link(path, member.linkname)
        _remove(path)
        if member.issym():
            beside = os.path.dirname(path[len(self._path) + 1 :])
            if os.path.normpath(os.path.join(beside, member.linkname)).split("/")[0] == "..":
                raise BadImage(f"a link aimed outside the image, at {member.linkname[:200]!r}")
            return os.symlink(member.linkname, path)
        if not member.isreg():
            raise BadImage("it is no file, folder or link")
        self._budget.spend(member.size)
        with open(safefs.open_file(path, flags=_NEW_FILE), "wb") as file:
            _copy(archive, member, file)
            file.flush()
            os.fchmod(file.fileno(), member.mode & 0o777 | 0o400)
            # Python's compiled modules are stale unless their sources keep their time.
            when = member.mtime if 0 <= member.mtime < _LAST_TIME else 0
            os.utime(file.fileno(), (when, when))

    def _hard_link(self, path: str, text: str) -> None:
        folder, name = os.path.split(text)
        original = f"{self._path}{follow(self._path, folder).rstrip('/')}/{name}"
        if ".." in text.split("/") or not os.path.lexists(original) or _is_folder(original):
            raise BadImage(f"a hard link aimed outside the image's files, at {text[:200]!r}")
        if original != path:
            _remove(path)
            if os.path.islink(original):
                os.symlink(os.readlink(original), path)
            else:
                os.link(original, path)

    def _white_out(self, folder: str, name: str, member: tarfile.TarInfo) -> None:
        if member.size:
            raise BadImage("a whiteout can't have contents")
        doomed = os.listdir(folder) if name == _OPAQUE else [name.removeprefix(_WHITEOUT)]
        if set(doomed) & {"", ".", ".."}:
            raise BadImage("a whiteout aimed outside its folder")
        for each in doomed:
            self._remove_older(f"{folder}/{each}")

    def _remove_older(self, path: str) -> None:
        if hash(path) not in self._new:
            return _remove(path)
        self._budget.add_entry()  # Repeated whiteouts could have it looked at without end.
        if _is_folder(path):
            for name in os.listdir(path):
                self._remove_older(f"{path}/{name}")


def _copy(archive: tarfile.TarFile, member: tarfile.TarInfo, file: IO[bytes]) -> None:
    data = archive.extractfile(member)
    assert data
    shutil.copyfileobj(data, file, CHUNK)


def _split(name: str) -> list[str]:
    names = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in names:
        raise BadImage('a path with ".." could lead outside the image')
    if len(names) > MAX_DEPTH:
        raise BadImage(f"it is more than {MAX_DEPTH} folders deep")
    return names


def _is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError:
        return False


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        safefs.remove(path)
