"""What this process can do with cgroups: found once, and cleaned up at exit."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import itertools
import os

from ringfence.errors import SandboxError
from ringfence.linux.cgroup import delegation, files, layout
from ringfence.linux.cgroup.group import Cgroup, CgroupV1, CgroupV2
from ringfence.linux.lease import Lease, abandoned

CONTROLLERS = ("memory", "pids", "cpuacct", "cpu")
_SWEEP_PATIENCE = 0.2
_EXIT_PATIENCE = 1.0

_PARENT = "RINGFENCE_CGROUP_PARENT"
_FIX_MOUNT = "Mount cgroup2 on /sys/fs/cgroup, writable."
_FIX_PARENT = f"Set {_PARENT} to a cgroup that this user can write and move processes into."
_FIX_V1 = f"Run as root, or set {_PARENT} to a cgroup that this user owns in each hierarchy."
_FIX_V2 = (
    "Start the program alone in a delegated group: under `systemd-run --user --scope -p "
    "Delegate=yes`, as a service with Delegate=yes, or in a container whose cgroup is writable."
)
_FIX_CONTROLLER = (
    "Enable it in cgroup.subtree_control of the groups above; with systemd, set "
    '"Delegate=cpu memory pids" on the service, or on user@.service for login sessions.'
)


class Cgroups:
    """This process's place to make cgroups. `problem` and `fix` are empty if nothing is missing."""

    def __init__(
        self, version: int | None, homes: dict[str, Lease], problem: str = "", fix: str = ""
    ) -> None:
        self.version = version if homes else None
        self.controllers = frozenset(homes)
        self.problem = problem
        self.fix = fix
        self._homes = {name: homes[name] for name in CONTROLLERS if name in homes}
        self._serial = itertools.count()

    def create(self, *, memory: int | None, processes: int | None, cpus: float | None) -> Cgroup:
        """An empty group with these limits, but for those whose controller is missing.

        Memory and CPU time are always counted. On v1, tasks are counted only under a limit.
        """
        homes = dict(self._homes)
        if self.version == 1:  # Each hierarchy costs a mkdir, a move and a rmdir.
            needed = {"pids": processes is not None, "cpu": cpus is not None}
            homes = {name: home for name, home in homes.items() if needed.get(name, True)}
        group = (CgroupV1 if self.version == 1 else CgroupV2)(str(next(self._serial)), homes)
        try:
            group.make(memory, processes, cpus)
        except BaseException as error:
            group.remove()
            if isinstance(error, OSError):
                raise SandboxError(f"could not make the sandbox's cgroup: {error}") from error
            raise
        return group

    def _close(self) -> None:
        for home in dict.fromkeys(self._homes.values()):
            if home.fd >= 0:
                files.clear(home.path, _EXIT_PATIENCE)
                home.release()


_found: Cgroups | None = None
_finding = _thread.allocate_lock()


def find() -> Cgroups:
    """The cgroups that this process can use. The first call sweeps up after dead processes."""
    global _found
    with _finding:
        if _found is None:
            _found = _discover()
        return _found


def _discover() -> Cgroups:
    if os.environ.get("RINGFENCE_CGROUPS", "").lower() == "off":
        return Cgroups(None, {}, "RINGFENCE_CGROUPS is off.", "Unset RINGFENCE_CGROUPS.")
    mounted = layout.hierarchies()
    v1 = {name: mounted[name] for name in CONTROLLERS if name in mounted}
    on_v1 = "memory" in v1 or "pids" in v1
    if not on_v1 and layout.UNIFIED not in mounted:
        return Cgroups(None, {}, "No mounted cgroup hierarchy shows this process.", _FIX_MOUNT)
    used = v1 if on_v1 else {layout.UNIFIED: mounted[layout.UNIFIED]}
    named = os.environ.get(_PARENT, "")
    parents = _named_parents(named, used) if named else {}
    if named and not parents:
        return Cgroups(None, {}, f"{_PARENT} is {named!r}, which is not a cgroup.", _FIX_PARENT)
    if on_v1:
        return _on_v1(v1, parents)
    return _on_v2(mounted[layout.UNIFIED], parents.get(layout.UNIFIED))


