"""Checks, from inside, the isolation that bubblewrap, firejail or a container engine has built.

Such a program may skip a step with a warning, or run its command with no sandbox at all.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringfence.linux import calls, privilege
from ringfence.linux.proc import mountinfo, mounts

if TYPE_CHECKING:
    from ringfence.plan.spec import MountChecks

_PR_GET_NO_NEW_PRIVS = 39


def mount_points(
    proc: int, terms: dict[str, tuple[bool, bool]]
) -> Iterator[tuple[str, bool, bool]]:
    """Each mount point, with whether it may be writable and must be noexec.

    `proc` is the folder /proc/self. `terms` has those two by path, for all that is beneath it.
    """
    for point in dict.fromkeys(mount.point for mount in mounts(mountinfo(proc))):
        path = point
        while path and path not in terms:
            path = path.rpartition("/")[0]
        yield point, *terms.get(path, (False, False))


def check_namespaces(outside: dict[str, int]) -> None:
    """`outside` has the inode number of each namespace that must have been left."""
    for kind, number in outside.items():
        _require(
            os.stat(f"/proc/self/ns/{kind}").st_ino != number,
            f"it made no {kind} namespace, as happens inside another sandbox or a container",
        )


def check_isolation(plan: MountChecks, proc: int) -> None:
    """`proc` is the folder /proc/self."""
    _require(os.readlink("/proc/self") == str(os.getpid()), "its /proc is the host's")
    _require(privilege.capabilities() == 0, "it left capabilities")
    _require(calls.prctl(_PR_GET_NO_NEW_PRIVS) == 1, "it allows new privileges")
    if os.getpid() != 1:
        # Any other process has no seccomp filter, and a program could trace it.
        others = {name for name in os.listdir("/proc") if name.isdigit()} - {str(os.getpid())}
        _require(others == {"1"}, "it left another process inside")
        _require(not _opens("/proc/1/mem"), "its first process could be taken over")
    for path, identity in plan["shown"].items():
        _require(_identity(path) == identity, f"{path} is missing, or was replaced; try again")
    for path, identity in plan["covered"].items():
        _require(_identity(path) != identity, f"it did not hide {path}")
    for path, pattern in plan["patterns"].items():
        import glob

        _require(set(glob.iglob(pattern)) <= {path}, f"it took other paths for {path}")
    for path, (writable, _) in plan["terms"].items():
        _require(writable or not _is_writable(path), f"it left {path} writable")
    points = list(mount_points(proc, plan["terms"]))
    for path in set(plan["points"]).difference(point for point, _, _ in points):
        _require(False, f"nothing was mounted on {path}; try again")
    for point, writable, noexec in points:
        _require(writable or not _is_writable(point), f"it left {point} writable")
        if noexec and _is_storage(point):
            _require(bool(os.statvfs(point).f_flag & os.ST_NOEXEC), f"{point} is not noexec")


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_storage(path: str) -> bool:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFDIR, stat.S_IFREG)
    except OSError:
        return False


def _is_writable(path: str) -> bool:
    if not _is_storage(path) or os.statvfs(path).f_flag & os.ST_RDONLY:
        return False
    return os.access(path, os.W_OK) or os.lstat(path).st_uid == os.getuid()


def _opens(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return False
    return True


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise OSError(errno.EPERM, f"the isolation is not as planned: {problem}")
