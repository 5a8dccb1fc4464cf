"""The supervisor's paths, which are bytes, and the three forms that a resolved path takes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ringfence.linux import calls, proc

CWD = calls.AT_FDCWD


def upwards(path: bytes) -> Iterator[bytes]:
    """`path` and each folder above it, except the root."""
    while path:
        yield path
        path = path.rpartition(b"/")[0]


def below(path: bytes, folder: bytes) -> bool:
    """Whether `path` is `folder`, or lies beneath it."""
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in (b"", b"/")


class ResolvedPath(NamedTuple):
    """A caller's path with its links resolved, as the supervisor is to open it."""

    folder: int
    path: bytes  # if empty, `folder` is the thing itself
    moved: bool  # the kernel, given the caller's path, would arrive somewhere else
    shown: bytes = b""
    fd: int = -1  # O_PATH, if it has been opened already


class FoundFile(NamedTuple):
    """An open file or folder, which can't be swapped between a check and a use."""

    fd: int  # O_PATH
    real: bytes

    @property
    def fd_path(self) -> bytes:
        """A path to this very file, whatever has become of its name."""
        return proc.fd_path(self.fd).encode()

    @property
    def is_nameless(self) -> bool:
        """Whether it is a pipe, a socket or a piece of memory."""
        is_memory = self.real.startswith(b"/memfd:") and not os.fstat(self.fd).st_nlink
        return is_memory or not self.real.startswith(b"/")


class FolderEntry(NamedTuple):
    """A name in an open folder. Nothing need have that name yet."""

    folder: FoundFile
    name: bytes  # with any slash that followed it
    real: bytes
