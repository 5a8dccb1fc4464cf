"""Socket flags and calls that not every system has."""

import _socket
import os
import struct
import sys

# Python ignores SIGPIPE, so this matters only to a caller that has undone that.
NO_SIGNAL: int = getattr(_socket, "MSG_NOSIGNAL", 0)
# Without it, use `os.set_inheritable` on what arrives.
CLOSE_ON_EXEC: int = getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
RESET_ON_CLOSE = (_socket.SOL_SOCKET, _socket.SO_LINGER, _NO_LINGER)

if sys.platform == "win32":

    def receive(fd: int, size: int, /) -> bytes:
        """There, a socket's number is no file descriptor."""
        borrowed = _socket.socket(fileno=fd)
        try:
            borrowed.setblocking(False)
            return borrowed.recv(size)
        finally:
            borrowed.detach()

else:
    receive = os.read
