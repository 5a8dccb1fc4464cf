"""Builds the seccomp programs for a policy, on the host.

*Guards* are the rules that the rest of the sandbox relies on, and they hold under every profile.
The default profile adds an allowlist, and narrows some calls by their arguments. It leaves out
mounts and namespaces, keyrings, bpf, perf, userfaultfd, fanotify, file handles, the kernel's log
and modules, setting clocks and host names, swap, quotas, I/O ports, and the obsolete.

The constants are the same on x86-64 and aarch64. Only the low half of an `int` argument is
tested, as the kernel ignores the rest.
"""

import errno
import functools
import os
import sys

from ringfence.errors import Unavailable
from ringfence.linux.seccomp import bpf
from ringfence.linux.seccomp.bpf import (
    ALLOW,
    EQUALS,
    HAS_BITS,
    MACHINES,
    Decision,
    Test,
    high,
    low,
    numbers,
    one_of,
)

_FILES = """
    access cachestat chdir chmod chown close close_range copy_file_range creat dup dup2 dup3
    faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl
    fdatasync flock fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 ioctl lchown
    link linkat lseek lstat mkdir mkdirat mknod mknodat newfstatat open openat pipe pipe2 pread64
    preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv rename
    renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat sync
    sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes vmsplice write
    writev
"""
_ATTRIBUTES = """
    fgetxattr flistxattr fremovexattr fsetxattr getxattr getxattrat lgetxattr listxattr listxattrat
    llistxattr lremovexattr lsetxattr removexattr removexattrat setxattr setxattrat
"""
_WAITING = """
    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex
    futex_requeue futex_wait futex_waitv futex_wake inotify_add_watch inotify_init inotify_init1
    inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit poll ppoll
    pselect6 select
"""
_MEMORY = """
    brk get_mempolicy madvise map_shadow_stack mbind membarrier memfd_create mincore mlock mlock2
    mlockall mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
    pkey_mprotect remap_file_pages set_mempolicy
"""
_PROCESSES = """
    arch_prctl clone execve execveat exit exit_group fork get_robust_list get_thread_area getpgid
    getpgrp getpid getppid getrlimit getrusage getsid gettid personality pidfd_open prctl prlimit64
    rseq set_robust_list set_thread_area set_tid_address setpgid setrlimit setsid unshare vfork
    wait4 waitid
"""
# The kernel confines these to processes that the caller may trace, such as its children.
_DEBUGGING = "kcmp process_vm_readv process_vm_writev ptrace uprobe uretprobe"
_SCHEDULING = """
    getcpu getpriority ioprio_get ioprio_set sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
    sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield setpriority
"""
_IDENTITY = """
    capget capset getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid
    setgid setgroups setregid setresgid setresuid setreuid setuid
"""
_SELF_RESTRICTION = "landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp"
_SIGNALS = """
    kill pause pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask
    rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack
    signalfd signalfd4 tgkill tkill
"""
_TIME = """
    adjtimex alarm clock_adjtime clock_getres clock_gettime clock_nanosleep getitimer gettimeofday
    nanosleep setitimer time timer_create timer_delete timer_getoverrun timer_gettime timer_settime
    timerfd_create timerfd_gettime timerfd_settime times
"""
_SOCKETS = """
    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
    sendmmsg sendmsg sendto setsockopt shutdown socket socketpair
"""
_IPC = """
    mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
    msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget
"""
_SYSTEM = "getrandom sysinfo uname"

ALLOWED = frozenset(
    f"{_FILES} {_ATTRIBUTES} {_WAITING} {_MEMORY} {_PROCESSES} {_DEBUGGING} {_SCHEDULING} "
    f"{_IDENTITY} {_SELF_RESTRICTION} {_SIGNALS} {_TIME} {_SOCKETS} {_IPC} {_SYSTEM}".split()
)


REFUSE = bpf.ERRNO | errno.EPERM
ABSENT = bpf.ERRNO | errno.ENOSYS  # Programs then fall back to an older call.

