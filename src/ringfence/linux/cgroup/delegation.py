"""Getting a v2 group that can hand controllers to its children.

Such a group may hold no process itself. So a caller that is alone in its group steps down into
a leaf, and one that shares a login session's group first asks systemd for a scope of its own.
"""

from __future__ import annotations

import contextlib
import os

from ringfence.linux.cgroup import files, layout

LEAF = "ringfence.caller"
_WANTED = ("memory", "pids", "cpu")
_SYSTEMD_PATIENCE = 3.0


def settle(own: str) -> str:
    """The folder to make groups in, for a process now in the folder `own`. This may move it."""
    if os.path.basename(own) == LEAF:  # A process that started us has done the work.
        return os.path.dirname(own)
    if not _is_root(own) and not _step_down(own) and (scope := _ask_for_scope(own)):
        _step_down(scope)
        return scope
    return own


def enable(folder: str) -> set[str]:
    """Hand down the controllers that we use, as far as allowed; return those handed down."""
    control = f"{folder}/cgroup.subtree_control"
    missing = _offered(folder) - set(files.read(control).split())
    # With members, the kernel would accept pids and cpu, and then let nobody into the children.
    if missing and (_is_root(folder) or not _members(folder)):
        for name in missing:  # One by one: a real-time task, for one, blocks only cpu.
            with contextlib.suppress(OSError):
                files.write(control, f"+{name}")
    return set(files.read(control).split()).intersection(_WANTED)


def can_move(source: str, target: str) -> bool:
    """Whether we may move a process between two folders, which their common ancestor decides."""
    ancestor = os.path.commonpath([source, target])
    return os.access(f"{ancestor}/cgroup.procs", os.W_OK, effective_ids=True)


def _is_root(folder: str) -> bool:
    """Whether this is the machine's root group, as opposed to a namespace's."""
    return not os.path.exists(f"{folder}/cgroup.type")


def _offered(folder: str) -> set[str]:
    return set(files.read(f"{folder}/cgroup.controllers").split()).intersection(_WANTED)


def _members(folder: str) -> list[int]:
    return [int(pid) for pid in files.read(f"{folder}/cgroup.procs").split()]


def _is_stranger(pid: int) -> bool:
    """Whether a live process is neither this one nor a descendant of it."""
    ancestor = pid
    while ancestor and ancestor != os.getpid():
        try:
            ancestor = int(files.read(f"/proc/{ancestor}/stat").rpartition(")")[2].split()[1])
        except OSError:
            return not _has_ended(pid)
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
        for _ in files.attempts(0.5):  # Again, since a member may fork while it is being moved.
            members = _members(folder)
            if not members:
                return True
            if any(map(_is_stranger, members)):
                break
            os.makedirs(f"{folder}/{LEAF}", exist_ok=True)
            for pid in members:
                with contextlib.suppress(ProcessLookupError):
                    files.write(f"{folder}/{LEAF}/cgroup.procs", pid)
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
            if not files.read(f"{folder}/{limit}").startswith("max"):
                return False
    return True


def _ask_for_scope(own: str) -> str | None:
    """Have systemd move us and our descendants to a delegated scope; return its folder."""
    if not _may_leave(own):
        return None
    import subprocess

    unit = f"ringfence-{os.getpid()}-{os.urandom(3).hex()}.scope"
    pids = [str(pid) for pid in _members(own) if not _is_stranger(pid)]
    properties = [
        ["PIDs", "au", str(len(pids)), *pids],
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
    for _ in files.attempts(_SYSTEMD_PATIENCE):  # The call only queues a job.
        now = layout.hierarchies()[layout.UNIFIED]
        if os.path.basename(now.own) == unit:
            return now.folder(now.own)
    return None
