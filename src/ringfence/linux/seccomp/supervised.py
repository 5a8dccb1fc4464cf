"""The seccomp programs for a sandbox with a supervisor.

On `landlock`, which has no namespaces, that is the default profile less all that is host-wide,
and the calls that Landlock can't check go to the supervisor. A user's profile can only narrow
these.
"""

import errno
from typing import NamedTuple

from ringfence.linux import privilege, ptrace, seccomp
from ringfence.linux.notify import ENROLLING
from ringfence.linux.seccomp import ABSENT, NOTIFY, REFUSE, bpf, handed_over
from ringfence.linux.seccomp.bpf import (
    ALLOW,
    AT_LEAST,
    EQUALS,
    HAS_BITS,
    Decision,
    Test,
    high,
    low,
    numbers,
    one_of,
)

ON_FILES = """
    open openat creat stat lstat newfstatat statx access faccessat faccessat2 readlink readlinkat
    getxattr lgetxattr listxattr llistxattr statfs chdir execve inotify_add_watch
    mkdir mkdirat mknod mknodat unlink unlinkat rmdir rename renameat renameat2 link linkat symlink
    symlinkat chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat truncate utime utimes
    futimesat utimensat setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
""".split()
OPENS = ("open", "openat", "creat")
ADDRESSING = ("bind", "connect", "sendto", "sendmsg", "sendmmsg", "clone")
_ON_THE_HOST = """
    socket bind listen connect clone fork vfork kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo
    pidfd_open
""".split()
_ON_A_PROCESS = "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
# Their objects are named by keys that every process of the user shares.
_HOST_WIDE = """
    msgctl msgget msgrcv msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget mq_open
    mq_unlink
"""
_WITH_FALLBACKS = "getxattrat listxattrat setxattrat removexattrat"

_PRETEND = bpf.ERRNO  # It returns 0, and does nothing.
_EMPTY_PATH, _TRUNCATING, _WRITE_ONLY, _READ_WRITE = 0x1000, 0o1000, 1, 2
_PATH_ONLY, _DIRECTORY = 0o10000000, {"x86_64": 0o200000, "aarch64": 0o40000}
_SHARED_FILES, _THREAD = 0x400, 0x10000
_PASS_PIDFD, _PEER_PIDFD = 76, 77
_TCP, _TCP_KEYS = 6, (14, 32, 38)  # TCP_MD5SIG, TCP_MD5SIG_EXT, TCP_AO_ADD_KEY
_FAST_OPEN, _NEW_LISTENER, _SET_DUMPABLE, _SIGCHLD = 0x20000000, 8, 4, 17
_SET_OWNER, _SET_OWNER_EX = 8, 15
_SOCKET_OWNER = (0x8901, 0x8902)
# Beyond the terminals' and the sockets' ranges: pty numbers and locks, termios2, FICLONE and
# FICLONERANGE (which need a descriptor for writing), and reading flags and extents.
_HARMLESS = (0x80045430, 0x40045431, 0x802C542A, 0x402C542B, 0x402C542C, 0x402C542D)
_HARMLESS_ON_FILES = (0x40049409, 0x4020940D, 0x80086601, 0x801C581F, 0xC020660B)
# The types of request that file systems take, even through a descriptor for reading.
_FILE_SYSTEM_TYPES = (0x15, 0x58, 0x66, 0x6E, 0x72, 0x76, 0x94, 0x97, 0xBC, 0xCF, 0xF5)


class Host(NamedTuple):
    """What shapes the program, besides the machine."""

    landlock: int
    devices: bool
    noexec: bool
    explain: bool
    others: tuple[str, ...] = ()  # further calls for the supervisor


