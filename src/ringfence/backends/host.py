"""What this Linux host allows: its kernel, its namespaces, and the user a sandbox can run as.

Where the host refuses namespaces, `namespace_fix` reads its settings and says what to change.
"""

import functools
import os
import pwd
import re
import sys
import zlib

from ringfence.errors import Unavailable
from ringfence.linux import calls, proc
from ringfence.plan.system import Identity

_KINDS = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
_CAP_SYS_ADMIN = 21
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")


def namespace_limits() -> dict[str, int]:
    names = (f"user.max_{kind}_namespaces" for kind in _KINDS)
    return {name: int(value) for name in names if (value := _sysctl(name))}


def namespace_fix(*, in_full: bool = False) -> str:
    """One sentence; `in_full`, it may be followed by lines to paste into a shell."""
    off = [f"{name}=15000" for name, limit in namespace_limits().items() if not limit]
    if _sysctl("kernel.unprivileged_userns_clone") == "0":
        off.append("kernel.unprivileged_userns_clone=1")
    if off:
        return f"namespaces are switched off: run `sudo sysctl {' '.join(off)}`"
    if any(map(os.path.exists, _CONTAINER_MARKS)):
        return (
            "containers refuse namespaces, which the landlock back end doesn't need; to allow them "
            "at the cost of a weaker container, start it with a --user other than root and "
            "--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined"
        )
    if _sysctl(_APPARMOR) != "1":
        return (
            "the host must allow user namespaces and mounts in them; look for a seccomp filter, "
            "such as a systemd unit's RestrictNamespaces= or SystemCallFilter="
        )
    if not in_full:
        return "AppArmor restricts user namespaces: `ringfence doctor` prints a profile to load"
    return (
        "AppArmor restricts user namespaces. This profile allows them to all that this Python runs "
        "(a venv made with --copies has a Python of its own):\n" + apparmor_commands(sys.executable)
    )


def apparmor_commands(program: str) -> str:
    """Shell commands that write and load a profile, which lets `program` use namespaces."""
    # A profile attaches to the file that is executed, and a venv's Python is a link to it.
    path = os.fsencode(os.path.realpath(program))
    name = f"ringfence-{zlib.crc32(path):08x}"
    # The attachment is a pattern, so all but plain characters are given by number.
    pattern = re.sub(rb"[^\w/.+-]", lambda found: b"\\x%02x" % found[0][0], path).decode()
    file = f"/etc/apparmor.d/{name}"
    return f"""\
sudo tee {file} >/dev/null <<'END'
abi <abi/4.0>,
include <tunables/global>
profile {name} "{pattern}" flags=(unconfined) {{
  userns,
}}
END
sudo apparmor_parser -r {file}"""


def _sysctl(name: str) -> str:
    return proc.read(f"sys/{name.replace('.', '/')}").decode().strip()


OLDEST_KERNEL = (5, 12)  # for mount_setattr
# No distribution hands this id to a user or a container, so the sandbox shares it with nobody.
_UNUSED_ID = 2_000_000_000
_NOBODY = 65534
_INSIDE_ID = 1000


@functools.cache
def kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def require_kernel() -> None:
    machine = os.uname().machine
    if machine not in calls.PIVOT_ROOT:
        raise Unavailable(f"it runs on x86-64 and aarch64, and this is {machine}")
    if kernel() < OLDEST_KERNEL:
        raise Unavailable(f"Linux {os.uname().release} is too old; upgrade to 5.12 or later")


def is_privileged() -> bool:
    """Whether we are a root that can mount and has other users to turn into."""
    if os.geteuid():
        return False
    permitted = int(proc.field(proc.read("self/status"), b"CapPrm") or b"0", 16)
    if not permitted >> _CAP_SYS_ADMIN & 1:
        return False
    return spare_id() is not None


def identity(non_root: bool) -> Identity:
    uid, gid = os.geteuid(), os.getegid()
    is_root = any(inside == uid and outside == 0 for inside, outside, _ in _id_map("uid"))
    if not non_root:
        return Identity("root", (0, 0), None, is_root)
    if is_privileged() and (spare := spare_id()):
        return Identity("sandbox", (_INSIDE_ID, _INSIDE_ID), (spare, spare), False)
    if is_root:
        raise Unavailable(
            "non_root: this root can't hand a sandbox to another user (it lacks CAP_SYS_ADMIN or "
            "other ids); run as an ordinary user, or set non_root=False"
        )
    if uid == 0:
        return Identity("sandbox", (_INSIDE_ID, _INSIDE_ID), None, False)
    try:
        return Identity(pwd.getpwuid(uid).pw_name, (uid, gid), None, False)
    except KeyError:
        return Identity("sandbox", (uid, gid), None, False)


def spare_id() -> int | None:
    for number in (_UNUSED_ID, _NOBODY):
        maps = (_id_map("uid"), _id_map("gid"))
        if all(any(0 <= number - first < count for first, _, count in rows) for rows in maps):
            return number
    return None


@functools.cache
def _id_map(kind: str) -> list[tuple[int, ...]]:
    try:
        with open(f"/proc/self/{kind}_map") as file:
            return [tuple(map(int, line.split())) for line in file]
    except FileNotFoundError:
        raise Unavailable("this kernel has no user namespaces, or /proc is not mounted") from None


os.register_at_fork(after_in_child=_id_map.cache_clear)
