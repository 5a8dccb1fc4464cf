"""Finds where the calling process may make cgroups: once, with a clean-up at exit.

On v2, a group that hands controllers to its children may hold no process itself. So a caller
that is alone in its group steps down into a leaf, and one that shares a login session's group
first asks systemd for a scope of its own.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import itertools
import os

from ringfence.errors import SandboxError
from ringfence.linux import cgroup, proc
from ringfence.linux.cgroup import Cgroup, CgroupV1, CgroupV2
from ringfence.linux.lease import Lease, abandoned

UNIFIED = ""
"""The name that /proc/self/cgroup gives v2, where a v1 hierarchy has its controllers' names."""

LEAF = "ringfence.caller"
_WANTED = ("memory", "pids", "cpu")
_SYSTEMD_PATIENCE = 3.0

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


class Hierarchy:
    """A mount at `point` of the part of a hierarchy below `root`. The caller is in `own`."""

    def __init__(self, point: str, root: str, own: str) -> None:
        self.point = point
        self.root = root
        self.own = own

    def folder(self, group: str) -> str | None:
        """The folder of a group, if this mount shows it."""
        below = relative(group, self.root)
        return None if below is None else os.path.normpath(f"{self.point}/{below}")

    def group(self, folder: str) -> str | None:
        """The group that a folder shows, if it is in this mount."""
        below = relative(folder, self.point)
        return None if below is None else os.path.normpath(os.path.join(self.root, below))


def relative(path: str, top: str) -> str | None:
    """What follows `top` in `path`, or None if the path is not at or below it."""
    top = top.rstrip("/") + "/"
    if ".." in path.split("/") or not (path + "/").startswith(top):
        return None
    return path[len(top) :]


def parse(mountinfo: str, membership: str) -> dict[str, Hierarchy]:
    """Each controller's hierarchy, from the text of /proc/self/mountinfo and /proc/self/cgroup."""
    own = {}
    for line in membership.splitlines():
        _, names, group = line.split(":", 2)
        own.update(dict.fromkeys(names.split(","), group))
    found = {}
    lines = os.fsencode(mountinfo).split(b"\n")
    for mount in (proc.MountInfo(line) for line in lines if b" - cgroup" in line):
        for name in [UNIFIED] if mount.filesystem == "cgroup2" else mount.super_options:
            if name in own and name not in found and relative(own[name], mount.root) is not None:
                found[name] = Hierarchy(mount.point, mount.root, own[name])
    return found


def hierarchies() -> dict[str, Hierarchy]:
    try:
        return parse(os.fsdecode(proc.mountinfo()), cgroup.read("/proc/self/cgroup"))
    except FileNotFoundError:
        return {}


def settle(own: str) -> str:
    """The folder to make groups in, for a process now in the folder `own`. This may move it."""
    if os.path.basename(own) == LEAF:  # A process that started us has done the work.
        return os.path.dirname(own)
    if not _is_root(own) and not _step_down(own) and (scope := _ask_for_scope(own)):
        _step_down(scope)
        return scope
    return own


def enable(folder: str) -> set[str]:
    """Enable the wanted controllers for a group's children, if allowed. Returns those enabled."""
    control = f"{folder}/cgroup.subtree_control"
    missing = _offered(folder) - set(cgroup.read(control).split())
    # With members, the kernel would accept pids and cpu, and then let nobody into the children.
    if missing and (_is_root(folder) or not _members(folder)):
        for name in missing:  # One by one: a real-time task, for one, blocks only cpu.
            with contextlib.suppress(OSError):
                cgroup.write(control, f"+{name}")
    return set(cgroup.read(control).split()).intersection(_WANTED)


def can_move(source: str, target: str) -> bool:
    """Whether we may move a process between two folders, which their common ancestor decides."""
    ancestor = os.path.commonpath([source, target])
    return os.access(f"{ancestor}/cgroup.procs", os.W_OK, effective_ids=True)


def _is_root(folder: str) -> bool:
    """Whether this is the machine's root group, as opposed to a namespace's."""
    return not os.path.exists(f"{folder}/cgroup.type")


def _offered(folder: str) -> set[str]:
    return set(cgroup.read(f"{folder}/cgroup.controllers").split()).intersection(_WANTED)


def _members(folder: str) -> list[int]:
    return [int(pid) for pid in cgroup.read(f"{folder}/cgroup.procs").split()]


def _is_stranger(pid: int) -> bool:
    """Whether a live process is neither this one nor a descendant of it."""
    ancestor = pid
    while ancestor and ancestor != os.getpid():
        if not (status := proc.stat(ancestor)):
            return not _has_ended(pid)
        ancestor = status.parent
    return not ancestor


def _has_ended(pid: int) -> bool:
    try:
        os.getpgid(pid)  # Unlike /proc, this can't be hidden from us.
    except ProcessLookupError:
        return True
    return False


def _step_down(folder: str) -> bool:
    """Move into a leaf, if the group is ours to write and holds only us and our descendants."""
    if not can_move(folder, folder) or not _offered(folder):
        return False
    try:
        for _ in cgroup.attempts(0.5):  # Again, since a member may fork while it is being moved.
            members = _members(folder)
            if not members:
                return True
            if any(map(_is_stranger, members)):
                break
            os.makedirs(f"{folder}/{LEAF}", exist_ok=True)
            for pid in members:
                with contextlib.suppress(ProcessLookupError):
                    cgroup.write(f"{folder}/{LEAF}/cgroup.procs", pid)
    except OSError:
        pass
    return False


