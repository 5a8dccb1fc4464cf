"""x"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ringfence.linux import calls

CWD = calls.AT_FDCWD


def upwards(path: bytes) -> Iterator[bytes]:
    """`path` and each folder above it, but for the root."""
    while path:
        yield path
        path = path.rpartition(b"/")[0]


def below(path: bytes, folder: bytes) -> bool:
    """Whether `path` is `folder`, or lies beneath it."""
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in (b"", b"/")


class Spot(NamedTuple):
    """A path with its links resolved, as the supervisor is to follow it."""

    folder: int
    path: bytes  # if empty, `folder` is the thing itself
    moved: bool  # the caller's own call would arrive somewhere else
    shown: bytes = b""
    fd: int = -1  # O_PATH, if it has been opened already


class Found(NamedTuple):
    fd: int  # O_PATH
    real: bytes

    @property
    def again(self) -> bytes:
        """A path to this very file, whatever has become of its name."""
        return b"/proc/self/fd/%d" % self.fd

    @property
    def is_nameless(self) -> bool:
        """Whether it is a pipe, a socket or a piece of memory."""
        is_memory = self.real.startswith(b"/memfd:") and not os.fstat(self.fd).st_nlink
        return is_memory or not self.real.startswith(b"/")


class Entry(NamedTuple):
    """A name in a folder, which may be free."""

    folder: Found
    name: bytes  # with any slash that followed it
    real: bytes
