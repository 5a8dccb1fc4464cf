"""All that differs on Windows and macOS. This file says what the system has.

Guests import this file too, and it is the only one of the folder that is sent to a remote guest.
"""

import _socket
import sys

_LINUX, _MACOS, _WINDOWS = (sys.platform == name for name in ("linux", "darwin", "win32"))

# Python ignores SIGPIPE, so this matters only to a caller that has undone that.
NO_SIGNAL: int = getattr(_socket, "MSG_NOSIGNAL", 0)
# Without it, use `os.set_inheritable` on what arrives.
CLOSE_ON_EXEC: int = getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
# macOS may garbage-collect a socket that is in flight and open in no process.
KEEPS_SOCKETS_IN_FLIGHT = not _MACOS

# Processes.
HAS_CAPABILITIES = _LINUX
HAS_FORK_SERVER = _LINUX
HAS_NAMESPACES = _LINUX
HAS_NO_NEW_PRIVS = _LINUX
HAS_PRLIMIT = _LINUX
HAS_PROC = _LINUX
HAS_RLIMITS = not _WINDOWS
CAN_DEFER_INTERRUPTS = not _WINDOWS
# On macOS, Python can't change its stack limit.
CAN_CHANGE_STACK_LIMIT = not _MACOS
# Apple's frameworks crash in a fork that doesn't exec.
FORK_MUST_EXEC = _MACOS
# On macOS, wasmtime catches traps on a thread that a fork would lose.
CAN_FORK_WASMTIME = _LINUX

# Files and descriptors.
HAS_CLOSE_RANGE = _LINUX
HAS_FALLOCATE = _LINUX
HAS_MEMFD = _LINUX
# On Windows, `st_uid` is always 0.
HAS_FILE_OWNERS = not _WINDOWS
HAS_TERMIOS = not _WINDOWS
CAN_REMOVE_MAPPED_FILES = not _WINDOWS
CAN_RESIZE_PIPES = _LINUX
# Beyond Linux, file systems mostly do.
MAY_IGNORE_CASE = not _LINUX


def highest_file_limit(hard: int) -> int:
    """The highest soft limit on open files that the system accepts under this hard limit."""
    return min(hard, 10240) if _MACOS else hard
