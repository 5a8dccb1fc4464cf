"""Whether this kernel has Landlock, and whether root's sandbox can run as another user."""

import atexit
import contextlib
import functools
import os
import stat
from collections.abc import Iterable

from ringfence import safefs
from ringfence.backends import fork_server, scratch
from ringfence.backends.blueprint import Finding
from ringfence.backends.host import spare_id
from ringfence.errors import Unavailable
from ringfence.linux import landlock, privilege
from ringfence.linux.lease import Lease, abandoned
from ringfence.plan.access import Access
from ringfence.policy import Policy

_FIX = (
    "Use Linux 5.19 or later, with landlock in the lsm= boot parameter; a container's "
    "seccomp profile has to allow it too."
)
# CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID and SETUID; Docker's default has them all.
_TO_HAND_OVER = 0b11101011
_SHARED_PLACE = "/var/tmp/ringfence-boxes"


def require_landlock() -> int:
    if (version := landlock.abi()) < landlock.OLDEST_USABLE:
        raise Unavailable(f"backend: Landlock is {_state(version)}. {_FIX}")
    return version


def _state(version: int) -> str:
    return "too old to let a file be renamed (ABI 1)" if version else "absent or refused"


def diagnose() -> list[Finding]:
    if (version := landlock.abi()) < landlock.OLDEST_USABLE:
        return [Finding("Landlock", False, _state(version), _FIX)]
    supervisor = Finding("supervisor", True, "seccomp's user notification")
    try:
        fork_server.obtain(Policy(), fork_server.LANDLOCK)
    except Unavailable as error:
        cause, _, fix = str(error).partition("; ")
        supervisor = Finding("supervisor", False, cause, fix)
    return [Finding("Landlock", True, f"ABI {version}"), supervisor]


def other_user(policy: Policy, access: Access, python: Iterable[str]) -> tuple[int, int] | None:
    """The ids to give root up for, unless that would lose files which the sandbox is to have."""
    if (
        os.geteuid()
        or not policy.non_root
        or policy.devices
        or ~privilege.capabilities() & _TO_HAND_OVER
    ):
        return None
    if any(mode != "overlay" for _, mode in access.grants) or not all(map(is_public, python)):
        return None
    spare = spare_id()
    return (spare, spare) if spare and shared_parent() else None


def is_public(path: str) -> bool:
    """Whether any user can reach and read `path`."""
    with contextlib.suppress(OSError):
        if not os.stat(path).st_mode & stat.S_IROTH:
            return False
        while (path := os.path.dirname(path)) != "/":
            if not os.stat(path).st_mode & stat.S_IXOTH:
                return False
    return True


def shared_parent() -> str:
    """Root's folder for boxes that another user has to reach; "" if there can be none."""
    if (lease := _lease()) and not os.path.isdir(lease.path):
        _lease.cache_clear()
        lease = _lease()
    return lease.path if lease else ""


@functools.cache
def _lease() -> Lease | None:
    place = os.path.join(
        os.path.realpath(os.path.dirname(_SHARED_PLACE)), os.path.basename(_SHARED_PLACE)
    )
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(place)
            os.chmod(place, 0o711)
        found = os.lstat(place)
        if found.st_uid or found.st_mode != stat.S_IFDIR | 0o711:
            return None
        for folder in abandoned(place):
            safefs.remove(folder)
        lease = Lease(place)
        os.chmod(lease.path, 0o711)
    except OSError:
        return None
    atexit.register(scratch.remove_at_exit, lease)
    return lease


os.register_at_fork(after_in_child=_lease.cache_clear)
