"""Flushes files and folders to disk, so that they survive a power cut."""

from __future__ import annotations

import errno
import fcntl
import os
import sys
from typing import Self

MAX_FSYNCS = 128  # Each waits for the disk, so past this one `syncfs` is quicker.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY, errno.ENOSYS)


class Batch:
    """Up to `count` files and folders, which are on disk once the `with` block ends."""

    def __init__(self, count: int = 1) -> None:
        self._by_device = count > MAX_FSYNCS and sys.platform == "linux"
        self._devices: dict[int, int] = {}  # a descriptor on each

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            for fd in () if failure else self._devices.values():
                if self._by_device:
                    _syncfs(fd)
                else:
                    _flush_drive(fd)
        finally:
            while self._devices:
                os.close(self._devices.popitem()[1])

    def add(self, fd: int) -> None:
        """Take a file or folder that is written in full. `fd` stays the caller's."""
        if not self._by_device:
            try:
                os.fsync(fd)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
        if (device := os.fstat(fd).st_dev) not in self._devices:
            self._devices[device] = os.dup(fd)

    def add_folder(self, path: str, parent: int | None = None) -> None:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=parent)
        except PermissionError:  # It can be written but not listed, and `fsync` needs it open.
            return os.sync()
        try:
            self.add(fd)
        finally:
            os.close(fd)


def sync_folder(path: str) -> None:
    """Make the names in a folder durable, as after a rename."""
    with Batch() as batch:
        batch.add_folder(path)


def _syncfs(fd: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).syncfs(fd):
        if (number := ctypes.get_errno()) not in (*_UNSUPPORTED, errno.EPERM):
            raise OSError(number, os.strerror(number))
        os.sync()


def _flush_drive(fd: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(fd, command)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
