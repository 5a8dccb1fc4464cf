"""The shim of a bubblewrap or firejail sandbox. It runs on the host, outside the sandbox.

It starts the wrapper, enters the wrapper's namespaces to finish the set-up, and kills the sandbox
when the caller ends. The wrapper is never given the channel or the cgroup, which go straight to
the guest.
"""

from __future__ import annotations

import _socket
import errno
import fcntl
import os
import resource
import select
import sys
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest import inspection, wire
from ringfence.guest.descriptors import close_from
from ringfence.guest.signals import signal
from ringfence.linux import calls, listeners, passing, privilege
from ringfence.linux.mount_builder import Builder
from ringfence.linux.mounts import TERMINALS, Mount

if TYPE_CHECKING:
    from ringfence.plan.spec import WrappedSpec

FIRST_FILE = 10
"""The wrapper finds the plan's `files` at the descriptors from this one on."""
STAGED = "/tmp"
"""Where it finds the plan's `stage`."""

_GET_OWNER = 0xB701  # NS_GET_USERNS
_REMOUNT = 32


def main() -> NoReturn:
    close_from(3)
    _, (caller, *given) = passing.receive(_socket.socket(fileno=0))
    channel = given[0]
    plan: WrappedSpec = passing.read_plan(given[1])
    os.chdir("/")
    line, theirs = passing.pair()
    output, their_output = os.pipe()
    if not (wrapper := os.fork()):
        _become_wrapper(plan, theirs.fileno(), their_output)
    theirs.close()
    os.close(their_output)
    ended, init = calls.pidfd_open(wrapper), -1
    try:
        passing.send(line, "", given)
        if first_ready(line.fileno(), caller, ended) != line.fileno():
            raise EOFError
        _, (init, mounts, network) = passing.receive(line)
        handles = finish(plan, mounts, network) if plan["reaches_in"] else []
        passing.send(line, " ".join(name for name, _ in handles), [fd for _, fd in handles])
    except (EOFError, ConnectionError):
        report(channel, _last_lines(output))
    except OSError as error:
        report(channel, f"{error if error.filename else error.strerror}")
    else:
        for fd in (*given, mounts, network, *(fd for _, fd in handles)):
            os.close(fd)
        first_ready(caller, ended)
    try:  # noqa: SIM105
        calls.pidfd_send_signal(init if init >= 0 else ended, signal.SIGKILL)
    except OSError:
        pass
    line.close()
    os.waitpid(wrapper, 0)
    os._exit(0)


def _become_wrapper(plan: WrappedSpec, line: int, output: int) -> NoReturn:
    try:
        for number, fd in enumerate((line, output, output)):
            os.dup2(fd, number)
        calls.restore_hidden_signals()
        os.umask(0o022)
        _set_limits(plan["stack"])
        if user := plan["host_user"]:
            Builder(user).build_stage([Mount(*step) for step in plan["stage"]], STAGED)
            privilege.become(*user)
        close_from(3)
        for number, data in enumerate(plan["files"], FIRST_FILE):
            with open(calls.memfd_create("file"), "w+b") as file:
                file.write(data)
                file.seek(0)
                os.dup2(file.fileno(), number)
        os.execve(plan["argv"][0], plan["argv"], plan["boot_env"])
    except BaseException as error:
        os.write(2, os.fsencode(f"{error}\n"))
    finally:
        os._exit(1)


def _set_limits(stack: int) -> None:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    # The address space and threads' stacks are laid out by the limit that holds at exec.
    hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
    size = hard if stack < 0 or 0 <= hard < stack else max(stack, 1 << 20)
    resource.setrlimit(resource.RLIMIT_STACK, (size, hard))


def finish(
    plan: WrappedSpec, mounts: int, network: int, trees: dict[str, int] | None = None
) -> list[tuple[str, int]]:
    """Do what the wrapper has no option for, as the owner of its namespaces.

    `trees` are detached mounts, by target, to take the place of the wrapper's own.
    """
    proc = os.open("/proc/self", os.O_PATH)
    if os.fstat(mounts).st_ino == plan["outside"]["mnt"]:
        raise OSError(errno.EPERM, "it has no mounts of its own")
    host_terminals = os.stat("/dev/pts").st_dev if os.path.isdir("/dev/pts") else None
    sys.meta_path.clear()  # Among the sandbox's files, nothing may be imported.
    try:
        if not plan["privileged"]:
            calls.setns(fcntl.ioctl(mounts, _GET_OWNER), calls.CLONE_NEWUSER)
        if own_network := plan["network"] != "host":
            calls.setns(network, calls.CLONE_NEWNET)
        sockets = listeners.open_all(plan["network"], *plan["ports"]) if own_network else []
        calls.setns(mounts, calls.CLONE_NEWNS)
    except PermissionError:
        if field := plan["needs_reach"]:
            problem = f"{field}: this host won't let us enter the sandbox's namespaces to set it up"
            raise OSError(errno.EPERM, f"{problem}; use the native or landlock back end") from None
        return []
    handles = [("network", fd) for fd in sockets]
    # What the host mounts later would appear inside, and not read-only.
    calls.mount(None, "/", calls.MS_REC | calls.MS_PRIVATE)
    if os.stat("/dev/pts").st_dev != host_terminals:
        calls.mount(None, "/dev/pts", _REMOUNT | calls.MS_NOSUID | calls.MS_NOEXEC, TERMINALS)
    if trees:
        _replace_mounts(trees, [point for point, _, _ in inspection.mount_points(proc, {})])
    Builder(None).amend([Mount(*step) for step in plan["amendments"]])
    if plan["seed"]:
        handles.append(("workspace", calls.clone_tree(calls.locate(calls.AT_FDCWD, plan["cwd"]))))
    for point, writable, noexec in inspection.mount_points(proc, plan["terms"]):
        if attributes := calls.ATTR_RDONLY * (not writable) | calls.ATTR_NOEXEC * noexec:
            try:
                fd = calls.locate(calls.AT_FDCWD, point)
                calls.restrict_tree(fd, attributes, deep=False)
                os.close(fd)
            except OSError:
                pass  # A later mount covers it. The guest checks what can be seen.
    return handles


def _replace_mounts(trees: dict[str, int], points: list[str]) -> None:
    """What is mounted beneath one of `trees` is mounted again on top of it."""
    tops = tuple(f"{target}/" for target in trees)
    covered = sorted(point for point in points if f"{point}/".startswith(tops))
    kept = {p: trees.get(p) or calls.clone_tree(calls.locate(calls.AT_FDCWD, p)) for p in covered}
    for point, tree in kept.items():
        calls.attach_tree(tree, calls.locate(calls.AT_FDCWD, point))


def first_ready(*fds: int) -> int:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    ready = dict(poll.poll())
    return next(fd for fd in fds if fd in ready)


def _last_lines(output: int) -> str:
    said = os.read(output, 65536) if select.select([output], [], [], 1)[0] else b""
    return " ".join(os.fsdecode(said).splitlines()[-3:]) or "the sandbox ended as it started"


def report(channel: int, problem: str) -> None:
    """Tell the caller why the sandbox did not start."""
    try:  # noqa: SIM105
        os.write(channel, wire.frame(wire.FAILED, 0, os.fsencode(problem)[:1000]))
    except OSError:
        pass
