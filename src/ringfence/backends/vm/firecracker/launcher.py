"""Starts Firecracker and serves its files over 9P. Runs on the host, as the VM supervisor's child.

It serves them while confined as QEMU would be, and Firecracker itself sees none of them. It is
pid 1 of their namespace, so Firecracker ends with it, whatever user the jailer chose.
"""

from __future__ import annotations

import os
import resource
import select
import socket
import threading
import time
from functools import partial
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.backends.vm import supervisor
from ringfence.backends.vm.firecracker import api, ninep
from ringfence.guest.descriptors import close_all_but, close_from
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.linux import calls, privilege

if TYPE_CHECKING:
    from ringfence.plan.spec import FirecrackerSpec

API, VSOCK = "api", "vsock"
"""Sockets in the machine's folder."""
CHANNEL_PORT, CACHED_PORT, LIVE_PORT = _PORTS = 1024, 1025, 1026
"""The guest connects once to each."""
ANSWER_TIME = 60.0

_PAUSE = 0.002
_NAMESPACES = calls.CLONE_NEWNET | calls.CLONE_NEWIPC | calls.CLONE_NEWUTS

_MOST_MEMORY = 2 << 30


def main() -> NoReturn:
    supervisor.main(_become_launcher)


def _become_launcher(
    plan: FirecrackerSpec, parent: int, output: int, passed: list[int]
) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.set_wakeup_fd(-1)
    _end_after(partial(_serve, plan, parent, passed[0]))


def _serve(plan: FirecrackerSpec, parent: int, channel: int) -> None:
    _end_with(parent)
    machine = plan["machine"]
    listeners = _make_folder(machine["folder"], machine["files"], machine["owner"])
    if not (pid := os.fork()):
        if machine["jailer"]:
            _become_jailer(machine["jailer"])
        assert machine["confinement"]
        supervisor.become_monitor(machine["confinement"], parent, 1, [])
    monitor = calls.pidfd_open(pid)
    api.put_all(_reach_api(monitor), machine["requests"])
    supervisor.confine(plan)
    _end_with(parent)  # A change of user has reset it.
    # A guest can make us hold a listing for each folder that it opens.
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    close_all_but([channel, monitor, *(each.fileno() for each in listeners.values())])
    privilege.filter_calls(plan["seccomp"])
    os.umask(0)
    guest = _accept(listeners[CHANNEL_PORT], monitor)
    for port in (CACHED_PORT, LIVE_PORT):
        share = ninep.Share(machine["view"], writable=port == LIVE_PORT)
        _in_thread(partial(_share, share, listeners[port], monitor))
    _in_thread(partial(_end_after, partial(_copy, channel, guest)))
    _copy(guest, channel)


def _end_with(parent: int) -> None:
    calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGKILL)
    if select.select([parent], [], [], 0)[0]:
        os._exit(1)


def _make_folder(
    folder: str, files: dict[str, str], owner: tuple[int, int] | None
) -> dict[int, socket.socket]:
    """Make the machine's folder and enter it, since an address holds only about a hundred bytes."""
    os.umask(0o022)
    os.makedirs(folder)
    os.chdir(folder)
    for name, source in files.items():
        os.link(source, name)
    listeners = {port: socket.socket(socket.AF_UNIX) for port in _PORTS}
    for port, listener in listeners.items():
        listener.bind(name := f"{VSOCK}_{port}")
        listener.listen(1)
        if owner:
            os.chown(name, *owner)
    if owner:
        os.chown(".", *owner)
    return listeners


def _become_jailer(argv: list[str]) -> NoReturn:
    close_from(3)
    calls.restore_hidden_signals()
    calls.unshare(_NAMESPACES)  # The jailer makes only a mount namespace.
    os.setgroups([])
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    os.execve(argv[0], argv, {})


def _reach_api(monitor: int) -> socket.socket:
    """Firecracker doesn't say when it listens."""
    deadline = time.monotonic() + ANSWER_TIME
    line = socket.socket(socket.AF_UNIX)
    while line.connect_ex(API):
        if select.select([monitor], [], [], _PAUSE)[0]:
            os._exit(1)  # It has said why.
        if time.monotonic() > deadline:
            raise RuntimeError(f"Firecracker did not listen within {ANSWER_TIME:.0f} s")
    line.settimeout(ANSWER_TIME)
    return line


def _accept(listener: socket.socket, monitor: int) -> int:
    with listener:
        if (fd := listener.fileno()) not in select.select([fd, monitor], [], [])[0]:
            os._exit(1)
        return listener.accept()[0].detach()


def _share(share: ninep.Share, listener: socket.socket, monitor: int) -> None:
    with socket.socket(fileno=_accept(listener, monitor)) as connection:
        share.serve(connection.fileno())


def _copy(source: int, sink: int) -> None:
    while data := os.read(source, 1 << 18):
        write_all(sink, data)


def _in_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


def _end_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except BaseException as error:
        os.write(2, os.fsencode(f"{error}\n"))  # The supervisor passes it on.
    finally:
        os._exit(1)
