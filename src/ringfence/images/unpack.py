"""Turns an archive or a folder into a configuration and a root, checking every digest.

Every layer is hostile. Nobody else can reach the root while it is built, so a path that `follow`
has cleared of links stays clear. All files become the caller's; setuid bits and extended
attributes are dropped.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import stat
import tarfile
from typing import IO, cast

from ringfence import safefs
from ringfence.images import folders, formats, streams
from ringfence.images.folders import follow
from ringfence.images.formats import Blob, Contents
from ringfence.images.limits import MAX_DEPTH, BadImage, Budget, Progress
from ringfence.images.streams import CHUNK, entries

_MAGIC = 8  # bytes
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
# Many honest images carry these. They are left out, since a sandbox gets its own.
_USUAL_DEVICES = {
    f"dev/{name}" for name in "console full null ptmx random tty urandom zero".split()
}
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_LAST_TIME = 1 << 33
_OUR_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE)


def unpack(path: str, work: str, root: str, progress: Progress) -> Contents:
    """Make the folder `root`, with `work` for temporary files."""
    try:
        return _unpack(path, work, root, progress)
    except streams.DAMAGE as error:
        raise BadImage(
            f"it is damaged, or no image ({str(error)[:200]}); give an OCI or `docker save` "
            "archive, or a root folder"
        ) from None


def _unpack(path: str, work: str, root: str, progress: Progress) -> Contents:
    contents: Contents | None = None
    if os.path.isfile(path):
        packed = os.path.getsize(path)
        path = _expand(path, work, progress)
        contents = formats.in_archive(path)
    elif formats.is_layout(path):
        contents = formats.in_folder(path)
        packed = sum(layer.size for layer in set(contents.layers))
    else:
        folders.pack(path, path := f"{work}/folder.tar")
        packed = os.path.getsize(path)
    # One budget for what is written, and one for what is only read, such as padding.
    tree, read = Root(root, Budget(packed)), Budget(packed)
    if contents is None:
        digest = _apply(_whole(path), tree, read, work, "Unpacking", progress)
        return Contents(formats.one_layer(digest), [], [])
    config = formats.parse(contents.config, formats.Config, "configuration")
    formats.check_platform([config])
    formats.check_settings(config.config)
    expected, count = config.rootfs.diff_ids or [], len(contents.layers)
    if len(expected) != count:
        raise BadImage(f"it has {count} layers, and its configuration lists {len(expected)}")
    for number, (layer, digest) in enumerate(zip(contents.layers, expected, strict=True), 1):
        name = f"layer {number} of {count}"
        if layer.digest:  # First, so that nothing parses a layer that was tampered with.
            with open(layer.file, "rb") as file:
                found = _watched(file, layer, f"Checking {name}", progress).finish()
            formats.check_digest(name, found, layer.digest)
        try:
            found = _apply(layer, tree, read, work, f"Unpacking {name}", progress)
        except BadImage as error:
            raise BadImage(f"in {name}, {error}") from None
        formats.check_digest(name, found, digest)
    return contents


def _whole(path: str) -> Blob:
    return Blob(path, 0, os.path.getsize(path))


def _expand(path: str, work: str, progress: Progress) -> str:
    """An archive is read out of order, so a compressed one is expanded first."""
    with open(path, "rb") as file:
        if not streams.is_compressed(start := file.read(_MAGIC)):
            return path
        packed = _watched(file, blob := _whole(path), "Expanding", progress)
        with (
            streams.decompressed(packed.stream, start, work) as plain,
            open(f"{work}/expanded.tar", "wb") as copy,
        ):
            shutil.copyfileobj(streams.HashingReader(plain, Budget(blob.size).spend).stream, copy)
        return copy.name


def _apply(blob: Blob, tree: Root, budget: Budget, work: str, step: str, progress: Progress) -> str:
    """Returns the digest of the layer as a plain tar file."""
    with open(blob.file, "rb") as file:
        start = os.pread(file.fileno(), _MAGIC, blob.offset)
        packed = _watched(file, blob, step, progress)
        with streams.decompressed(packed.stream, start, work) as plain:
            hashing = streams.HashingReader(plain, budget.spend)
            tree.apply(hashing.stream)
            return hashing.finish()


def _watched(file: IO[bytes], blob: Blob, step: str, progress: Progress) -> streams.HashingReader:
    reader = _BlobReader(file, blob)
    return streams.HashingReader(
        cast("IO[bytes]", reader), lambda _: progress(step, reader.done, blob.size)
    )


class _BlobReader(io.RawIOBase):
    def __init__(self, file: IO[bytes], blob: Blob) -> None:
        self._fd, self._blob, self.done = file.fileno(), blob, 0

    def read(self, size: int = streams.CHUNK, /) -> bytes:
        size = min(size, self._blob.size - self.done)
        data = os.pread(self._fd, size, self._blob.offset + self.done)
        self.done += len(data)
        return data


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
        self._budget.add_entry()  # Or repeated whiteouts could scan it without end.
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
