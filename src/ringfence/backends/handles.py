"""The descriptors by which the caller holds a box on its own machine."""

import os
import select

from ringfence.errors import SandboxError

EXIT_TIME = 10  # seconds; only a process that is stuck in the kernel takes longer


def require_count(fds: list[int], sent: int) -> None:
    """With no room for them, the kernel closes those that come with READY."""
    if len(fds) < sent:
        raise SandboxError("out of file descriptors; raise `ulimit -n`")


def has_ended(pidfd: int, patience: float) -> bool:
    end = select.poll()
    end.register(pidfd, select.POLLIN)
    return bool(end.poll(patience * 1000))


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
