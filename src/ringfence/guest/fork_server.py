"""The fork server: a warm interpreter that forks guests, and never sees what they run.

Its standard input is a socket. The first message holds its settings, and each later one asks for
a guest and carries that guest's descriptors.

It ends with its caller, and every sandbox ends with it. For `native` it is pid 1 of a namespace
that holds them all. For `landlock` it adopts their orphans and kills them itself.
"""

from __future__ import annotations

import _socket
import marshal
import os
import resource
import select
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.guest import native_guest, tree, wire
from ringfence.guest.descriptors import close_from
from ringfence.guest.python import preload as preloading
from ringfence.guest.python import script
from ringfence.guest.signals import signal
from ringfence.guest.worker import Become
from ringfence.linux import calls, passing, privilege

if TYPE_CHECKING:
    from ringfence.plan.spec import ForkServerSettings

MAX_DESCRIPTORS = 16
# By request, the supervisor's modules to import first. Most need none, and each would slow a fork.
_IMPORTS = {b"s": ("serving",), b"p": ("serving", "private")}

# ctypes looks a function up at its first use, which would otherwise be in every guest and job.
_LIBC_FUNCTIONS = (
    "bind capget capset connect fork getsockname mount prctl process_vm_readv sethostname "
    "setsockopt socket umount2"
)


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    close_from(3)
    control = _socket.socket(fileno=os.dup(0))
    try:
        settings = _await_settings(control)
        caller = calls.pidfd_open(settings["caller"])
        _reset()
        parent = (
            _LandlockParent()
            if settings["kind"] == "landlock"
            else _NativeParent(settings["privileged"])
        )
        _warm_up(settings["preload"], control)
        parent.watch_children()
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


def _await_settings(control: _socket.socket) -> ForkServerSettings:
    """Imports come first, so that a caller can start the server before it knows its policy."""
    preloading.import_common()
    # `match_stack` may exec this program again, so the settings stay in the socket until then.
    if not (message := control.recv(1 << 18, _socket.MSG_PEEK)):
        os._exit(0)
    settings: ForkServerSettings = marshal.loads(message)
    preloading.match_stack(settings["stack"])
    control.recv(1)
    return settings


def _reset() -> None:
    calls.restore_hidden_signals()
    os.chdir("/")
    os.umask(0o022)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))


class _NativeParent:
    """Forks `native` guests, each as pid 1 of a new pid namespace. The kernel reaps them."""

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

    def watch_children(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)

    def fork_guest(self, fds: list[int], fork: Callable[[], int]) -> None:
        pid = -1
        try:
            calls.unshare(calls.CLONE_NEWPID)
            pid = fork()
        finally:
            if pid:
                calls.setns(self._own_pids, calls.CLONE_NEWPID)
        if not pid:
            native_guest.start(fds, fork)

    def reap(self) -> None:
        pass


class _LandlockParent:
    """Forks `landlock` guests, in the host's pid namespace, and is their subreaper."""

    def __init__(self) -> None:
        from ringfence.guest import landlock_guest

        self._landlock_guest = landlock_guest
        self._guests: set[int] = set()
        calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
        landlock_guest.check_host()

    def watch_children(self) -> None:
        self.wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def fork_guest(self, fds: list[int], fork: Callable[[], int]) -> None:
        if not (pid := fork()):
            self._landlock_guest.start(fds, fork)
        self._guests.add(pid)

    def reap(self) -> None:
        os.read(self.wakeups, 4096)
        self._landlock_guest.end_orphans(self._guests)


def _warm_up(preload: list[str], control: _socket.socket) -> None:
    if problem := preloading.import_modules(preload):
        control.send(marshal.dumps(("preload", problem)))
        os._exit(1)
    del os.environ["LD_BIND_NOW"]
    preloading.silence()
    for name in _LIBC_FUNCTIONS.split():
        getattr(calls.libc, name)
    # Pid 1 gets only the signals that it handles, so after this no job can interrupt the guest.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _bare_fork() -> int:
    return calls.check(calls.libc.fork(), "fork")


def _serve(
    control: _socket.socket,
    caller: int,
    parent: _NativeParent | _LandlockParent,
    fork: Callable[[], int],
) -> NoReturn:
    poll = select.poll()
    for fd in (control.fileno(), caller, parent.wakeups):
        if fd >= 0:
            poll.register(fd, select.POLLIN)
    while caller not in (ready := dict(poll.poll())):
        if parent.wakeups in ready:
            parent.reap()
            continue
        message, fds, _ = passing.receive_fds(control, 1, MAX_DESCRIPTORS)
        if not message:
            break
        try:
            for name in _IMPORTS.get(message, ()):
                script.import_late(f"ringfence.guest.supervisor.{name}")
            parent.fork_guest(fds, fork)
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
