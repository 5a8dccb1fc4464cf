"""Runs the guest's file jobs in a wasm worker, with a `View` in place of the `os` module.

They run outside wasm because WASI has no file modes. The replacement for `os` lists each call that
it supports, so any other call fails and can't reach the host's files by mistake.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import stat
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ringfence import safefs
from ringfence.backends.wasm.messages import Plan
from ringfence.backends.wasm.worker.streams import Streams
from ringfence.backends.wasm.worker.view import View
from ringfence.guest import wire
from ringfence.guest.files import inbound, outbound, replacing, transfer
from ringfence.safefs import folders, globs

if sys.platform == "win32":
    from ringfence.platform import windows_dir_fd as os
else:
    import os

if TYPE_CHECKING:
    from ringfence.plan.spec import FilesJob

_PATHLESS = "fchmod fsdecode fsencode fstat lseek pread urandom SEEK_HOLE SEEK_SET ST_RDONLY"
_CONSTANTS = [name for name in dir(os) if name.startswith("O_") or name.endswith("_OK")]
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_BATCH = 1 << 16


def perform(spec: FilesJob, plan: Plan, streams: Streams) -> int:
    """Returns the exit status."""
    seeds = bool(spec.get("seed"))
    mounts = [m._replace(writable=m.writable or (seeds and m.seeded)) for m in plan.mounts]
    with contextlib.closing(View(mounts, plan.cwd)) as view, contextlib.ExitStack() as stack:
        system = _System(view, streams)
        stack.callback(system.close_all)
        stand_ins = {"os": system, "write_all": system.write_all, "widen": lambda fd: None}
        for module in (folders, globs, inbound, outbound, replacing):
            vars(module).update(stand_ins)
        folders.spared = dict(spec.get("spared", {}))
        folders.mountinfo = b"".join(
            b"0 0 %d / %s rw - wasi\n" % (number, _escaped(mount.inside))
            for number, mount in enumerate(mounts)
        )
        operations = transfer.OPERATIONS | {"list": system.send_names, "mkdir": system.makedirs}
        try:
            operations[spec["operation"]](*spec["arguments"])
        except OSError as error:
            streams.write(wire.STDERR, transfer.complaint(error))
            return 1
    return 0


def _escaped(path: str) -> bytes:
    return b"".join(b"\\%03o" % c if c in b" \n\\" else bytes([c]) for c in os.fsencode(path))


class _System:
    """The replacement for `os`. Descriptors 0 and 1 are the job's streams."""

    def __init__(self, view: View, streams: Streams) -> None:
        self._view, self._streams = view, streams
        self._fds: set[int] = set()
        for name in (*_PATHLESS.split(), *_CONSTANTS):
            setattr(self, name, getattr(os, name))
        self.path = SimpleNamespace(
            **{n: getattr(posixpath, n) for n in ("join", "dirname", "basename", "samestat")},
            isdir=lambda path: stat.S_ISDIR(self._mode(self.stat, path)),
            lexists=lambda path: bool(self._mode(self.lstat, path)),
            realpath=self._realpath,
        )

    def open(self, path: str, flags: int, mode: int = 0o777) -> int:
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        with self._view.locate(path, follow=follow, writes=bool(flags & _CHANGING)) as spot:
            self._fds.add(fd := os.open(spot.name, flags | safefs.FILE, mode, dir_fd=spot.folder))
        return fd

    def close(self, fd: int) -> None:
        self._fds.remove(fd)
        os.close(fd)

    def close_all(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def read(self, fd: int, size: int) -> bytes:
        return os.read(fd, size) if fd else self._streams.read(size)

    def write_all(self, fd: int, data: bytes) -> None:
        if fd == 1:
            return self._streams.write(wire.STDOUT, data)
        left = memoryview(data)
        while left:
            left = left[os.write(fd, left) :]

    write = write_all

    def sendfile(self, *_: object) -> int:
        raise OSError(errno.ENOSYS, "")

    def stat(self, path: str, follow: bool = True) -> os.stat_result:
        with self._view.locate(path, follow=follow) as spot:
            return os.lstat(spot.name, dir_fd=spot.folder)

    def lstat(self, path: str) -> os.stat_result:
        return self.stat(path, follow=False)

    def access(self, path: str, mode: int) -> bool:
        with contextlib.suppress(OSError), self._view.locate(path, writes=mode == os.W_OK) as spot:
            return os.access(spot.name, mode, dir_fd=spot.folder, follow_symlinks=False)
        return False

    def statvfs(self, path: str) -> SimpleNamespace:
        with self._view.locate(path) as spot:
            return SimpleNamespace(f_flag=0 if spot.mount.writable else os.ST_RDONLY)

    def scandir(self, path: str | bytes) -> _Listing:
        fd = self.open(os.fsdecode(path), os.O_RDONLY | os.O_DIRECTORY)
        return _Listing(fd, self.close, isinstance(path, bytes))

    def send_names(self, path: str) -> None:
        batch = bytearray()
        with self.scandir(os.fsencode(path)) as entries:
            for entry in entries:
                batch += entry.name + b"\0"
                if len(batch) >= _BATCH:
                    self.write_all(1, bytes(batch))
                    batch.clear()
        self.write_all(1, bytes(batch))

    def readlink(self, path: str) -> str:
        with self._view.locate(path, follow=False) as spot:
            return os.readlink(spot.name, dir_fd=spot.folder)

    def mkdir(self, path: str, mode: int = 0o777) -> None:
        self._change(os.mkdir, path, mode)

    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self.stat(path)
        missing = []
        while path and not self.path.isdir(path):
            missing.append(path)
            path = posixpath.dirname(path.rstrip("/"))
        for folder in reversed(missing):
            try:
                self.mkdir(folder)
            except OSError as error:
                # Above a preopened folder there is nothing, and the last one says what is wrong.
                if folder == missing[0] and not self.path.isdir(folder):
                    raise error from None

    def mkfifo(self, path: str) -> None:
        self._change(os.mkfifo, path)

    def unlink(self, path: str) -> None:
        self._change(os.unlink, path)

    def rmdir(self, path: str) -> None:
        self._change(os.rmdir, path)

    def symlink(self, text: str, path: str) -> None:
        self._change(lambda name, dir_fd: os.symlink(text, name, dir_fd=dir_fd), path)

    def utime(self, path: str | int, ns: tuple[int, int]) -> None:
        if isinstance(path, int):
            return os.utime(path, ns=ns)
        self._change(os.utime, path, ns=ns, follow_symlinks=False)

    def chmod(self, path: str, mode: int) -> None:
        with self._view.locate(path, writes=True) as spot:
            try:
                return os.chmod(spot.name, mode, dir_fd=spot.folder, follow_symlinks=False)
            except (NotImplementedError, ValueError):  # an old C library, or it is a link by now
                os.fchmod(fd := self.open(path, os.O_RDONLY), mode)
                self.close(fd)

    def rename(self, source: str, target: str) -> None:
        with contextlib.ExitStack() as stack:
            old = stack.enter_context(self._view.locate(source, follow=False, writes=True))
            try:
                with self._view.locate(target, follow=False, writes=True) as new:
                    os.rename(old.name, new.name, src_dir_fd=old.folder, dst_dir_fd=new.folder)
            except OSError:
                stack.close()  # Or the error would get the source's name.
                raise

    def _change(self, call: Callable[..., object], path: str, *more: Any, **named: Any) -> None:
        with self._view.locate(path.rstrip("/") or path, follow=False, writes=True) as spot:
            call(spot.name, *more, dir_fd=spot.folder, **named)

    def _realpath(self, path: str) -> str:
        with self._view.locate(path) as spot:
            return spot.path

    @staticmethod
    def _mode(look: Callable[[str], os.stat_result], path: str) -> int:
        try:
            return look(path).st_mode
        except OSError:
            return 0


class _Listing:
    def __init__(self, fd: int, close: Callable[[int], None], as_bytes: bool) -> None:
        self._fd, self._close, self._as_bytes = fd, close, as_bytes
        self._entries = os.scandir(fd)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self._entries.close()
        with contextlib.suppress(KeyError):  # A search that was given up ends after its job.
            self._close(self._fd)

    def __iter__(self) -> Iterator[Any]:
        for entry in self._entries:
            yield SimpleNamespace(name=os.fsencode(entry.name)) if self._as_bytes else entry
