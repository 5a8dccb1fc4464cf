"""The order in which a sandbox loses its privileges, for every back end on Linux.

It happens in two stages:

1. The guest, which is the sandbox's first process of ours, confines itself with one of `native`,
   `landlock_only`, `wrapped`, `gvisor`, `vm` and `e2b`. No job exists yet.
2. For each job the guest forks, and the child runs `worker.begin`. That joins the cgroup (unless
   it is a file job), starts a session, enters the job's own Landlock domain if it has one, closes
   descriptors, sets the rlimits, and then calls `job`, `landlock_job` or `filtered_job`. Seccomp
   comes in this stage because the guest itself needs calls that the filters refuse.

The order within each sequence matters. Any step that fails raises, and then no job starts. The
longer steps are in `confine_steps`, and the kernel calls in `linux.privilege`.

gVisor and the monitor of a virtual machine are themselves confined on the host, by
`backends.gvisor.shim.start` and `backends.vm.supervisor.confine`.
"""

from __future__ import annotations

import _socket
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ringfence.guest import confine_steps as steps
from ringfence.guest import inspection
from ringfence.guest.descriptors import open_own_io
from ringfence.guest.signals import signal
from ringfence.linux import calls, labels, landlock, listeners, notify, privilege

if TYPE_CHECKING:
    from ringfence.plan import spec

_NATIVE_NAMESPACES = calls.CLONE_NEWIPC | calls.CLONE_NEWUTS | calls.CLONE_NEWCGROUP
_VM_NAMESPACES = calls.CLONE_NEWNS | calls.CLONE_NEWIPC | calls.CLONE_NEWCGROUP
_CAP_SETPCAP = 8


class Confined(NamedTuple):
    """The descriptors that a guest opened while it still had the privilege to."""

    handles: steps.Handles  # for the host, or for the tunnel if descriptors can't reach the host
    workspace: int  # see `worker.Setup`
    io: int


# Stage 1: the guest.


def native(plan: spec.NativeSpec, request: steps.BoxRequest) -> Confined:
    """Starts as pid 1 of a new pid namespace, with every capability over its namespaces."""
    own_network = plan["network"] != "host"
    proc = os.open("/proc/self", os.O_PATH)
    handles, workspace, scratch = steps.enter_root(plan, request, proc)
    if plan["host_user"]:
        privilege.become(*plan["host_user"])
    namespaces = _NATIVE_NAMESPACES | calls.CLONE_NEWNET * own_network
    privilege.enter_user_namespace(plan["user"], proc, namespaces)
    steps.set_hostname()
    handles += steps.open_sockets(plan, own_network)
    handles += [("proc", os.open("/proc", os.O_RDONLY)), ("scratch", scratch)]
    io = steps.open_io(proc)
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    os.chdir("/")
    if plan["no_new_privileges"]:
        calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    if plan["landlock"]:
        landlock.restrict(plan["landlock"], plan["rules"])
    if plan["drop_capabilities"]:
        privilege.empty_bounding_set()
        if plan["no_new_privileges"]:  # If not, seccomp needs a capability, which `job` drops.
            privilege.drop_capabilities()
    else:
        privilege.keep_capabilities()
    return Confined(handles, workspace, io)


def landlock_only(plan: spec.LandlockSpec, open_rulesets: Callable[[], tuple[int, int]]) -> int:
    """Starts as the caller's user, in the caller's namespaces.

    Of the two rulesets it enters the guest's, and returns the narrower one for its jobs.
    """
    if held := privilege.capabilities():
        if held >> _CAP_SETPCAP & 1:  # If not, no_new_privs makes the bounding set harmless.
            privilege.empty_bounding_set()
        if plan["host_user"]:
            privilege.become(*plan["host_user"])
        privilege.drop_capabilities()
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    for_guest, for_jobs = open_rulesets()
    landlock.enter(for_guest)
    return for_jobs


