"""Turns a fork of the fork server into a confined guest."""

from __future__ import annotations

import _socket
import marshal
import os
import struct
import sys
from functools import partial
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.guest import HOSTNAME, programs, wire, worker
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import close_from
from ringfence.guest.observer import Observer
from ringfence.guest.python import script
from ringfence.guest.signals import signal
from ringfence.guest.worker import Become, Setup
from ringfence.linux import calls, labels, landlock, listeners, notify, privilege
from ringfence.linux.mounts import Builder, Mount

_SUPERVISOR = "ringfence.guest.supervisor.serving"
_NAMESPACES = calls.CLONE_NEWIPC | calls.CLONE_NEWUTS | calls.CLONE_NEWCGROUP


def start_guest(
    fds: list[int], fork: Callable[[], int], start_runsc: Callable[..., NoReturn]
) -> NoReturn:
    """`fds` are the channel, a file with the plan, the cgroup entries, and those named below."""
    channel = fds[0]
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        plan = marshal.loads(os.pread(fds[1], os.fstat(fds[1]).st_size, 0))
        cgroups, others = fds[2 : 2 + plan["cgroups"]], fds[2 + plan["cgroups"] :]
        scratch, expected, borrowed = marshal.loads(os.read(channel, 65536))
        names = ["their mounts", "their scratch"] * bool(borrowed) + ["template"]
        given = dict(zip(names, others))  # noqa: B905
        if "runsc" in plan:
            start_runsc(plan, given, scratch, borrowed, channel, cgroups, expected)
        if plan.get("supervisor"):
            script.import_late(_SUPERVISOR).load(plan["supervisor"])
        if plan.get("python"):
            sys.meta_path.clear()  # The root will be an image's, and no module may come from it.
        handles, workspace, io = _confine(plan, given, scratch, borrowed)
        serve(plan, channel, handles, workspace, io, cgroups, fork, expected)
    except Become:
        raise
    except BaseException as error:
        refuse(channel, error)


def serve(
    plan: dict[str, Any],
    channel: int,
    handles: list[tuple[str, int]],
    workspace: int,
    io: int,
    cgroups: list[int],
    fork: Callable[[], int],
    expected: str,
) -> NoReturn:
    """Be the guest behind a wall of namespaces that now stands."""
    close_all_but([channel, workspace, io, *cgroups, *(fd for _, fd in handles)])
    ready = setup(plan, workspace, io, cgroups, fork)  # The host may use the private layer at once.
    announce(channel, handles)
    Agent(ready, channel, expected).serve()


def setup(
    plan: dict[str, Any], workspace: int, io: int, cgroups: list[int], fork: Callable[[], int]
) -> Setup:
    observer = _listener(plan)
    return Setup(
        env=plan["env"],
        cwd=plan["cwd"],
        scripts=plan["scripts"],
        workspace=workspace,
        io=io,
        cgroups=cgroups,
        rlimits=plan["rlimits"],
        seal=partial(_seal_worker, plan, observer),
        observer=observer,
        allow_only=programs.allow_only if plan["landlock"] else None,
        fork=fork,
        python=plan.get("python", ()),
    )


def _listener(plan: dict[str, Any]) -> worker.Observer | None:
    """Who answers the calls that seccomp hands over, if it hands over any."""
    if own := plan.get("supervisor"):
        serving = script.import_late(_SUPERVISOR)
        supervisor: worker.Observer = serving.Supervisor(own, serving.View.revive(own["view"]))
        return supervisor
    return Observer(plan["observed"]) if plan["observed"] else None


def refuse(channel: int, error: BaseException) -> NoReturn:
    try:
        text = error.strerror if isinstance(error, OSError) and not error.filename else error
        os.write(channel, wire.frame(wire.FAILED, 0, os.fsencode(f"{text}")))
    finally:
        os._exit(1)


