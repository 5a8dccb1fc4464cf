"""The file job that reports changes in a folder, by inotify in the guest, until it is ended."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import select
import stat
import struct
import sys

from ringfence.guest.files import records
from ringfence.guest.files.outbound import Details
from ringfence.guest.files.replacing import DRAFT
from ringfence.guest.streams import write_all
from ringfence.safefs import folders

_KEEP_ALIVE_EVERY = 20_000  # milliseconds
_EVENT = struct.Struct("iIII")
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED, _IS_FOLDER = 0x400, 0x800, 0x4000, 0x8000, 1 << 30
_KINDS = {
    _MODIFY: records.WRITE,
    _ATTRIB: records.CHMOD,
    _MOVED_FROM: records.RENAME,
    _MOVED_TO: records.CREATE,
    _CREATE: records.CREATE,
    _DELETE: records.REMOVE,
    _DELETE_SELF: records.REMOVE,
    _MOVE_SELF: records.RENAME,
}
_ALL = sum(_KINDS)
_NAMED_ONLY = 1 << 26  # IN_EXCL_UNLINK


class Watch:
    """Sends a `records.Detail` for each change, and a `MARK` at first and for each input byte."""

    def __init__(self, top: str, recursive: bool, detailed: bool) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "", top)
        self._top = top
        self._recursive = recursive
        self._details = Details() if detailed else None
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._fd = self._checked(self._libc.inotify_init1(os.O_NONBLOCK))
        self._folders: dict[int, str] = {}  # by watch number

    def run(self) -> None:
        if not stat.S_ISDIR(os.stat(self._top).st_mode):
            raise OSError(errno.ENOTDIR, "", self._top)
        self._add_tree("", announce=False)
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        poll.register(0, select.POLLIN)
        marks = 1
        while True:
            write_all(1, records.Detail(change=records.MARK).pack() * marks)
            if not (ready := poll.poll(_KEEP_ALIVE_EVERY)):
                write_all(1, records.Detail().pack())
            marks = 0
            if 0 in dict(ready) and not (marks := len(os.read(0, 4096))):
                return
            self._drain()

    def _drain(self) -> None:
        try:
            data, start = os.read(self._fd, records.CHUNK), 0
        except BlockingIOError:
            return
        while start < len(data):
            number, mask, _, size = _EVENT.unpack_from(data, start)
            start += _EVENT.size + size
            self._handle(number, mask, data[start - size : start].rstrip(b"\0"))

    def _handle(self, number: int, mask: int, base: bytes) -> None:
        if mask & _OVERFLOW:
            raise OSError(errno.ENOBUFS, records.CHANGES_LOST, self._top)
        if mask & _IGNORED:
            self._folders.pop(number, None)
        folder, kind = self._folders.get(number), _KINDS.get(mask & _ALL)
        if folder is None or kind is None or (folder and not base):
            return  # A subfolder's own events are reported by its parent's watch.
        if base.startswith(DRAFT.encode()):
            return
        name = os.path.join(folder, os.fsdecode(base))
        self._report(kind, name or ".")
        if self._recursive and mask & _IS_FOLDER:
            if kind == records.CREATE:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    self._add_tree(name, announce=bool(mask & _CREATE))
            elif mask & _MOVED_FROM:
                self._drop_tree(name)

    def _report(self, kind: str, name: str) -> None:
        detail = records.Detail(name)
        if self._details and kind not in (records.REMOVE, records.RENAME):
            with contextlib.suppress(OSError):
                detail = self._details.of(name, folders.beneath(self._top, name))
        write_all(1, detail._replace(change=kind).pack())

    def _add_tree(self, folder: str, announce: bool) -> None:
        """Watch `folder`. With `announce`, report what was made in it before the watch began."""
        self._add(folder)
        if not self._recursive:
            return
        closed: set[str] = set()
        for inner, found in folders.walk(os.path.join(self._top, folder), folders.Names(), closed):
            name = os.path.join(folder, inner)
            if announce:
                self._report(records.CREATE, name)
            if stat.S_ISDIR(found.st_mode):
                try:
                    self._add(name)
                except (FileNotFoundError, PermissionError):
                    closed.add(inner)

    def _add(self, folder: str) -> None:
        if len(self._folders) >= records.MAX_WATCHED:
            raise OSError(errno.ENOBUFS, records.TOO_MANY_TO_WATCH, self._top)
        path = os.fsencode(os.path.join(self._top, folder))
        number = self._libc.inotify_add_watch(self._fd, path, _ALL | _NAMED_ONLY)
        self._folders[self._checked(number)] = folder

    def _drop_tree(self, folder: str) -> None:
        for number, name in list(self._folders.items()):
            if f"{name}/".startswith(f"{folder}/"):
                self._libc.inotify_rm_watch(self._fd, number)
                del self._folders[number]

    def _checked(self, answer: int) -> int:
        if answer >= 0:
            return answer
        if (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EMFILE):
            raise OSError(errno.ENOBUFS, records.NO_WATCHES_LEFT, self._top)
        raise OSError(number, "", self._top)