def program(machine: str, host: Host) -> bytes:
    table = numbers(machine)
    decisions = seccomp.decisions(machine, allowlist=True, noexec=host.noexec)
    usual = {name: decisions[number] for name, number in table.items()}
    special = _supervised(machine, usual, (*ON_FILES, *_ON_THE_HOST, *host.others))
    for name in _ON_A_PROCESS.split():
        special[name] = Test(low(0), EQUALS, 0, usual[name], handed_over(usual[name], ALLOW))
    special |= dict.fromkeys(_HOST_WIDE.split(), REFUSE)
    special |= _by_arguments(host)
    for name, flags in (("open", 1), ("openat", 2)):
        special[name] = _opening(special.get(name, REFUSE), flags, host.landlock)
    if host.explain:  # The supervisor refuses every call that it has no handler for.
        decisions = [handed_over(each, REFUSE) for each in decisions]
        special |= dict.fromkeys(_HOST_WIDE.split(), NOTIFY)
    for name in special.keys() & table.keys():
        decisions[table[name]] = special[name]
    return seccomp.assemble(machine, decisions)


def beside_mounts(
    machine: str, names: tuple[str, ...], *, allowlist: bool, noexec: bool, explain: bool
) -> bytes:
    """The usual program of a sandbox with namespaces, with the calls in `names` handed over."""
    table = numbers(machine)
    decisions = seccomp.decisions(machine, allowlist=allowlist, noexec=noexec)
    usual = {name: decisions[number] for name, number in table.items()}
    special = _supervised(machine, usual, names)
    no_data = _PATH_ONLY | _DIRECTORY[machine]
    if "stat" not in names and not explain:  # Only a file's data is of interest.
        for name, flags in (("open", 1), ("openat", 2)):
            if name in special:
                special[name] = Test(low(flags), HAS_BITS, no_data, usual[name], special[name])
    if "sendmsg" in names:
        special |= _addressing(usual["clone"])
    decisions = seccomp.explained(machine, decisions) if explain else decisions
    for name in special.keys() & table.keys():
        decisions[table[name]] = special[name]
    return seccomp.assemble(machine, decisions)


def _addressing(clone: Decision) -> dict[str, Decision]:
    """Only the calls that may name a socket, or let another process replace a descriptor."""
    shares = Test(None, HAS_BITS, _THREAD, clone, handed_over(clone, ALLOW))
    return {
        "clone": Test(low(0), HAS_BITS, _SHARED_FILES, shares, clone),
        "sendto": Test(low(4), EQUALS, 0, Test(high(4), EQUALS, 0, ALLOW, NOTIFY), NOTIFY),
        "sendmsg": Test(low(2), EQUALS, ENROLLING, ALLOW, NOTIFY),
    }


def after_enrolling(machine: str) -> bytes:
    """A second program, which refuses the `sendmsg` that delivered the first one's listener."""
    table = numbers(machine)
    decisions: list[Decision] = [ALLOW] * (max(table.values()) + 2)
    decisions[table["sendmsg"]] = Test(low(2), EQUALS, ENROLLING, REFUSE, ALLOW)
    return seccomp.assemble(machine, decisions)


def _supervised(
    machine: str, usual: dict[str, Decision], names: tuple[str, ...]
) -> dict[str, Decision]:
    """The decisions that hand `names` over, and those that any supervisor relies on."""
    found = {name: handed_over(usual[name], ALLOW) for name in names if name in usual}
    for name, flags in (("newfstatat", 3), ("statx", 2)):
        if name in found:  # That is fstat.
            found[name] = Test(low(flags), HAS_BITS, _EMPTY_PATH, ALLOW, NOTIFY)
    is_set = Test(low(1), EQUALS, 0, Test(high(1), EQUALS, 0, ALLOW, NOTIFY), NOTIFY)
    found["rt_sigaction"] = Test(low(0), EQUALS, _SIGCHLD, is_set, ALLOW)
    if machine == "x86_64" and not privilege.restarts_supervised_calls():
        found["setitimer"] = found["timer_create"] = NOTIFY
        found["alarm"] = Test(low(0), EQUALS, 0, ALLOW, NOTIFY)
        attaching = (ptrace.TRACE_ME, ptrace.ATTACH, ptrace.SEIZE)
        tracing = usual["ptrace"]
        found["ptrace"] = one_of(low(0), attaching, handed_over(tracing, ALLOW), tracing)
    # A program's own listener would be asked in the supervisor's place, once that was gone.
    found["seccomp"] = Test(low(1), HAS_BITS, _NEW_LISTENER, REFUSE, ALLOW)
    # The supervisor can't read the arguments of a process that isn't dumpable.
    only_on = Test(low(1), EQUALS, 1, ALLOW, _PRETEND)
    found["prctl"] = Test(low(0), EQUALS, _SET_DUMPABLE, only_on, ALLOW)
    return found | dict.fromkeys(_WITH_FALLBACKS.split() * ("setxattr" in names), ABSENT)