def wrapped(plan: spec.WrappedSpec, shim: _socket.socket, listen: steps.Listen) -> Confined:
    """Starts in the namespaces of bubblewrap, firejail or a local container engine.

    That program has dropped the capabilities and set no_new_privs, which is checked here.
    `listen` opens the network's sockets, if the shim couldn't.
    """
    inspection.check_namespaces(plan["outside"])
    init, proc = calls.pidfd_open(1), os.open("/proc/self", os.O_PATH)
    from_shim = steps.let_shim_finish(shim, init, proc)
    inspection.check_isolation(plan, proc)
    workspace = dict(from_shim).get("workspace") or os.open(plan["cwd"], os.O_PATH)
    handles = steps.open_wrapped_handles(plan, init, from_shim, listen)
    os.chdir("/")
    io = open_own_io()
    if plan["makes_user_namespace"]:
        nested_user_namespace(proc, (os.getuid(), os.getgid()))
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    if plan["landlock"]:
        landlock.restrict(plan["landlock"], steps.rules_that_exist(plan["rules"]))
    steps.act_as_init(plan)
    return Confined(handles, workspace, io)


def nested_user_namespace(proc: int, ids: spec.Ids) -> None:
    """Makes RLIMIT_NPROC count only this sandbox, or turns a rootless engine's root into `ids`."""
    steps.enter_nested_user_namespace(proc, ids)
    privilege.empty_bounding_set()
    privilege.drop_capabilities()


def gvisor(plan: spec.GvisorGuestSpec) -> Confined:
    """Starts as root and pid 1 on gVisor's kernel. runsc has set no_new_privs."""
    workspace = steps.detach_workspace(plan)
    handles = [("network", fd) for fd in listeners.open_emulated(plan["network"], *plan["ports"])]
    handles += steps.open_tool_socket(plan)
    io = os.open("/proc/self/io", os.O_RDONLY)
    steps.close_gvisor_devices()
    steps.enter_gvisor_user_namespace(*plan["user"])
    privilege.empty_bounding_set()
    privilege.drop_capabilities()
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    return Confined(handles, workspace, io)


def vm(plan: spec.MachineSpec, root: str) -> Confined:
    """Starts as root in a virtual machine, as pid 1 of a new pid namespace.

    This gives accurate limits and errors. The host's safety doesn't rest on it.
    """
    calls.unshare(_VM_NAMESPACES)
    workspace = steps.enter_vm_root(plan, root)
    handles = [("network", fd) for fd in listeners.open_all(plan["network"], *plan["ports"])]
    io = open_own_io()
    privilege.empty_bounding_set()
    privilege.become(*plan["user"])
    privilege.drop_capabilities()
    handles += steps.open_tool_socket(plan)
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    landlock.restrict(landlock.abi(), plan["rules"])
    return Confined(handles, workspace, io)


def e2b() -> None:
    """Starts as an ordinary user, who may have sudo, in a sandbox that the service isolates.

    `remote.prepare` then makes the guest non-dumpable. It does the same in a container on another
    machine, where the engine has done the rest and `inspection.check_isolation` has confirmed it.
    """
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    privilege.drop_capabilities()


# Stage 2: each job. `outbox` takes a seccomp listener to the guest.


def job(
    plan: spec.IsolatedSpec,
    security_labels: Sequence[tuple[str, str]],
    has_listener: bool,
    outbox: int,
) -> None:
    """After `native`, `wrapped` or `vm`."""
    for field, label in security_labels:
        labels.take(field, label)
    if has_listener:
        notify.enrol(plan["seccomp"][0], outbox)
    for program in plan["seccomp"][has_listener:]:
        privilege.filter_calls(program)
    if plan["drop_capabilities"] and not plan["no_new_privileges"]:
        privilege.drop_capabilities()
    privilege.become_traceable()


def landlock_job(programs: Sequence[bytes], role: bytes, outbox: int) -> None:
    """After `landlock_only`. `role` tells the supervisor which rules the job is under."""
    calls.prctl(calls.PR_SET_DUMPABLE, 1)
    calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGKILL)
    notify.enrol(programs[0], outbox, role)
    for program in programs[1:]:
        privilege.filter_calls(program)


def filtered_job(programs: Sequence[bytes], outbox: int) -> None:
    """After `gvisor` or `e2b`, or in a container on another machine. There is no listener."""
    for program in programs:
        privilege.filter_calls(program)
    privilege.become_traceable()
