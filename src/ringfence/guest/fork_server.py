"""The fork server: a warm interpreter that forks sandboxes, and never sees what they run.

When it ends, with its caller, they all do: it is pid 1 of a namespace that holds them, or else it
adopts their orphans and ends them itself. Its standard input is a socket: its settings, then one
message for each sandbox, which carries that sandbox's channel.
"""

from __future__ import annotations

import _socket
import marshal
import os
import resource
import select
import struct
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.backends.gvisor import shim
from ringfence.guest import confine, tree, wire
from ringfence.guest.descriptors import close_from
from ringfence.guest.python import preload as preloading
from ringfence.guest.python import script
from ringfence.guest.signals import signal
from ringfence.guest.worker import Become
from ringfence.linux import calls, privilege

MAX_DESCRIPTORS = 16
# By message, the modules that its guest needs. Most callers need none, and each would slow a fork.
_IMPORTS = {b"s": ("serving",), b"p": ("serving", "private")}


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    close_from(3)
    control = _socket.socket(fileno=os.dup(0))
    try:
        settings = _await_settings(control)
        caller = calls.pidfd_open(settings["caller"])
        _reset()
        parent = (
            _Commons() if settings["kind"] == "landlock" else _Namespaces(settings["privileged"])
        )
        _warm_up(settings["preload"], control)
        parent.open()
        control.send(marshal.dumps(("ready", preloading.describe())))
    except OSError as error:
        control.send(marshal.dumps(("host", str(error))))
        os._exit(1)
    script.rehearse()
    script.freeze()
    try:
        # Python's own fork hooks are needed only for what a preloaded module may have set up.
        _serve(control, caller, parent, os.fork if settings["preload"] else _bare_fork)
    except Become as worker:
        control.detach()
        return worker.job


def _await_settings(control: _socket.socket) -> dict[str, Any]:
    """They come last, so that a caller can start us before it knows its policy."""
    preloading.import_common()
    # They stay in the socket until no exec can follow.
    if not (message := control.recv(1 << 18, _socket.MSG_PEEK)):
        os._exit(0)
    settings: dict[str, Any] = marshal.loads(message)
    preloading.match_stack(settings["stack"])
    control.recv(1)
    return settings


def _reset() -> None:
    calls.restore_hidden_signals()
    os.chdir("/")
    os.umask(0o022)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))


class _Namespaces:
    """Where `native` guests are born, each as pid 1."""

    wakeups = -1

    def __init__(self, privileged: bool) -> None:
        if not privileged:
            proc = os.open("/proc/self", os.O_PATH)
            privilege.enter_user_namespace((os.geteuid(), os.getegid()), proc)
            os.close(proc)
        calls.unshare(calls.CLONE_NEWPID)
        if pid := os.fork():
            # The caller's child stays behind only to be waited for.
            os.closerange(0, 5)
            os.waitpid(pid, 0)
            os._exit(0)
        calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGKILL)

    def open(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)

    def bear(self, fds: list[int], fork: Callable[[], int]) -> None:
        pid = -1
        try:
            calls.unshare(calls.CLONE_NEWPID)
            pid = fork()
        finally:
            if pid:
                calls.setns(self._own_pids, calls.CLONE_NEWPID)
        if not pid:
            confine.start_guest(fds, fork, shim.start)

    def tend(self) -> None:
        pass


class _Commons:
    """Where `landlock` guests are born, among the host's processes."""

    def __init__(self) -> None:
        from ringfence.guest import confine_landlock

        self._enclose = confine_landlock
        self._guests: set[int] = set()
        calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
        confine_landlock.check_host()

    def open(self) -> None:
        self.wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def bear(self, fds: list[int], fork: Callable[[], int]) -> None:
        if not (pid := fork()):
            self._enclose.start_guest(fds, fork)
        self._guests.add(pid)

    def tend(self) -> None:
        os.read(self.wakeups, 4096)
        self._enclose.end_strays(self._guests)


def _warm_up(preload: list[str], control: _socket.socket) -> None:
    if problem := preloading.import_modules(preload):
        control.send(marshal.dumps(("preload", problem)))
        os._exit(1)
    del os.environ["LD_BIND_NOW"]
    preloading.silence()
    # An init gets only the signals that it handles, so this makes the guest deaf to them.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _bare_fork() -> int:
    return calls.check(calls.libc.fork(), "fork")


def _serve(
    control: _socket.socket, caller: int, parent: _Namespaces | _Commons, fork: Callable[[], int]
) -> NoReturn:
    poll = select.poll()
    for fd in (control.fileno(), caller, parent.wakeups):
        if fd >= 0:
            poll.register(fd, select.POLLIN)
    space = _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
    while caller not in (ready := dict(poll.poll())):
        if parent.wakeups in ready:
            parent.tend()
            continue
        message, extras, _, _ = control.recvmsg(1, space)
        if not message:
            break
        fds = [fd for *_, data in extras for (fd,) in struct.iter_unpack("i", data)]
        try:
            for name in _IMPORTS.get(message, ()):
                script.import_late(f"ringfence.guest.supervisor.{name}")
            parent.bear(fds, fork)
        except OSError as error:
            _refuse(fds, error)
        for fd in fds:
            os.close(fd)
    tree.end_all()
    os._exit(0)


def _refuse(fds: list[int], error: OSError) -> None:
    try:  # noqa: SIM105
        os.write(fds[0], wire.frame(wire.FAILED, 0, str(error).encode()))
    except (OSError, IndexError):
        pass