def _may_leave(folder: str) -> bool:
    """Only a login session's scope: not a service or container, nor one with limits to escape."""
    in_session = "/user.slice/" in folder and folder.endswith(".scope")
    if not in_session or not os.path.isdir("/run/systemd/system"):
        return False
    for limit in ("memory.max", "memory.high", "cpu.max"):
        with contextlib.suppress(FileNotFoundError):
            if not cgroup.read(f"{folder}/{limit}").startswith("max"):
                return False
    return True


def _ask_for_scope(own: str) -> str | None:
    """Have systemd move us and our descendants to a delegated scope; return its folder."""
    if not _may_leave(own):
        return None
    import subprocess

    unit = f"ringfence-{os.getpid()}-{os.urandom(3).hex()}.scope"
    pids = {pid for pid in _members(own) if not _is_stranger(pid)}
    properties = [
        ["PIDs", "au", str(len(pids)), *map(str, pids)],
        ["Delegate", "b", "true"],
        ["CollectMode", "s", "inactive-or-failed"],
    ]
    in_user_manager = "/user@" in own
    ask_user_manager = in_user_manager or os.geteuid() != 0
    parent = os.path.basename(os.path.dirname(own))
    if ask_user_manager == in_user_manager and parent.endswith(".slice"):
        properties.append(["Slice", "s", parent])  # Stay under the same limits.
    command = [
        *("busctl", "--user" if ask_user_manager else "--system", "call"),
        *("org.freedesktop.systemd1", "/org/freedesktop/systemd1"),
        *("org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"),
        *(unit, "fail", str(len(properties)), *(word for each in properties for word in each), "0"),
    ]
    try:
        subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_SYSTEMD_PATIENCE,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    # The call only queues a job, which moves the processes one by one. Enabling a controller
    # before the last has moved would fail that job, and systemd would then remove our groups.
    for _ in cgroup.attempts(_SYSTEMD_PATIENCE):
        if _have_left(own, pids):
            break
    now = hierarchies()[UNIFIED]
    return now.folder(now.own) if os.path.basename(now.own) == unit else None


def _have_left(folder: str, pids: set[int]) -> bool:
    try:
        return pids.isdisjoint(_members(folder))
    except OSError:  # Systemd removes a scope once it is empty.
        return True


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
                cgroup.clear(home.path, _EXIT_PATIENCE)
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
    mounted = hierarchies()
    v1 = {name: mounted[name] for name in CONTROLLERS if name in mounted}
    on_v1 = "memory" in v1 or "pids" in v1
    if not on_v1 and UNIFIED not in mounted:
        return Cgroups(None, {}, "No mounted cgroup hierarchy shows this process.", _FIX_MOUNT)
    used = v1 if on_v1 else {UNIFIED: mounted[UNIFIED]}
    named = os.environ.get(_PARENT, "")
    parents = _named_parents(named, used) if named else {}
    if named and not parents:
        return Cgroups(None, {}, f"{_PARENT} is {named!r}, which is not a cgroup.", _FIX_PARENT)
    if on_v1:
        return _on_v1(v1, parents)
    return _on_v2(mounted[UNIFIED], parents.get(UNIFIED))


def _named_parents(named: str, used: dict[str, Hierarchy]) -> dict[str, str]:
    """The operator's group, given as a folder or as in /proc/self/cgroup, wherever it exists."""
    group = next(filter(None, (each.group(named) for each in used.values())), named)
    folders = {name: hierarchy.folder(group) for name, hierarchy in used.items()}
    return {name: path for name, path in folders.items() if path and os.path.isdir(path)}


def _own_folder(hierarchy: Hierarchy) -> str:
    folder = hierarchy.folder(hierarchy.own)
    assert folder is not None  # `parse` keeps only the mounts that show it.
    return folder


def _lease(parent: str) -> Lease:
    for folder in abandoned(parent):
        cgroup.clear(folder, _SWEEP_PATIENCE)
    return Lease(parent)


def _on_v1(mounted: dict[str, Hierarchy], parents: dict[str, str]) -> Cgroups:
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
                cgroup.write(setting, 0, homes["memory"].fd)
    if "cpu" in homes and not os.path.exists(f"{homes['cpu'].path}/cpu.cfs_quota_us"):
        home = homes.pop("cpu")
        if home not in homes.values():
            home.release()
    return _outcome(1, homes, cause, _FIX_V1)


def _on_v2(hierarchy: Hierarchy, parent: str | None) -> Cgroups:
    own = _own_folder(hierarchy)
    fix = _FIX_V2 if parent is None else _FIX_PARENT
    try:
        if parent in (None, own):
            parent = own = settle(own)
        assert parent is not None
        if not can_move(own, parent):
            return _outcome(2, {}, f"this user may not move processes into {parent}", fix)
        enable(parent)
        home = _lease(parent)
        working = enable(home.path)
    except OSError as error:
        return _outcome(2, {}, f"{parent or own}: {error.strerror}", fix)
    if not working and cgroup.read(f"{parent}/cgroup.procs"):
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
