"""The seccomp programs for a policy."""

import functools
import os
import sys

from ringfence.errors import Unavailable
from ringfence.linux.seccomp import rules
from ringfence.linux.seccomp.numbers import MACHINES


def programs(profile: str | None, *, noexec: bool, explain: bool = False) -> tuple[bytes, ...]:
    """Classic BPF programs to install in this order, with seccomp(2).

    `profile` is "default", the path of a profile in Docker's format, or None for no allowlist.
    The guards in `rules` hold with all three. With `explain`, the first needs a listener.
    """
    if profile is None or profile == "default":
        return (_own(profile is not None, noexec, explain),)
    from ringfence.linux.seccomp import docker

    # The user's goes last, since it may forbid installing another.
    return _own(False, noexec, explain), _compiled(profile, docker.read(profile), noexec)


@functools.cache
def _own(allowlist: bool, noexec: bool, explain: bool) -> bytes:
    return rules.program(machine(), allowlist=allowlist, noexec=noexec, explain=explain)


@functools.lru_cache(maxsize=16)
def _compiled(path: str, text: bytes, noexec: bool) -> bytes:
    from ringfence.linux.seccomp import docker

    return docker.compile_profile(path, text, machine(), noexec)


def machine() -> str:
    name = os.uname().machine
    if name not in MACHINES or sys.maxsize < 2**32:
        raise Unavailable(
            f"seccomp: no table of system calls for this Python on {name}; "
            "use a 64-bit Python on x86-64 or aarch64"
        )
    return name
