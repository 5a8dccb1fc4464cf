"""Maps each supervised system call to its handler, and says where its arguments are.

A handler gets the `Services`, the `Call` and the call's six arguments.
"""

from __future__ import annotations

import os
from typing import Callable, NamedTuple  # noqa: UP035

from ringfence.guest.supervisor import processes, queries
from ringfence.guest.supervisor.call import Call
from ringfence.guest.supervisor.changes import REMOVE_FOLDER, Changes
from ringfence.guest.supervisor.opens import Opens
from ringfence.guest.supervisor.paths import CWD
from ringfence.guest.supervisor.queries import NO_FOLLOW, Queries
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.sockets import Sockets
from ringfence.guest.supervisor.tracing import Restarter


class Services(NamedTuple):
    """The objects that answer calls."""

    resolver: PathResolver
    opens: Opens
    queries: Queries
    changes: Changes
    sockets: Sockets
    process_limit: processes.ProcessLimit
    restarter: Restarter


Handler = Callable[[Services, Call, "tuple[int, ...]"], int]

_CREAT = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_DONT_FOLLOW_WATCH = 0x02000000
OUR_CALLS = ("fstat", "statx", "renameat2")  # which the supervisor makes by number
FORKS = ("clone", "fork", "vfork")

# Every supervisor has these, so that a signal doesn't fail the calls that wait for it.
FOR_SIGNALS: dict[str, Handler] = {
    "rt_sigaction": lambda d, c, a: processes.restart_after_children(c, a[1]),
    **dict.fromkeys(("alarm", "setitimer", "timer_create"), lambda d, c, a: d.restarter.follow(c)),
    "ptrace": lambda d, c, a: d.restarter.release_to_debugger(c, *a[:2]),
}
HANDLERS: dict[str, Handler] = {
    **FOR_SIGNALS,
    "open": lambda d, c, a: d.opens.open(c, CWD, *a[:3]),
    "openat": lambda d, c, a: d.opens.open(c, *a[:4]),
    "creat": lambda d, c, a: d.opens.open(c, CWD, a[0], _CREAT, a[1]),
    "stat": lambda d, c, a: d.queries.stat(c, CWD, a[0], a[1], 0),
    "lstat": lambda d, c, a: d.queries.stat(c, CWD, a[0], a[1], NO_FOLLOW),
    "newfstatat": lambda d, c, a: d.queries.stat(c, *a[:4]),
    "statx": lambda d, c, a: d.queries.statx(c, *a[:5]),
    "access": lambda d, c, a: d.queries.access(c, CWD, a[0], a[1], 0),
    "faccessat": lambda d, c, a: d.queries.access(c, a[0], a[1], a[2], 0),
    "faccessat2": lambda d, c, a: d.queries.access(c, *a[:4]),
    "readlink": lambda d, c, a: d.queries.readlink(c, CWD, *a[:3]),
    "readlinkat": lambda d, c, a: d.queries.readlink(c, *a[:4]),
    "getxattr": lambda d, c, a: d.queries.attributes(c, a[0], a[1], a[2], a[3], 0),
    "lgetxattr": lambda d, c, a: d.queries.attributes(c, a[0], a[1], a[2], a[3], NO_FOLLOW),
    "listxattr": lambda d, c, a: d.queries.attributes(c, a[0], None, a[1], a[2], 0),
    "llistxattr": lambda d, c, a: d.queries.attributes(c, a[0], None, a[1], a[2], NO_FOLLOW),
    **dict.fromkeys(("chdir", "statfs"), lambda d, c, a: d.queries.visit(c, 0)),
    "execve": lambda d, c, a: d.queries.execute(c),
    "getcwd": lambda d, c, a: d.queries.getcwd(c, *a[:2]),
    "getdents64": lambda d, c, a: queries.list_entries(d.resolver, c, *a[:3]),
    "inotify_add_watch": lambda d, c, a: d.queries.visit(
        c, 1, NO_FOLLOW if a[2] & _DONT_FOLLOW_WATCH else 0
    ),
    "mmap": lambda d, c, a: d.queries.map_code(c, a[4]),
    "mkdir": lambda d, c, a: d.changes.mkdir(c, CWD, *a[:2]),
    "mkdirat": lambda d, c, a: d.changes.mkdir(c, *a[:3]),
    "mknod": lambda d, c, a: d.changes.mknod(c, CWD, *a[:2]),
    "mknodat": lambda d, c, a: d.changes.mknod(c, *a[:3]),
    "symlink": lambda d, c, a: d.changes.symlink(c, a[0], CWD, a[1]),
    "symlinkat": lambda d, c, a: d.changes.symlink(c, *a[:3]),
    "unlink": lambda d, c, a: d.changes.unlink(c, CWD, a[0], 0),
    "rmdir": lambda d, c, a: d.changes.unlink(c, CWD, a[0], REMOVE_FOLDER),
    "unlinkat": lambda d, c, a: d.changes.unlink(c, *a[:3]),
    "rename": lambda d, c, a: d.changes.rename(c, CWD, a[0], CWD, a[1], 0),
    "renameat": lambda d, c, a: d.changes.rename(c, a[0], a[1], a[2], a[3], 0),
    "renameat2": lambda d, c, a: d.changes.rename(c, *a[:5]),
    "link": lambda d, c, a: d.changes.link(c, CWD, a[0], CWD, a[1], 0),
    "linkat": lambda d, c, a: d.changes.link(c, *a[:5]),
    "chmod": lambda d, c, a: d.changes.chmod(c, CWD, a[0], a[1], 0),
    "fchmod": lambda d, c, a: d.changes.chmod(c, a[0], None, a[1], 0),
    "fchmodat": lambda d, c, a: d.changes.chmod(c, a[0], a[1], a[2], 0),
    "fchmodat2": lambda d, c, a: d.changes.chmod(c, *a[:4]),
    "chown": lambda d, c, a: d.changes.chown(c, CWD, a[0], a[1], a[2], 0),
    "lchown": lambda d, c, a: d.changes.chown(c, CWD, a[0], a[1], a[2], NO_FOLLOW),
    "fchown": lambda d, c, a: d.changes.chown(c, a[0], None, a[1], a[2], 0),
    "fchownat": lambda d, c, a: d.changes.chown(c, *a[:5]),
    "truncate": lambda d, c, a: d.changes.truncate(c, *a[:2]),
    "utime": lambda d, c, a: d.changes.set_times(c, CWD, a[0], a[1], 0, 0),
    "utimes": lambda d, c, a: d.changes.set_times(c, CWD, a[0], a[1], 0, 1000),
    "futimesat": lambda d, c, a: d.changes.set_times(c, a[0], a[1], a[2], 0, 1000),
    "utimensat": lambda d, c, a: d.changes.set_times(c, a[0], a[1], a[2], a[3], 1),
    "setxattr": lambda d, c, a: d.changes.set_attribute(c, CWD, a[0], 0),
    "lsetxattr": lambda d, c, a: d.changes.set_attribute(c, CWD, a[0], NO_FOLLOW),
    "fsetxattr": lambda d, c, a: d.changes.set_attribute(c, a[0], None, 0),
    "removexattr": lambda d, c, a: d.changes.remove_attribute(c, CWD, a[0], 0),
    "lremovexattr": lambda d, c, a: d.changes.remove_attribute(c, CWD, a[0], NO_FOLLOW),
    "fremovexattr": lambda d, c, a: d.changes.remove_attribute(c, a[0], None, 0),
    "socket": lambda d, c, a: d.sockets.make(c, *a[:3]),
    "socketpair": lambda d, c, a: d.sockets.make_pair(c, a[1], a[3]),
    "bind": lambda d, c, a: d.sockets.bind(c, *a[:3]),
    "listen": lambda d, c, a: d.sockets.listen(c, *a[:2]),
    "connect": lambda d, c, a: d.sockets.connect(c, *a[:3]),
    **dict.fromkeys(FORKS, lambda d, c, a: d.process_limit.fork(c)),
    "kill": lambda d, c, a: processes.kill(c, *a[:2]),
    "fcntl": lambda d, c, a: processes.on_process_or_group(c, a[2]),
    **dict.fromkeys(("setpriority", "ioprio_set"), lambda d, c, a: processes.on_process(c, a[1])),
    **dict.fromkeys(
        (
            "tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open prlimit64 sched_setaffinity "
            "sched_setattr sched_setparam sched_setscheduler"
        ).split(),
        lambda d, c, a: processes.on_process(c, a[0]),
    ),
}

# These replace the usual handlers where mounts enforce the whole policy.
WATCHED_OPENS: dict[str, Handler] = {
    "open": lambda d, c, a: d.opens.watch(c, CWD, *a[:2]),
    "openat": lambda d, c, a: d.opens.watch(c, *a[:3]),
}
FOR_OVERLAYS: dict[str, Handler] = {
    "link": lambda d, c, a: d.changes.link_unless_object(c, CWD, a[0]),
    "linkat": lambda d, c, a: d.changes.link_unless_object(c, *a[:2]),
    "rename": lambda d, c, a: d.changes.rename_if_folder(c, CWD, a[0], CWD, a[1], 0),
    "renameat": lambda d, c, a: d.changes.rename_if_folder(c, *a[:4], 0),
    "renameat2": lambda d, c, a: d.changes.rename_if_folder(c, *a[:5]),
    **dict.fromkeys(("unlink", "rmdir"), lambda d, c, a: d.changes.watch(c, CWD, a[0])),
    "unlinkat": lambda d, c, a: d.changes.watch(c, *a[:2]),
}