def _named_parents(named: str, used: dict[str, layout.Hierarchy]) -> dict[str, str]:
    """The operator's group, given as a folder or as in /proc/self/cgroup, wherever it exists."""
    group = next(filter(None, (each.group(named) for each in used.values())), named)
    folders = {name: hierarchy.folder(group) for name, hierarchy in used.items()}
    return {name: path for name, path in folders.items() if path and os.path.isdir(path)}


def _own_folder(hierarchy: layout.Hierarchy) -> str:
    folder = hierarchy.folder(hierarchy.own)
    assert folder is not None  # `layout` keeps only the mounts that show it.
    return folder


def _lease(parent: str) -> Lease:
    for folder in abandoned(parent):
        files.clear(folder, _SWEEP_PATIENCE)
    return Lease(parent)


def _on_v1(mounted: dict[str, layout.Hierarchy], parents: dict[str, str]) -> Cgroups:
    leases: dict[str, Lease] = {}  # By folder, since controllers can share a hierarchy.
    homes = {}
    cause = "not mounted"
    for name, hierarchy in mounted.items():
        parent = parents.get(name) or _own_folder(hierarchy)
        try:
            if parent not in leases:
                leases[parent] = _lease(parent)
            homes[name] = leases[parent]
        except OSError as error:
            cause = f"{parent}: {error.strerror}"
    if "memory" in homes:
        # Groups inherit both: no swapping, and a kill rather than a hang at the limit.
        for setting in ("memory.swappiness", "memory.oom_control"):
            with contextlib.suppress(OSError):
                files.write(setting, 0, homes["memory"].fd)
    if "cpu" in homes and not os.path.exists(f"{homes['cpu'].path}/cpu.cfs_quota_us"):
        home = homes.pop("cpu")
        if home not in homes.values():
            home.release()
    return _outcome(1, homes, cause, _FIX_V1)


def _on_v2(hierarchy: layout.Hierarchy, parent: str | None) -> Cgroups:
    own = _own_folder(hierarchy)
    fix = _FIX_V2 if parent is None else _FIX_PARENT
    try:
        if parent in (None, own):
            parent = own = delegation.settle(own)
        assert parent is not None
        if not delegation.can_move(own, parent):
            return _outcome(2, {}, f"this user may not move processes into {parent}", fix)
        delegation.enable(parent)
        home = _lease(parent)
        working = delegation.enable(home.path)
    except OSError as error:
        return _outcome(2, {}, f"{parent or own}: {error.strerror}", fix)
    if not working and files.read(f"{parent}/cgroup.procs"):
        cause = f"{parent} holds other processes, or has no controllers"
    else:
        cause, fix = f"not delegated to {parent}", _FIX_CONTROLLER
    working.add("cpuacct")  # This is part of every v2 group.
    if not os.path.exists(f"{home.path}/cpu.max"):
        working.discard("cpu")
    return _outcome(2, dict.fromkeys(working, home), cause, fix)


def _outcome(version: int, homes: dict[str, Lease], cause: str, fix: str) -> Cgroups:
    missing = ", ".join(sorted(set(CONTROLLERS) - set(homes)))
    if not missing:
        return Cgroups(version, homes)
    return Cgroups(version, homes, f"Cgroup v{version} gives no {missing} here ({cause}).", fix)


def _forget_in_child() -> None:
    global _found, _finding
    _found, _finding = None, _thread.allocate_lock()


# Registered on import, so that it runs after the exit hooks of whoever uses the groups.
@atexit.register
def _close_at_exit() -> None:
    if _found is not None:
        _found._close()


os.register_at_fork(after_in_child=_forget_in_child)
