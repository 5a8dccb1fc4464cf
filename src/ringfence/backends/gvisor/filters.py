"""The seccomp programs that only this back end needs."""

import functools
import resource

from ringfence.linux import seccomp
from ringfence.linux.seccomp.bpf import ALLOW, EQUALS, ERRNO, Decision, Test, high, low, numbers

_SIGNALLING = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo".split()
_WITH_MODES = "chmod fchmod fchmodat fchmodat2 creat mknod mknodat open openat openat2".split()


@functools.cache
def no_set_id() -> bytes:
    """Keeps runsc from setting setuid and setgid bits, which an id-mapped mount makes root's."""
    machine = seccomp.machine()
    table, guards = numbers(machine), seccomp.decisions(machine, allowlist=False, noexec=False)
    return _only({name: guards[table[name]] for name in _WITH_MODES if name in table})


@functools.cache
def for_jobs() -> bytes:
    """Mends two differences from Linux, and freezes RLIMIT_RSS, which holds a job's tag."""
    done = ERRNO | 0
    by_pid = Test(low(1), EQUALS, resource.RLIMIT_RSS, seccomp.REFUSE, ALLOW)
    return _only(
        {
            # Linux drops the signals that pid 1 doesn't handle, and gVisor doesn't.
            **dict.fromkeys(_SIGNALLING, Test(low(0), EQUALS, 1, done, ALLOW)),
            # On gVisor's terminals an empty write never returns, and tracebacks make one.
            "write": Test(low(2), EQUALS, 0, Test(high(2), EQUALS, 0, done, ALLOW), ALLOW),
            "setrlimit": Test(low(0), EQUALS, resource.RLIMIT_RSS, seccomp.REFUSE, ALLOW),
            "prlimit64": Test(low(2), EQUALS, 0, Test(high(2), EQUALS, 0, ALLOW, by_pid), by_pid),
        }
    )


def _only(special: dict[str, Decision]) -> bytes:
    machine = seccomp.machine()
    table = numbers(machine)
    found: list[Decision] = [ALLOW] * (max(table.values()) + 1)
    for name, decision in special.items():
        found[table[name]] = decision
    return seccomp.assemble(machine, [*found, seccomp.ABSENT])
