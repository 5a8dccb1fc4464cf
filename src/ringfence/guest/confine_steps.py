"""The longer steps of the sequences in `confine`, which alone decides their order."""

from __future__ import annotations

import _socket
import errno
import marshal
import os
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ringfence.guest import HOSTNAME
from ringfence.guest.signals import signal
from ringfence.linux import calls, listeners, passing, privilege
from ringfence.linux.mount_builder import Builder, make_mask_file
from ringfence.linux.mounts import STAGE, Mount

if TYPE_CHECKING:
    from ringfence.plan import spec

    Listen = Callable[[Sequence[int], Sequence[int]], list[int]]
    """One of the `open_` functions of `linux.listeners`."""

Handles = list[tuple[str, int]]
"""Named descriptors, with which the host watches, serves and ends a sandbox."""

OWN_PID = 0x7FFF5246
"""Stands for the guest's pid in `WrappedSpec.shield`."""

_MS_RDONLY, _MS_MOVE = 1, 0x2000
_MNT_DETACH = 2
_NOBODY = 65534


def open_tool_socket(plan: spec.GuestSpec) -> Handles:
    return [("tools", listeners.open_local(plan["tools"]))] if plan["tools"] else []


# native


class BoxRequest(NamedTuple):
    """What differs between the boxes that are made from one `NativeSpec`."""

    scratch: str  # the name of its scratch space in the staging folder
    borrowed: dict[str, str]  # the folders that it shares with another box, by mount point
    fds: dict[str, int]  # "template" once one is built; "their mounts" and "their scratch"


def enter_root(plan: spec.NativeSpec, request: BoxRequest, proc: int) -> tuple[Handles, int, int]:
    """Enter the sandbox's mount namespace. Returns handles, the workspace and scratch space.

    The mounts that never differ are made by a blueprint's first box, as a template namespace.
    The host keeps that, and each later box starts from a copy of it.
    """
    handles, given = [("pid", calls.pidfd_open(1))], request.fds
    mounts = Builder(plan["host_user"])
    if "template" not in given:
        mounts.build_template([Mount(*step) for step in marshal.loads(plan["template"])])
        given["template"] = os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)
        handles.append(("template", given["template"]))
    if request.borrowed:
        calls.setns(given["their mounts"], calls.CLONE_NEWNS)
        mounts.borrow(given["their scratch"], request.borrowed)
    calls.setns(given["template"], calls.CLONE_NEWNS)
    calls.unshare(calls.CLONE_NEWNS)
    mounts.add_fresh([Mount(*step) for step in plan["mounts"]], request.scratch, plan["tmpfs"])
    seeds = plan["seed"] and not request.borrowed
    workspace = mounts.open_scratch(plan["seed"]) if seeds else os.open(plan["cwd"], os.O_PATH)
    if plan["lends"]:
        handles.append(("mounts", os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)))
    return handles, workspace, mounts.scratch


def set_hostname() -> None:
    calls.check(calls.libc.sethostname(HOSTNAME.encode(), len(HOSTNAME)), "sethostname")


def open_sockets(plan: spec.NativeSpec, own_network: bool) -> Handles:
    """The sockets inside at which the host answers: the resolver's, the proxy's and the tools'."""
    sockets = [listeners.open_resolver()] if own_network else []
    sockets += listeners.open_listeners(*plan["ports"]) if plan["network"] == "proxy" else []
    return [*(("network", fd) for fd in sockets), *open_tool_socket(plan)]


def open_io(proc: int) -> int:
    """For `Setup.io`. The file belongs to root once the guest is not dumpable."""
    try:
        return os.open("io", os.O_RDONLY, dir_fd=proc)
    except FileNotFoundError:
        return os.open("/dev/null", os.O_RDONLY)


# bubblewrap, firejail and local containers


def let_shim_finish(shim: _socket.socket, init: int, proc: int) -> Handles:
    """Send the shim this sandbox's namespaces, wait for its work there, and return its handles."""
    namespaces = [os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=proc) for kind in ("mnt", "net")]
    passing.send(shim, "", [init, *namespaces])
    names, fds = passing.receive(shim)
    shim.close()
    return list(zip(names.split(), fds))  # noqa: B905


