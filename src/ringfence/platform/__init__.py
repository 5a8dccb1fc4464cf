"""All that differs on Windows and macOS. Here: the socket flags that not every system has."""

import _socket

# Python ignores SIGPIPE, so this matters only to a caller that has undone that.
NO_SIGNAL: int = getattr(_socket, "MSG_NOSIGNAL", 0)
# Without it, use `os.set_inheritable` on what arrives.
CLOSE_ON_EXEC: int = getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