def _by_arguments(host: Host) -> dict[str, Decision]:
    def only_a_process(kind: int) -> Decision:
        return Test(low(0), EQUALS, kind, Test(low(1), EQUALS, 0, ALLOW, NOTIFY), REFUSE)

    def sending(flags: int) -> Decision:
        return Test(low(flags), HAS_BITS, _FAST_OPEN, bpf.ERRNO | errno.EOPNOTSUPP, ALLOW)

    def without_option(option: int) -> Decision:
        unknown = Test(low(2), EQUALS, option, bpf.ERRNO | errno.ENOPROTOOPT, ALLOW)
        return Test(low(1), EQUALS, 1, unknown, ALLOW)

    # A listener's key is what keeps the host's other users out.
    keeps_keys = one_of(low(2), _TCP_KEYS, bpf.ERRNO | errno.ENOPROTOOPT, ALLOW)
    maps_code = Test(low(2), HAS_BITS, 4, Test(low(3), HAS_BITS, 0x20, ALLOW, NOTIFY), ALLOW)
    return {
        "setpriority": only_a_process(0),
        "ioprio_set": only_a_process(1),
        # With this flag, sending connects.
        "sendto": sending(3),
        "sendmsg": sending(2),
        "sendmmsg": sending(3),
        "socketpair": Test(low(0), EQUALS, 1, ALLOW if host.landlock >= 9 else NOTIFY, REFUSE),
        # Each would let it signal a process without naming it: a peer, or a file's owner.
        "getsockopt": without_option(_PEER_PIDFD),
        "setsockopt": Test(low(1), EQUALS, _TCP, keeps_keys, without_option(_PASS_PIDFD)),
        "fcntl": Test(
            low(1), EQUALS, _SET_OWNER, NOTIFY, Test(None, EQUALS, _SET_OWNER_EX, REFUSE, ALLOW)
        ),
        "ioctl": _ioctl(host.devices),
        "mmap": maps_code if host.noexec else ALLOW,
    }


def _opening(usual: Decision, flags: int, version: int) -> Decision:
    """Landlock checks nothing if both access bits are set, nor before ABI 3 a reader's O_TRUNC."""
    reading = Test(low(flags), HAS_BITS, _TRUNCATING, REFUSE, usual) if version < 3 else usual
    not_both = Test(None, HAS_BITS, _READ_WRITE, REFUSE, usual)
    return Test(
        low(flags),
        HAS_BITS,
        _WRITE_ONLY,
        not_both,
        Test(None, HAS_BITS, _READ_WRITE, usual, reading),
    )


def _ioctl(devices: bool) -> Decision:
    """With no read-only mount, a request could change the flags of any file that can be read."""
    unknown = bpf.ERRNO | errno.ENOTTY
    if devices:
        kinds = tuple(kind << 8 for kind in _FILE_SYSTEM_TYPES)
        rest = one_of(low(1), kinds, unknown, ALLOW, mask=0xFF00)
    else:
        sockets = Test(None, AT_LEAST, 0x8A00, unknown, ALLOW)
        above = Test(None, AT_LEAST, 0x8900, sockets, unknown)
        terminals = Test(None, AT_LEAST, 0x5500, above, ALLOW)
        rest = Test(low(1), AT_LEAST, 0x5400, terminals, unknown)
    allowed = one_of(low(1), _HARMLESS + _HARMLESS_ON_FILES, ALLOW, rest)
    return one_of(low(1), seccomp.TERMINAL_INJECTION + _SOCKET_OWNER, REFUSE, allowed)
