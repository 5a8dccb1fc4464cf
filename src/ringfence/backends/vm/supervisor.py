"""The VM supervisor. It runs on the host, confines one monitor, and kills it when the caller ends.

The monitor is QEMU or Firecracker. Its root holds its own program and what the policy shows, each
read-only or hidden as the policy says. So the policy's paths hold even against code that has taken
over the machine's kernel, or the monitor.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import resource
import select
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.guest import wire
from ringfence.guest.descriptors import close_from
from ringfence.guest.signals import signal
from ringfence.linux import calls, landlock, passing, privilege
from ringfence.linux.mount_builder import Builder
from ringfence.linux.mounts import STAGE, Mount

if TYPE_CHECKING:
    from ringfence.plan.spec import MonitorSpec

CHANNEL = 3
"""The monitor's descriptor for the channel. Those `passed` follow, and then those `opened`."""

_NAMESPACES = calls.CLONE_NEWNET | calls.CLONE_NEWIPC | calls.CLONE_NEWUTS | calls.CLONE_NEWCGROUP
_KEPT_OUTPUT = 4096


def main(become: Callable[..., NoReturn] | None = None) -> NoReturn:
    """`become` stands in for `become_monitor`."""
    close_from(3)
    line = _socket.socket(fileno=0)
    _, (caller, channel, plan_file, *others) = passing.receive(line)
    try:
        plan: MonitorSpec = passing.read_plan(plan_file)
        passed, cgroups = others[: plan["passed"]], others[plan["passed"] :]
        for entry in cgroups:
            os.write(entry, b"0")
        problem = _supervise(plan, caller, [channel, *passed], become or become_monitor)
    except OSError as error:
        problem = f"{error}"
    try:
        if problem:
            frame = wire.frame(wire.FAILED, 0, os.fsencode(problem)[-1000:])
            _socket.socket(fileno=channel).send(frame, _socket.MSG_DONTWAIT)
    finally:
        os._exit(0)


def _supervise(
    plan: MonitorSpec, caller: int, passed: list[int], become: Callable[..., NoReturn]
) -> str:
    """Run the monitor until it ends, or SIGTERM comes. Returns why it ended, or nothing."""
    os.chdir("/")
    proc, supervisor = os.open("/proc/self", os.O_PATH), calls.pidfd_open(os.getpid())
    if not plan["privileged"]:
        privilege.enter_user_namespace((os.geteuid(), os.getegid()), proc)
    calls.unshare(calls.CLONE_NEWPID)
    stops, stop = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(stop)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The caller may have blocked it.
    output, their_output = os.pipe()
    if not (monitor := os.fork()):
        become(plan, supervisor, their_output, passed)
    os.close(their_output)
    poll, said, more = select.poll(), b"", b"."
    for fd in (output, stops, caller):
        poll.register(fd, select.POLLIN)
    while more and dict(poll.poll()).keys() == {output}:
        said = (said + (more := os.read(output, 65536)))[-_KEPT_OUTPUT:]
    os.kill(monitor, signal.SIGKILL)
    os.waitpid(monitor, 0)
    last = os.fsdecode(said).partition("Kernel panic")[0].splitlines()[-3:]
    return "" if more else f"the virtual machine ended: {' '.join(last) or 'it said nothing'}"


def become_monitor(plan: MonitorSpec, supervisor: int, output: int, passed: list[int]) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        signal.set_wakeup_fd(-1)
        calls.restore_hidden_signals()
        os.umask(0o022)
        confine(plan)
        # A change of user resets this, so it comes last.
        calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGKILL)
        if select.select([supervisor], [], [], 0)[0]:
            os._exit(1)
        passed += [os.open(path, os.O_RDONLY) for path in plan["opened"]]
        moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, CHANNEL + len(passed)) for fd in passed]
        for number, fd in enumerate(moved, CHANNEL):
            os.dup2(fd, number)
        close_from(CHANNEL + len(passed))
        privilege.filter_calls(plan["seccomp"])
        os.execve(plan["argv"][0], plan["argv"], {})
    except BaseException as error:
        text = error.strerror if isinstance(error, OSError) and not error.filename else error
        os.write(2, os.fsencode(f"{text}\n"))
    finally:
        os._exit(1)


def confine(plan: MonitorSpec) -> None:
    """The order in which the monitor loses its privileges. Its caller then installs seccomp."""
    user, proc = plan["host_user"], os.open("/proc/self", os.O_PATH)
    calls.unshare(calls.CLONE_NEWNS)
    calls.mount(None, "/", calls.MS_REC | calls.MS_PRIVATE)
    mounts = Builder(user)
    if plan["own"]:
        mounts.borrow(os.open(plan["directories"], os.O_PATH), plan["own"])
    view = [Mount(*step) for step in plan["view"]]
    mounts.build_template([*(Mount(*step) for step in plan["mounts"]), *_staged(view)])
    # The last one covers the stage, where the host's folders are with nothing hidden.
    mounts.add_fresh([*view, Mount("scratch", STAGE, "stage")], "scratch", "mode=755,size=16m")
    os.chdir("/")
    if user:
        privilege.become(*user)
    privilege.enter_user_namespace(plan["user"], proc, _NAMESPACES)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    if (size := plan["file_size"]) and not 0 <= hard < size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))  # SIGXFSZ stays ignored.
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    if (version := landlock.abi()) >= landlock.OLDEST_USABLE:
        landlock.restrict(version, plan["rules"])
    privilege.empty_bounding_set()
    privilege.drop_capabilities()


def _staged(view: list[Mount]) -> list[Mount]:
    """What the first set of mounts needs for the view: its place, and the host's paths."""
    return [*view[:1], *(step for step in view if step.kind == "bind")]
