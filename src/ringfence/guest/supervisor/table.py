"""Who answers each supervised call, and where its arguments are."""

from __future__ import annotations

import os
from typing import Callable, NamedTuple  # noqa: UP035

from ringfence.guest.supervisor import processes, queries
from ringfence.guest.supervisor.call import Call
from ringfence.guest.supervisor.changes import REMOVE_FOLDER, Changer
from ringfence.guest.supervisor.opens import Opener
from ringfence.guest.supervisor.paths import CWD
from ringfence.guest.supervisor.queries import NO_FOLLOW, Looker
from ringfence.guest.supervisor.resolution import Finder
from ringfence.guest.supervisor.sockets import Sockets
from ringfence.guest.supervisor.tracing import Restarter


class Desks(NamedTuple):
    finder: Finder
    opener: Opener
    looker: Looker
    changer: Changer
    sockets: Sockets
    headcount: processes.Headcount
    restarter: Restarter


Handler = Callable[[Desks, Call, "tuple[int, ...]"], int]

_CREAT = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_DONT_FOLLOW_WATCH = 0x02000000
OUR_CALLS = ("fstat", "statx", "renameat2")  # which the supervisor makes by number
FORKS = ("clone", "fork", "vfork")

# Every supervisor has these, so that a signal doesn't fail the calls that wait for it.
FOR_SIGNALS: dict[str, Handler] = {
    "rt_sigaction": lambda d, c, a: processes.restart_after_children(c, a[1]),
    **dict.fromkeys(("alarm", "setitimer", "timer_create"), lambda d, c, a: d.restarter.follow(c)),
    "ptrace": lambda d, c, a: d.restarter.give_way(c, *a[:2]),
}
HANDLERS: dict[str, Handler] = {
    **FOR_SIGNALS,
    "open": lambda d, c, a: d.opener.open(c, CWD, *a[:3]),
    "openat": lambda d, c, a: d.opener.open(c, *a[:4]),
    "creat": lambda d, c, a: d.opener.open(c, CWD, a[0], _CREAT, a[1]),
    "stat": lambda d, c, a: d.looker.stat(c, CWD, a[0], a[1], 0),
    "lstat": lambda d, c, a: d.looker.stat(c, CWD, a[0], a[1], NO_FOLLOW),
    "newfstatat": lambda d, c, a: d.looker.stat(c, *a[:4]),
    "statx": lambda d, c, a: d.looker.statx(c, *a[:5]),
    "access": lambda d, c, a: d.looker.access(c, CWD, a[0], a[1], 0),
    "faccessat": lambda d, c, a: d.looker.access(c, a[0], a[1], a[2], 0),
    "faccessat2": lambda d, c, a: d.looker.access(c, *a[:4]),
    "readlink": lambda d, c, a: d.looker.readlink(c, CWD, *a[:3]),
    "readlinkat": lambda d, c, a: d.looker.readlink(c, *a[:4]),
    "getxattr": lambda d, c, a: d.looker.attributes(c, a[0], a[1], a[2], a[3], 0),
    "lgetxattr": lambda d, c, a: d.looker.attributes(c, a[0], a[1], a[2], a[3], NO_FOLLOW),
    "listxattr": lambda d, c, a: d.looker.attributes(c, a[0], None, a[1], a[2], 0),
    "llistxattr": lambda d, c, a: d.looker.attributes(c, a[0], None, a[1], a[2], NO_FOLLOW),
    **dict.fromkeys(("chdir", "statfs"), lambda d, c, a: d.looker.visit(c, 0)),
    "execve": lambda d, c, a: d.looker.execute(c),
    "getcwd": lambda d, c, a: d.looker.getcwd(c, *a[:2]),
    "getdents64": lambda d, c, a: queries.list_entries(d.finder, c, *a[:3]),
    "inotify_add_watch": lambda d, c, a: d.looker.visit(
        c, 1, NO_FOLLOW if a[2] & _DONT_FOLLOW_WATCH else 0
    ),
    "mmap": lambda d, c, a: d.looker.map_code(c, a[4]),
    "mkdir": lambda d, c, a: d.changer.mkdir(c, CWD, *a[:2]),
    "mkdirat": lambda d, c, a: d.changer.mkdir(c, *a[:3]),
    "mknod": lambda d, c, a: d.changer.mknod(c, CWD, *a[:2]),
    "mknodat": lambda d, c, a: d.changer.mknod(c, *a[:3]),
    "symlink": lambda d, c, a: d.changer.symlink(c, a[0], CWD, a[1]),
    "symlinkat": lambda d, c, a: d.changer.symlink(c, *a[:3]),
    "unlink": lambda d, c, a: d.changer.unlink(c, CWD, a[0], 0),
    "rmdir": lambda d, c, a: d.changer.unlink(c, CWD, a[0], REMOVE_FOLDER),
    "unlinkat": lambda d, c, a: d.changer.unlink(c, *a[:3]),
    "rename": lambda d, c, a: d.changer.rename(c, CWD, a[0], CWD, a[1], 0),
    "renameat": lambda d, c, a: d.changer.rename(c, a[0], a[1], a[2], a[3], 0),
    "renameat2": lambda d, c, a: d.changer.rename(c, *a[:5]),
    "link": lambda d, c, a: d.changer.link(c, CWD, a[0], CWD, a[1], 0),
    "linkat": lambda d, c, a: d.changer.link(c, *a[:5]),
    "chmod": lambda d, c, a: d.changer.chmod(c, CWD, a[0], a[1], 0),
    "fchmod": lambda d, c, a: d.changer.chmod(c, a[0], None, a[1], 0),
    "fchmodat": lambda d, c, a: d.changer.chmod(c, a[0], a[1], a[2], 0),
    "fchmodat2": lambda d, c, a: d.changer.chmod(c, *a[:4]),
    "chown": lambda d, c, a: d.changer.chown(c, CWD, a[0], a[1], a[2], 0),
    "lchown": lambda d, c, a: d.changer.chown(c, CWD, a[0], a[1], a[2], NO_FOLLOW),
    "fchown": lambda d, c, a: d.changer.chown(c, a[0], None, a[1], a[2], 0),
    "fchownat": lambda d, c, a: d.changer.chown(c, *a[:5]),
    "truncate": lambda d, c, a: d.changer.truncate(c, *a[:2]),
    "utime": lambda d, c, a: d.changer.set_times(c, CWD, a[0], a[1], 0, 0),
    "utimes": lambda d, c, a: d.changer.set_times(c, CWD, a[0], a[1], 0, 1000),
    "futimesat": lambda d, c, a: d.changer.set_times(c, a[0], a[1], a[2], 0, 1000),
    "utimensat": lambda d, c, a: d.changer.set_times(c, a[0], a[1], a[2], a[3], 1),
    "setxattr": lambda d, c, a: d.changer.set_attribute(c, CWD, a[0], 0),
    "lsetxattr": lambda d, c, a: d.changer.set_attribute(c, CWD, a[0], NO_FOLLOW),
    "fsetxattr": lambda d, c, a: d.changer.set_attribute(c, a[0], None, 0),
    "removexattr": lambda d, c, a: d.changer.remove_attribute(c, CWD, a[0], 0),
    "lremovexattr": lambda d, c, a: d.changer.remove_attribute(c, CWD, a[0], NO_FOLLOW),
    "fremovexattr": lambda d, c, a: d.changer.remove_attribute(c, a[0], None, 0),
    "socket": lambda d, c, a: d.sockets.make(c, *a[:3]),
    "socketpair": lambda d, c, a: d.sockets.make_pair(c, a[1], a[3]),
    "bind": lambda d, c, a: d.sockets.bind(c, *a[:3]),
    "listen": lambda d, c, a: d.sockets.listen(c, *a[:2]),
    "connect": lambda d, c, a: d.sockets.connect(c, *a[:3]),
    **dict.fromkeys(FORKS, lambda d, c, a: d.headcount.fork(c)),
    "kill": lambda d, c, a: processes.kill(c, *a[:2]),
    "fcntl": lambda d, c, a: processes.aim_widely(c, a[2]),
    **dict.fromkeys(("setpriority", "ioprio_set"), lambda d, c, a: processes.aim(c, a[1])),
    **dict.fromkeys(
        (
            "tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open prlimit64 sched_setaffinity "
            "sched_setattr sched_setparam sched_setscheduler"
        ).split(),
        lambda d, c, a: processes.aim(c, a[0]),
    ),
}

