"""Takes turns at a log with other processes."""

import errno
import fcntl
import time

PATIENCE = 5.0


def lock(descriptor: int, mode: int, patience: float = PATIENCE) -> None:
    """Like `flock`, but a holder that was stopped can't hang us for good."""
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
