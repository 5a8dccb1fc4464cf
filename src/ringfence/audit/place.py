"""The paths of an audit log's files, and the lock that processes share on them."""

import errno
import fcntl
import os
import time
from functools import lru_cache

from ringfence.state import state_folder, state_root

OLDER_FILES = 9


def locate(where: str | os.PathLike[str] | bool) -> str:
    """The file that a policy's `audit` value stands for."""
    if isinstance(where, bool) or where == "default":
        return _default(state_root(), os.geteuid())
    path = os.fspath(where)
    return path if path.startswith("/") else os.path.abspath(os.path.expanduser(path))


@lru_cache(maxsize=4)
def _default(root: str, user: int) -> str:
    # The arguments are the cache's key; the look-up takes a dozen system calls.
    return os.path.join(state_folder("audit"), "audit.jsonl")


def generations(path: str) -> list[str]:
    """The names that the log's files can have, oldest first."""
    return [*(f"{path}.{age}" for age in range(OLDER_FILES, 0, -1)), path]


PATIENCE = 5.0


def lock(descriptor: int, mode: int, patience: float = PATIENCE) -> None:
    """`flock` with a timeout, so that a stopped holder can't block the caller for good."""
    deadline = 0.0
    while True:
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            now = time.monotonic()
            deadline = deadline or now + patience
            if now >= deadline:
                raise OSError(errno.EAGAIN, "another process keeps it locked") from None
            time.sleep(0.0002)