NOTIFY = 0x7FC00000

_ON_PATHS = {
    ("open", -1, 0): "open",
    ("open", 0, 1): "openat",
    ("look", -1, 0): "stat lstat access chdir execve",
    ("look", 0, 1): "newfstatat statx faccessat faccessat2",
    ("write", -1, 0): "creat truncate chmod",
    ("write", 0, 1): "fchmodat",
    ("make", -1, 0): "mkdir",
    ("make", 0, 1): "mkdirat",
    ("entry", -1, 0): "unlink rmdir",
    ("entry", 0, 1): "unlinkat",
    ("entry", -1, 1): "rename link symlink",
    ("entry", 2, 3): "renameat renameat2 linkat",
    ("entry", 1, 2): "symlinkat",
}
_SET_ID_BITS = 0o6000
_CREATING = 0o100 | 0o20000000  # O_CREAT, and the bit of its own that O_TMPFILE has.
_NEW_USER = 0x10000000
_NEW_NAMESPACE = 0x7E020080
_RLIMIT_LOCKS = 10
TERMINAL_INJECTION = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
_UNIX_INET_INET6 = (1, 2, 10)
_NETLINK, _NETLINK_ROUTE = 16, 0
# Plain Linux, 32-bit uname, no address randomisation (debuggers and sanitisers), and the query.
_PERSONALITIES = (0, 0x8, 0x40000, 0xFFFFFFFF)


def absent_calls(noexec: bool) -> list[str]:
    """Calls that answer ENOSYS under every profile."""
    # Their arguments are in memory, which a filter can't read.
    opaque = ["clone3", "openat2", "io_uring_setup", "io_uring_enter", "io_uring_register"]
    return [*opaque, "memfd_create"] if noexec else opaque


def _guards(noexec: bool, tag_limit: int) -> dict[str, Decision]:
    """The rules that the rest of the sandbox relies on, whatever the profile."""
    # Through an id-mapped mount, a set-id bit or a file capability would be the caller's own.
    mode = {n: Test(low(n), HAS_BITS, _SET_ID_BITS, REFUSE, ALLOW) for n in (1, 2, 3)}
    no_user_namespace = Test(low(0), HAS_BITS, _NEW_USER, REFUSE, ALLOW)
    # One limit tags the run that a process belongs to, and pid 1 is the guest.
    not_pid_1 = Test(low(0), EQUALS, 1, REFUSE, ALLOW)
    set_limit = Test(low(1), EQUALS, tag_limit, REFUSE, not_pid_1)
    return {
        **dict.fromkeys(("chmod", "fchmod", "creat", "mknod"), mode[1]),
        **dict.fromkeys(("fchmodat", "fchmodat2", "mknodat"), mode[2]),
        # Unless it creates, open ignores its mode, which may then be anything.
        "open": Test(low(1), HAS_BITS, _CREATING, mode[2], ALLOW),
        "openat": Test(low(2), HAS_BITS, _CREATING, mode[3], ALLOW),
        **dict.fromkeys(("clone", "unshare"), no_user_namespace),
        "setrlimit": Test(low(0), EQUALS, tag_limit, REFUSE, ALLOW),
        # The new limit is a pointer, so it is null only if both halves are.
        "prlimit64": Test(low(2), EQUALS, 0, Test(high(2), EQUALS, 0, ALLOW, set_limit), set_limit),
        **dict.fromkeys(absent_calls(noexec), ABSENT),
    }


