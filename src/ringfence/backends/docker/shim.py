"""The shim of a local container. It runs on the host, outside the container.

It accepts the guest's connection, enters the container's namespaces to finish the set-up, and
kills the container when the caller ends. `engine` is a socket to the caller's thread that talks to
the engine, which sends a frame if it has to say why the container ended.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import select
from typing import TYPE_CHECKING, NoReturn

from ringfence.backends.wrapped.shim import STAGED, finish, first_ready, report
from ringfence.guest.descriptors import close_from
from ringfence.guest.signals import signal
from ringfence.linux import calls, passing
from ringfence.linux.mount_builder import Builder
from ringfence.linux.mounts import Mount

if TYPE_CHECKING:
    from ringfence.plan.spec import DockerSpec

_REASON_TIME = 2.0


def main() -> NoReturn:
    close_from(3)
    _, (caller, channel, plan_file, control, engine) = passing.receive(_socket.socket(fileno=0))
    plan: DockerSpec = passing.read_plan(plan_file)
    init = -1
    os.chdir("/")
    try:
        trees = _map_owners(plan)
        if _awaits(control, caller, engine, channel):
            line = _accept_guest(control)
            passing.send(line, "", [channel, plan_file])
            if _awaits(line.fileno(), caller, engine, channel):
                _, (init, mounts, network) = passing.receive(line)
                handles = finish(plan, mounts, network, trees) if plan["reaches_in"] else []
                passing.send(line, " ".join(name for name, _ in handles), [fd for _, fd in handles])
                for fd in (mounts, network, *(fd for _, fd in handles)):
                    os.close(fd)
                first_ready(caller, engine, init)
    except (EOFError, ConnectionError):
        pass
    except OSError as error:
        report(channel, f"{error if error.filename else error.strerror}")
    with contextlib.suppress(OSError):
        calls.pidfd_send_signal(init, signal.SIGKILL)
    _forward_reason(caller, engine, channel)
    os._exit(0)


def _map_owners(plan: DockerSpec) -> dict[str, int]:
    """No engine has id-mapped mounts, which a root caller's user needs for root's files."""
    steps = {step.target: step for step in map(Mount._make, plan["stage"])}
    if not steps:
        return {}
    staged = [step._replace(target=f"/{number}") for number, step in enumerate(steps.values())]
    Builder(plan["host_user"]).build_stage(staged, STAGED)
    trees = (calls.clone_tree(calls.AT_FDCWD, STAGED + step.target) for step in staged)
    return dict(zip(steps, trees))  # noqa: B905


def _awaits(fd: int, caller: int, engine: int, channel: int) -> bool:
    """Whether `fd` became readable while the box was still wanted."""
    poll = select.poll()
    for each in (fd, caller, engine):
        poll.register(each, select.POLLIN)
    poll.register(channel, select.POLLRDHUP)
    return [each for each, _ in poll.poll()] == [fd]


def _accept_guest(control: int) -> _socket.socket:
    listener = _socket.socket(fileno=control)
    try:
        return _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
    finally:
        listener.close()  # Only the guest may connect, and it does so before any job exists.


def _forward_reason(caller: int, engine: int, channel: int) -> None:
    poll = select.poll()
    poll.register(engine, select.POLLIN)
    poll.register(caller, select.POLLIN)
    poll.register(channel, select.POLLRDHUP)
    if engine in dict(poll.poll(_REASON_TIME * 1000)):
        with contextlib.suppress(OSError):
            os.write(channel, os.read(engine, 4096))
