"""Which processes are the sandbox's.

A guest that is pid 1 has a /proc of its own. Any other adopts its orphans, so they are its
descendants.
"""

from __future__ import annotations

import os
from collections.abc import Iterator


def members() -> Iterator[int]:
    """Every process but the guest."""
    if (own := os.getpid()) != 1:
        return descendants(own)
    return (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")


def descendants(root: int) -> Iterator[int]:
    """Parents first. A process's children are listed only after it has been yielded."""
    pending = children(root)
    while pending:
        yield (pid := pending.pop())
        pending += children(pid)


def children(pid: int) -> list[int]:
    return [
        int(child)
        for thread in threads(pid)
        for child in read(f"/proc/{pid}/task/{thread}/children").split()
    ]


def threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name; none if it is gone."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def read(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
    try:
        text = part = os.read(fd, 4096)
        while len(part) > 4000:
            text += (part := os.read(fd, 4096))
        return text
    except OSError:
        return b""
    finally:
        os.close(fd)
