"""Reads a log, through all its files, while others write and rotate it. A log is untrusted."""

import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, NamedTuple, NoReturn

from ringfence.audit.chain import LONGEST
from ringfence.audit.place import generations, lock
from ringfence.errors import PolicyError

_POLL = 0.1
_START = re.compile(rb'"kind":"run","sandbox":"[^"]*","backend":"[^"]*","start":([0-9]{1,18}),')


class Line(NamedTuple):
    file: str
    row: int
    data: bytes
    finished: bool = True

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.row}"

    def record(self) -> dict[str, Any] | None:
        try:
            found = json.loads(self.data, parse_constant=_refuse)
        except (ValueError, RecursionError):
            return None
        return found if isinstance(found, dict) else None


def start_of(line: Line) -> int | None:
    """For a run's record, the number of its start's. This is quicker than parsing the line."""
    found = _START.search(line.data, 0, 512)
    return int(found[1]) if found else None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


class _File:
    def __init__(self, name: str, stack: ExitStack) -> None:
        descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        stack.callback(os.close, descriptor)
        self.status = os.fstat(descriptor)
        if not stat.S_ISREG(self.status.st_mode):
            raise PolicyError(f"{name} is not a plain file; name an audit log")
        self.name, self.descriptor = name, descriptor
        self._offset = self._row = 0

    def is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(self.status, os.stat(path))
        except FileNotFoundError:
            return False

    def lines(self, end: int | None, *, unfinished: bool) -> Iterator[Line]:
        """The unread lines that start before the offset `end`."""
        if os.fstat(self.descriptor).st_size < self._offset:  # Somebody emptied it.
            self._offset = self._row = 0
        with open(self.descriptor, "rb", closefd=False) as file:
            file.seek(self._offset)
            while end is None or self._offset < end:
                data, finished = _next_line(file)
                if not finished:
                    if data and unfinished:
                        yield Line(self.name, self._row + 1, data, finished=False)
                    return
                self._offset, self._row = file.tell(), self._row + 1
                yield Line(self.name, self._row, data)


def _next_line(file: BinaryIO) -> tuple[bytes, bool]:
    """A line, or the start of one that is too long to be a record, and whether it has its end."""
    data = piece = file.readline(2 * LONGEST)
    while piece and not piece.endswith(b"\n"):
        piece = file.readline(2 * LONGEST)
    return data.removesuffix(b"\n"), bool(piece)


def _open_all(path: str, stack: ExitStack) -> list[_File]:
    """Open a consistent set of the log's files, oldest first."""
    while True:
        newest, files = None, []
        with suppress(FileNotFoundError):
            newest = _File(path, stack)
        if newest:
            # A writer that was stopped must not keep us from reading.
            with suppress(OSError):
                lock(newest.descriptor, fcntl.LOCK_SH, patience=1)
            newest.status = os.fstat(newest.descriptor)
        for name in generations(path)[:-1]:
            with suppress(FileNotFoundError):
                files.append(_File(name, stack))
        unchanged = newest.is_at(path) if newest else not os.path.exists(path)
        if newest:
            fcntl.flock(newest.descriptor, fcntl.LOCK_UN)
            files.append(newest)
        if unchanged:
            return files


def read(path: str) -> Iterator[Line]:
    """Each line that the log has now."""
    with ExitStack() as stack:
        files = _open_all(path, stack)
        if not files:
            raise PolicyError(f"there is no audit log at {path}; run something, or name the file")
        for file in files:
            yield from file.lines(file.status.st_size, unfinished=True)


def follow(path: str) -> Iterator[Line]:
    """Each line, and then each new one as it comes. The log need not exist yet."""
    current: _File | None = None
    with ExitStack() as held:
        while True:
            if current and current.is_at(path):
                yield from current.lines(None, unfinished=False)
            else:
                with ExitStack() as opened:
                    files = _open_all(path, opened)
                    if current:
                        yield from current.lines(None, unfinished=False)
                        files = _after(current, files)
                    for file in files:
                        yield from file.lines(None, unfinished=False)
                    if files:
                        # The file stays open, or a new file could reuse its inode and be mistaken
                        # for it.
                        held.close()
                        held.push(opened.pop_all())
                        current = files[-1]
            time.sleep(_POLL)


def _after(current: _File, files: list[_File]) -> list[_File]:
    for index, file in enumerate(files):
        if os.path.samestat(file.status, current.status):
            return files[index + 1 :]
    # The file was removed or rotated out, and all earlier lines have been shown.
    last_written = os.fstat(current.descriptor).st_mtime_ns
    return [f for f in files if f is files[-1] or f.status.st_mtime_ns >= last_written]