def _narrowed() -> dict[str, Decision]:
    """The default profile's rules about arguments. Each is at least as strict as its guard."""
    route = Test(low(2), EQUALS, _NETLINK_ROUTE, ALLOW, REFUSE)
    family = one_of(low(0), _UNIX_INET_INET6, ALLOW, Test(None, EQUALS, _NETLINK, route, REFUSE))
    no_namespace = Test(low(0), HAS_BITS, _NEW_NAMESPACE, REFUSE, ALLOW)
    return {
        **dict.fromkeys(("socket", "socketpair"), family),
        **dict.fromkeys(("clone", "unshare"), no_namespace),
        "ioctl": one_of(low(1), TERMINAL_INJECTION, REFUSE, ALLOW),
        "personality": one_of(low(0), _PERSONALITIES, ALLOW, REFUSE),
    }


def path_calls(machine: str) -> dict[int, tuple[str, int, int]]:
    """The calls on paths, by number: what each does, and its folder (or -1) and path argument."""
    table = numbers(machine)
    return {
        table[name]: row
        for row, names in _ON_PATHS.items()
        for name in names.split()
        if name in table
    }


def handed_over(decision: Decision, old: int) -> Decision:
    """`decision`, with the listener in place of each `old`."""
    if isinstance(decision, Test):
        yes, no = handed_over(decision.yes, old), handed_over(decision.no, old)
        return Test(decision.load, decision.operator, decision.value, yes, no, decision.mask)
    return NOTIFY if decision == old else decision


def decisions(
    machine: str, *, allowlist: bool, noexec: bool, tag_limit: int = _RLIMIT_LOCKS
) -> list[Decision]:
    """By number: the guards, alone or merged with the default profile."""
    table = numbers(machine)
    special = _guards(noexec, tag_limit) | (_narrowed() if allowlist else {})
    # A call newer than the table might get round a guard. The x32 ABI's numbers are up there too.
    found: list[Decision] = [ABSENT] * (max(table.values()) + 2)
    for name, number in table.items():
        found[number] = special.get(name, ALLOW if not allowlist or name in ALLOWED else REFUSE)
    return found


def program(machine: str, *, allowlist: bool, noexec: bool, explain: bool = False) -> bytes:
    found = decisions(machine, allowlist=allowlist, noexec=noexec)
    return assemble(machine, explained(machine, found) if explain else found)


def explained(machine: str, found: list[Decision]) -> list[Decision]:
    """For `explain`, hand the observer the allowed calls on paths, and the refused calls.

    The observer lets the first kind go on and refuses the second, so no outcome changes.
    """
    paths = path_calls(machine)
    return [handed_over(each, ALLOW if n in paths else REFUSE) for n, each in enumerate(found)]


def assemble(machine: str, by_number: list[Decision]) -> bytes:
    # A program for another ABI could not even exit if its calls only failed.
    native = MACHINES[machine][0]
    return bpf.assemble(Test(bpf.ARCH, EQUALS, native, bpf.by_number(by_number), bpf.KILL_PROCESS))


def programs(profile: str | None, *, noexec: bool, explain: bool = False) -> tuple[bytes, ...]:
    """Classic BPF programs to install in this order, with seccomp(2).

    `profile` is "default", the path of a profile in Docker's format, or None for no allowlist.
    The guards hold with all three. With `explain`, the first program needs a listener.
    """
    if profile is None or profile == "default":
        return (_own(profile is not None, noexec, explain),)
    from ringfence.linux.seccomp import docker

    # The user's goes last, since it may forbid installing another.
    return _own(False, noexec, explain), _compiled(profile, docker.read(profile), noexec)


@functools.cache
def _own(allowlist: bool, noexec: bool, explain: bool) -> bytes:
    return program(machine(), allowlist=allowlist, noexec=noexec, explain=explain)


@functools.lru_cache(maxsize=16)
def _compiled(path: str, text: bytes, noexec: bool) -> bytes:
    from ringfence.linux.seccomp import docker

    return docker.compile_profile(path, text, machine(), absent_calls(noexec))


def machine() -> str:
    name = os.uname().machine
    if name not in MACHINES or sys.maxsize < 2**32:
        raise Unavailable(
            f"seccomp: no table of system calls for this Python on {name}; "
            "use a 64-bit Python on x86-64 or aarch64"
        )
    return name
