"""The guest of `basic`, `none` and `seatbelt`: a plain subprocess, whose channel is standard input.

Its arguments are `serve` and the path of a plan, or `describe` and the modules to preload. With
`describe` it only prints where this interpreter's files are, for `backends.interpreter`.
"""

from __future__ import annotations

import _socket
import marshal
import os
import resource
import select
import sys
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.guest import tree, wire
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import close_from, open_own_io
from ringfence.guest.python import preload as preloading
from ringfence.guest.python import script
from ringfence.guest.signals import signal
from ringfence.guest.worker import Become, Setup
from ringfence.linux import passing
from ringfence.platform import KEEPS_SOCKETS_IN_FLIGHT, highest_file_limit

if TYPE_CHECKING:
    from ringfence.plan.spec import DirectSpec

_BACKLOG = 256


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    if sys.argv[2] == "describe":
        _describe(sys.argv[3:])
    close_from(3)
    with open(sys.argv[3], "rb") as file:
        plan: DirectSpec = marshal.load(file)
    if plan["stack"] is not None:
        preloading.match_stack(plan["stack"])
    # The host hears of our end when the last copy of standard output is closed.
    channel, _ = os.dup(0), os.dup(1)
    preloading.silence()
    try:
        _reset_inherited_state()
        if sys.platform == "linux":
            _fork_under_watcher(plan, channel)
        elif sys.platform == "darwin":
            from ringfence.platform import darwin_processes

            darwin_processes.family().mark = plan["mark"]
            tree.table = darwin_processes
        _serve(plan, channel)
    except Become as worker:
        return worker.job
    except BaseException as error:
        try:
            os.write(channel, wire.frame(wire.FAILED, 0, os.fsencode(f"{error}")))
        finally:
            os._exit(1)


def _describe(preload: list[str]) -> NoReturn:
    answer = os.dup(1)
    preloading.silence()
    problem = preloading.import_modules(preload)
    with open(answer, "wb") as file:
        # A start-up hook may have printed something, so the answer is a line of its own.
        data = marshal.dumps((problem, preloading.describe()), wire.MARSHAL_VERSION)
        file.write(b"\n" + data.hex().encode())
    os._exit(0)


def _reset_inherited_state() -> None:
    os.chdir("/")
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in range(1, 32):
        if number not in (signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest_file_limit(hard), hard))


def _fork_under_watcher(plan: DirectSpec, channel: int) -> None:
    """Return in a child. The parent ends every process, even if a job kills or stops the guest."""
    from ringfence.linux import calls

    if plan["no_new_privileges"]:
        calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
    guest_is_gone, held = os.pipe()
    if not os.fork():
        os.close(guest_is_gone)
        calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
        return
    os.close(held)
    ends = select.poll()
    for fd in (channel, guest_is_gone):
        ends.register(fd, 0)  # A hang-up is reported whatever is asked for.
    ends.poll()
    tree.end_all()
    os._exit(0)


def _serve(plan: DirectSpec, channel: int) -> NoReturn:
    if problem := preloading.import_modules(plan["preload"]):
        raise ImportError(f"can't preload {problem}")
    setup = Setup(
        env=plan["env"],
        cwd=plan["cwd"],
        scripts=plan["scripts"],
        workspace=os.open(plan["cwd"], os.O_RDONLY),
        io=open_own_io(),
        cgroups=[],
        rlimits=plan["rlimits"],
        restrict=lambda outbox: None,
        observer=None,
        allow_only=None,
        fork=os.fork,
    )
    script.freeze()
    _announce(channel, [_listen(plan["tools"])] if plan["tools"] else [])
    Agent(setup, channel, plan["expected"]).serve()


def _listen(path: str) -> int:
    """From within its folder, since an address holds only about a hundred bytes."""
    listener = _socket.socket(_socket.AF_UNIX)
    os.chdir(os.path.dirname(path))
    listener.bind(os.path.basename(path))
    os.chdir("/")
    listener.listen(_BACKLOG)
    return listener.detach()


def _announce(channel: int, tools: list[int]) -> None:
    passing.send_fds(channel, wire.frame(wire.READY, 0, b"%d" % os.getpid()), tools)
    if KEEPS_SOCKETS_IN_FLIGHT:
        for fd in tools:
            os.close(fd)
