"""The spawner: a warm interpreter that forks sandboxes, and never sees what they run.

It is pid 1 of a namespace that holds all of them, so that when it ends, with its caller, the
kernel ends them too. Its standard input is a socket: one message for each
sandbox, which carries that sandbox's channel.
"""

from __future__ import annotations

import _socket
import marshal
import os
import resource
import select
import site
import struct
import sys
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.guest import script, wire
from ringfence.guest.descriptors import close_from
from ringfence.guest.signals import signal
from ringfence.guest.worker import Become
from ringfence.launcher import confine
from ringfence.linux import calls, privilege

# Each of these saves a script more in import time than it adds to every fork.
COMMON = (
    "bisect collections copy datetime functools heapq itertools json math operator random re "
    "string typing"
)
MAX_DESCRIPTORS = 16


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    close_from(3)
    control = _socket.socket(fileno=os.dup(0))
    try:
        settings = marshal.loads(bytes.fromhex(sys.argv[1]))
        _match_stack(settings["stack"])
        caller = calls.pidfd_open(settings["caller"])
        _enter_namespaces(settings["privileged"])
        _warm_up(settings["preload"], control)
        control.send(marshal.dumps(("ready", _describe_python())))
    except OSError as error:
        control.send(marshal.dumps(("namespaces", str(error))))
        os._exit(1)
    script.rehearse()
    script.freeze()
    try:
        # Python's own fork hooks are needed only for what a preloaded module may have set up.
        _serve(control, caller, os.fork if settings["preload"] else _bare_fork)
    except Become as worker:
        control.detach()
        return worker.job


def _match_stack(size: int) -> None:
    """The address space and threads' stacks are laid out by the limit that holds at exec."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    size = hard if size < 0 or 0 <= hard < size else size
    if size != soft and not 0 <= size < 1 << 20:
        resource.setrlimit(resource.RLIMIT_STACK, (size, hard))
        os.execv(sys.executable, [sys.executable, *sys.argv])


def _enter_namespaces(privileged: bool) -> None:
    calls.restore_hidden_signals()
    os.chdir("/")
    os.umask(0o022)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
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


def _warm_up(preload: list[str], control: _socket.socket) -> None:
    for name in COMMON.split():
        __import__(name)
    for name in preload:
        try:
            __import__(name)
        except BaseException as error:
            control.send(marshal.dumps(("preload", f"{name}: {type(error).__name__}: {error}")))
            os._exit(1)
    sys.dont_write_bytecode = True
    del os.environ["LD_BIND_NOW"]
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    os.close(null)
    # An init gets only the signals that it handles, so this makes the guest deaf to them.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


def _describe_python() -> dict[str, Any]:
    packages = [path for path in sys.path if path]
    for name, module in list(sys.modules.items()):
        # setuptools' editable installs are import hooks, with no entry in sys.path.
        if name.startswith("__editable__"):
            for path in getattr(module, "MAPPING", {}).values():
                packages.append(path if os.path.isdir(path) else f"{path}.py")
    return {
        "executable": sys.executable,
        "prefixes": [sys.prefix, sys.base_prefix, sys.base_exec_prefix],
        "packages": packages,
        "user_site": site.ENABLE_USER_SITE and site.getusersitepackages(),
    }


def _bare_fork() -> int:
    return calls.check(calls.libc.fork(), "fork")


def _serve(control: _socket.socket, caller: int, fork: Callable[[], int]) -> NoReturn:
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    poll = select.poll()
    poll.register(control, select.POLLIN)
    poll.register(caller, select.POLLIN)
    space = _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
    while poll.poll()[-1][0] != caller:
        message, extras, _, _ = control.recvmsg(1, space)
        if not message:
            break
        fds = [fd for *_, data in extras for (fd,) in struct.iter_unpack("i", data)]
        try:
            calls.unshare(calls.CLONE_NEWPID)
            pid = fork()
        except OSError as error:
            pid = -1
            _refuse(fds, error)
        if pid == 0:
            confine.start_guest(fds, fork)
        calls.setns(own_pids, calls.CLONE_NEWPID)
        for fd in fds:
            os.close(fd)
    os._exit(0)


def _refuse(fds: list[int], error: OSError) -> None:
    try:  # noqa: SIM105
        os.write(fds[0], wire.frame(wire.FAILED, 0, str(error).encode()))
    except (OSError, IndexError):
        pass
