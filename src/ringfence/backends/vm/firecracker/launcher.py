"""The keeper's child for Firecracker. It starts that, and then serves the machine's files.

It does so from inside the wall that QEMU would have, and Firecracker itself sees none of them. As
pid 1 of their namespace it takes Firecracker along when it ends, whatever user the jailer chose.
"""

from __future__ import annotations

import os
import resource
import select
import socket
import threading
import time
from functools import partial
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.backends.vm import supervisor
from ringfence.backends.vm.firecracker import api, ninep
from ringfence.guest.confine import close_all_but
from ringfence.guest.descriptors import close_from
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.linux import calls, privilege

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


def _become_launcher(plan: dict[str, Any], parent: int, words: int, passed: list[int]) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(words, 1)
    os.dup2(words, 2)
    signal.set_wakeup_fd(-1)
    _end_after(partial(_serve, plan, parent, passed[0]))


def _serve(plan: dict[str, Any], parent: int, channel: int) -> None:
    _follow(parent)
    machine = plan["machine"]
    listeners = _furnish(machine["folder"], machine["files"], machine["owner"])
    if not (pid := os.fork()):
        if machine["jailer"]:
            _become_jailer(machine["jailer"])
        supervisor.become_monitor(machine["wall"], parent, 1, [])
    monitor = calls.pidfd_open(pid)
    api.put_all(_reach_api(monitor), machine["requests"])
    supervisor.confine(plan)
    _follow(parent)  # A change of user has reset it.
    # A guest can make us hold a listing for each folder that it opens.
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    close_all_but([channel, monitor, *(each.fileno() for each in listeners.values())])
    privilege.filter_calls(plan["seccomp"])
    os.umask(0)
    guest = _accept(listeners[CHANNEL_PORT], monitor)
    for port in (CACHED_PORT, LIVE_PORT):
        share = ninep.Share(machine["view"], writable=port == LIVE_PORT)
        _aside(partial(_share, share, listeners[port], monitor))
    _aside(partial(_end_after, partial(_carry, channel, guest)))
    _carry(guest, channel)


def _follow(parent: int) -> None:
    calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGKILL)
    if select.select([parent], [], [], 0)[0]:
        os._exit(1)


def _furnish(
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


def _carry(source: int, sink: int) -> None:
    while data := os.read(source, 1 << 18):
        write_all(sink, data)


def _aside(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


def _end_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except BaseException as error:
        os.write(2, os.fsencode(f"{error}\n"))  # The keeper passes it on.
    finally:
        os._exit(1)
