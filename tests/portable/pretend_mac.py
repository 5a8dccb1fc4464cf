"""Makes a Python on Linux look like one on macOS. It is copied into a virtual environment.

It shows that our code needs nothing of Linux's, and nothing about what macOS enforces.
"""

import _socket
import ctypes
import errno
import fcntl
import os
import posix
import resource
import select
import selectors  # noqa: F401  It keeps its epoll, which stands for kqueue.
import socket
import subprocess
import sys
import sysconfig
import time
import types

HERE = os.path.dirname(__file__)
SANDBOX_EXEC = "/usr/bin/sandbox-exec"
ABSENT = {
    (os, posix): "O_PATH O_TMPFILE O_NOATIME waitid pidfd_open memfd_create eventfd splice pipe2 "
    "copy_file_range getxattr setxattr listxattr removexattr sched_getaffinity setresuid getresuid "
    "fdatasync posix_fallocate posix_fadvise getrandom unshare setns sendfile",
    (socket, _socket): "MSG_NOSIGNAL MSG_CMSG_CLOEXEC SOCK_CLOEXEC SOCK_NONBLOCK "
    "SO_PEERCRED AF_NETLINK",
    (select,): "epoll",
    (resource,): "prlimit RLIMIT_RTTIME RLIMIT_SIGPENDING RLIMIT_MSGQUEUE",
    (fcntl,): "F_SETPIPE_SZ FICLONE",
    (time,): "CLOCK_BOOTTIME",
}
_LINUX_CALLS = {"syscall", "prctl", "statx", "unshare"}
_access, _exists, _fcntl, _look_up = os.access, os.path.exists, fcntl.fcntl, socket.getaddrinfo
_readlink, _setrlimit, _start = os.readlink, resource.setrlimit, subprocess.Popen.__init__
_socketpair = socket.socketpair


def audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith("/proc"):
        raise FileNotFoundError(errno.ENOENT, "macOS has no /proc")
    if event == "ctypes.dlsym" and arguments[1] in _LINUX_CALLS:
        raise AttributeError(arguments[1])


def setrlimit(which, limits):
    if which == resource.RLIMIT_STACK or which > 8:
        raise ValueError("current limit exceeds maximum limit")
    _setrlimit(which, limits)


def socketpair(family=socket.AF_UNIX, type=socket.SOCK_STREAM):
    if type == socket.SOCK_SEQPACKET:
        raise OSError(errno.EPROTONOSUPPORT, "macOS has only the name")
    return _socketpair(family, type)


def control(fd, command, *rest):
    if command == fcntl.F_GETPATH:
        return os.fsencode(_readlink(f"/proc/self/fd/{fd}")) + b"\0"
    assert command < 1024, "that fcntl is Linux's"
    return _fcntl(fd, command, *rest)


def look_up(host, *rest, **options):
    if host not in ("localhost", "127.0.0.1", "::1"):
        raise socket.gaierror(socket.EAI_NONAME, "nodename nor servname provided, or not known")
    return _look_up(host, *rest, **options)


def stand_in(path):
    return f"{HERE}/sandbox-exec" if path == SANDBOX_EXEC else path


sysconfig.get_config_vars()
ctypes.CDLL(f"{HERE}/libsystem.so", ctypes.RTLD_GLOBAL)
os.O_EVTONLY, os.O_SYMLINK, fcntl.F_GETPATH = os.O_PATH, os.O_NOFOLLOW, 50
os.stat_result.st_birthtime = property(lambda found: found.st_ctime)
for modules, names in ABSENT.items():
    for module in modules:
        for name in names.split():
            vars(module).pop(name, None)
resource.setrlimit, fcntl.fcntl, socket.getaddrinfo = setrlimit, control, look_up
socket.socketpair = socketpair
os.access = lambda path, *rest, **options: _access(stand_in(path), *rest, **options)
subprocess.Popen.__init__ = lambda self, argv, *rest, **options: _start(
    self, argv if isinstance(argv, str) else [*map(stand_in, argv)], *rest, **options
)
os.path.exists = lambda path: not str(path).startswith("/proc") and _exists(path)
sys.modules["_scproxy"] = types.SimpleNamespace(
    _get_proxies=dict, _get_proxy_settings=lambda: {"exclude_simple": False}
)
sys.platform = "darwin"
sys.addaudithook(audit)
