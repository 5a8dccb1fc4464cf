"""Opens the caller's own files whatever their modes, without changing them.

A child process does the opening. It is root in a new user namespace, where it overrides the
modes of this user's files, and it passes descriptors back over a socket. This file is also that
process's program, run by path, so it imports only the standard library.
"""

import contextlib
import errno
import os
import socket
import sys

_CLONE_NEWUSER = 0x10000000
_MARKS = -1  # in place of open's flags
OPAQUE, COPIED_UP = 1, 2


def marks(fd: int) -> int:
    """What an overlay has noted on an open file or folder of its upper layer."""
    found = 0
    if sys.platform != "linux":
        return found
    for name, mark in (("user.overlay.opaque", OPAQUE), ("user.overlay.origin", COPIED_UP)):
        try:
            if os.getxattr(fd, name) == b"y" or mark == COPIED_UP:
                found |= mark
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.ENOTSUP):
                raise
    return found


class Opener:
    def __init__(self) -> None:
        import subprocess

        if sys.platform != "linux":
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
            )

    def open(self, folder: int, name: str, flags: int) -> int:
        (fd,) = self._ask(folder, name, flags)[1]
        os.set_inheritable(fd, False)
        return fd

    def marks(self, fd: int) -> int:
        return self._ask(fd, "", _MARKS)[0]

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()

    def _ask(self, fd: int, name: str, flags: int) -> tuple[int, list[int]]:
        answer, fds = b"", list[int]()
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._channel, [b"%d %s" % (flags, os.fsencode(name))], [fd])
            answer, fds, _, _ = socket.recv_fds(self._channel, 32, 1)
        number = int(answer) if answer else -errno.EACCES
        if number < 0:
            raise OSError(-number, os.strerror(-number), name)
        return number, fds


def _serve() -> None:
    import ctypes

    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(_CLONE_NEWUSER):
        return
    for file, text in (("setgroups", "deny"), ("gid_map", f"0 {gid} 1"), ("uid_map", f"0 {uid} 1")):
        with open(f"/proc/self/{file}", "w") as setting:
            setting.write(text)
    channel = socket.socket(fileno=0)
    while True:
        request, fds, _, _ = socket.recv_fds(channel, 8192, 1)
        if not request:
            return
        flags, _, name = request.partition(b" ")
        answer = 0
        try:
            if int(flags) == _MARKS:
                answer = marks(fds[0])
            else:
                fds.append(os.open(name, int(flags), dir_fd=fds[0]))
        except OSError as error:
            answer = -(error.errno or errno.EIO)
        socket.send_fds(channel, [b"%d" % answer], fds[1:])
        for fd in fds:
            os.close(fd)


if __name__ == "__main__":
    _serve()