# In place of those, where mounts hold the whole policy.
WATCHED_OPENS: dict[str, Handler] = {
    "open": lambda d, c, a: d.opener.watch(c, CWD, *a[:2]),
    "openat": lambda d, c, a: d.opener.watch(c, *a[:3]),
}
FOR_OVERLAYS: dict[str, Handler] = {
    "link": lambda d, c, a: d.changer.link_unless_object(c, CWD, a[0]),
    "linkat": lambda d, c, a: d.changer.link_unless_object(c, *a[:2]),
    "rename": lambda d, c, a: d.changer.rename_if_folder(c, CWD, a[0], CWD, a[1], 0),
    "renameat": lambda d, c, a: d.changer.rename_if_folder(c, *a[:4], 0),
    "renameat2": lambda d, c, a: d.changer.rename_if_folder(c, *a[:5]),
    **dict.fromkeys(("unlink", "rmdir"), lambda d, c, a: d.changer.watch(c, CWD, a[0])),
    "unlinkat": lambda d, c, a: d.changer.watch(c, *a[:2]),
}

READS, OPENS, WRITES, LISTS, RUNS = range(5)
# Landlock alone judges these well, unless a path is special. Each has its kind and paths' places.
USUALLY_PLAIN = {
    name: (kind, places)
    for kind, places, names in (
        (READS, (0,), "stat lstat access readlink chdir statfs"),
        (READS, (1,), "newfstatat statx faccessat faccessat2 readlinkat"),
        (LISTS, (), "getdents64"),
        (RUNS, (0,), "execve"),
        (OPENS, (0,), "open"),
        (OPENS, (1,), "openat"),
        (WRITES, (0,), "creat mkdir mknod unlink rmdir"),
        (WRITES, (1,), "mkdirat mknodat unlinkat"),
        (WRITES, (0, 1), "rename link"),
        (WRITES, (1, 3), "renameat renameat2 linkat"),
    )
    for name in names.split()
}