def open_wrapped_handles(
    plan: spec.WrappedSpec, init: int, from_shim: Handles, listen: Listen
) -> Handles:
    sockets = [fd for name, fd in from_shim if name == "network"]
    if plan["network"] != "host" and not sockets:
        sockets = listen(*plan["ports"])
    handles = [("pid", init), (f"proc:{os.getpid()}", os.open("/proc", os.O_RDONLY))]
    handles += [("network", fd) for fd in sockets]
    handles += [("tmpfs", os.open(path, os.O_RDONLY)) for path in plan["tmpfs"]]
    if plan["tools"]:
        os.chdir(os.path.dirname(plan["tools"]))  # An address holds only about a hundred bytes.
        handles.append(("tools", listeners.open_local(os.path.basename(plan["tools"]))))
    return handles


def enter_nested_user_namespace(proc: int, ids: spec.Ids) -> None:
    try:
        privilege.enter_user_namespace(ids, proc)
    except OSError as error:
        problem = f"processes: with no cgroup they need a user namespace ({error.strerror})"
        raise OSError(error.errno, problem) from None


def rules_that_exist(rules: spec.LandlockRules) -> spec.LandlockRules:
    return [rule for rule in rules if os.path.exists(rule[0])]


def act_as_init(plan: spec.WrappedSpec) -> None:
    """Adopt orphans and be out of reach of the jobs' signals, as pid 1 is by nature.

    A guest that isn't pid 1 adds `shield` to the plan's seccomp programs for that.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if (pid := os.getpid()) == 1:
        return
    calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
    if os.getpgrp() != pid:
        os.setsid()
    shield = plan["shield"]
    for sign in (1, -1):
        shield = shield.replace(struct.pack("i", sign * OWN_PID), struct.pack("i", sign * pid))
    # The user's own profile goes last, since it may forbid installing another.
    plan["seccomp"] = (plan["seccomp"][0], shield, *plan["seccomp"][1:])


# gVisor


def detach_workspace(plan: spec.GvisorGuestSpec) -> int:
    """Open the workspace. A writable mount of a read-only one is left to this descriptor alone."""
    workspace = os.open(plan["seed"] or plan["cwd"], os.O_PATH)
    if plan["seed"]:
        calls.check(calls.libc.umount2(plan["seed"].encode(), _MNT_DETACH), "umount")
    return workspace


def close_gvisor_devices() -> None:
    """Jobs are mapped to gVisor's root, which owns the sandbox's files and so would own /dev."""
    for path in filter(os.path.exists, ("/dev/fuse", "/dev/net/tun")):
        os.unlink(path)
    # No device would open if /dev were mounted read-only.
    for path in filter(os.path.exists, ("/dev", "/dev/net")):
        os.chown(path, _NOBODY, _NOBODY)
        os.chmod(path, 0o755)


def enter_gvisor_user_namespace(uid: int, gid: int) -> None:
    own = os.open("/proc/1", os.O_PATH)
    calls.mount("tmpfs", "/proc/1", _MS_RDONLY, "mode=0")  # gVisor shows it to any process.
    calls.unshare(calls.CLONE_NEWUSER)
    calls.write_file("uid_map", b"%d 0 1" % uid, own)
    calls.write_file("gid_map", b"%d 0 1" % gid, own)
    os.close(own)
    if (os.getuid(), os.getgid()) != (uid, gid):
        raise OSError(errno.EPERM, "the id map did not apply")


# Virtual machines


def enter_vm_root(plan: spec.MachineSpec, root: str) -> int:
    """Make `root` the root, finish its mounts, and return the workspace."""
    os.chdir(root)
    calls.check(calls.libc.mount(b".", b"/", None, _MS_MOVE, None), "moving the root")
    os.chroot(".")
    seed = calls.clone_tree(calls.locate(calls.AT_FDCWD, plan["seed"])) if plan["seed"] else -1
    make_mask_file(stage := os.open(STAGE, os.O_PATH))
    os.close(stage)
    Builder(plan["user"]).add_fresh([Mount(*step) for step in plan["inner"]], "scratch", "")
    for path in plan["read_only_last"]:
        calls.restrict_tree(os.open(path, os.O_PATH), calls.ATTR_RDONLY, deep=False)
    os.chdir("/")
    return seed if plan["seed"] else os.open(plan["cwd"], os.O_PATH)