def build_root(
    plan: dict[str, Any], given: dict[str, int], scratch: str, borrowed: dict[str, str], proc: int
) -> tuple[list[tuple[str, int]], int, int]:
    """Enter the sandbox's mounts. Returns the host's handles, the workspace and scratch space."""
    handles = [("pid", calls.pidfd_open(1))]
    mounts = Builder(plan["host_user"])
    if "template" not in given:
        mounts.build_template([Mount(*step) for step in marshal.loads(plan["template"])])
        given["template"] = os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)
        handles.append(("template", given["template"]))
    if borrowed:
        calls.setns(given["their mounts"], calls.CLONE_NEWNS)
        mounts.borrow(given["their scratch"], borrowed)
    calls.setns(given["template"], calls.CLONE_NEWNS)
    calls.unshare(calls.CLONE_NEWNS)
    mounts.add_fresh([Mount(*step) for step in plan["mounts"]], scratch, plan["tmpfs"])
    seeds = plan["seed"] and not borrowed
    workspace = mounts.open_scratch(plan["seed"]) if seeds else os.open(plan["cwd"], os.O_PATH)
    if plan["lends"]:
        handles.append(("mounts", os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)))
    return handles, workspace, mounts.scratch


def _confine(
    plan: dict[str, Any], given: dict[str, int], scratch: str, borrowed: dict[str, str]
) -> tuple[list[tuple[str, int]], int, int]:
    """The wall, in order. Returns the host's handles, and the guest's `workspace` and `io`."""
    user, own_network = plan["host_user"], plan["network"] != "host"
    proc = os.open("/proc/self", os.O_PATH)
    handles, workspace, scratch_space = build_root(plan, given, scratch, borrowed, proc)
    if user:
        privilege.become(*user)
    privilege.enter_user_namespace(
        plan["user"], proc, _NAMESPACES | calls.CLONE_NEWNET * own_network
    )
    calls.check(calls.libc.sethostname(HOSTNAME.encode(), len(HOSTNAME)), "sethostname")
    sockets = [listeners.open_resolver()] if own_network else []
    sockets += listeners.open_listeners(*plan["ports"]) if plan["network"] == "proxy" else []
    handles += [("network", fd) for fd in sockets]
    handles += [("tools", listeners.open_local(plan["tools"]))] if plan["tools"] else []
    handles += [("proc", os.open("/proc", os.O_RDONLY)), ("scratch", scratch_space)]
    try:
        io = os.open("io", os.O_RDONLY, dir_fd=proc)  # It is root's once we aren't dumpable.
    except FileNotFoundError:
        io = os.open("/dev/null", os.O_RDONLY)
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    os.chdir("/")
    if plan["no_new_privileges"]:
        calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    if plan["landlock"]:
        landlock.restrict(plan["landlock"], plan["rules"])
    if not plan["drop_capabilities"]:
        privilege.keep_capabilities()
        return handles, workspace, io
    privilege.empty_bounding_set()
    # Without no_new_privs, installing seccomp takes a capability, which the worker then drops.
    if plan["no_new_privileges"]:
        privilege.drop_capabilities()
    return handles, workspace, io


def _seal_worker(plan: dict[str, Any], observer: worker.Observer | None, outbox: int) -> None:
    for field, label in plan.get("labels", ()):
        labels.take(field, label)
    if observer:
        notify.enrol(plan["seccomp"][0], outbox)
    for program in plan["seccomp"][bool(observer) :]:
        privilege.filter_calls(program)
    if plan["drop_capabilities"] and not plan["no_new_privileges"]:
        privilege.drop_capabilities()
    privilege.become_traceable()


def close_all_but(kept: list[int]) -> None:
    start = 3
    for fd in sorted(kept):
        if start < fd:
            os.closerange(start, fd)
        start = fd + 1
    close_from(start)


def announce(channel: int, handles: list[tuple[str, int]], kind: int = wire.READY) -> None:
    """Tell the host that the wall stands, and give it the means to watch and end the sandbox."""
    names, fds = zip(*handles)  # noqa: B905
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, channel)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
    connection.sendmsg([wire.frame(kind, 0, " ".join(names).encode())], [rights])
    connection.detach()
    for fd in fds:
        os.close(fd)
