"""The caller's handle on a fork server. There is one for each interpreter and set of preloads."""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends import host, launching, scratch
from ringfence.errors import PolicyError, SandboxError, Unavailable
from ringfence.guest import wire
from ringfence.linux import passing
from ringfence.paths import within
from ringfence.plan import system
from ringfence.plan.access import home_folder
from ringfence.plan.system import callers_python
from ringfence.platform import portable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import ForkServerSettings

START_TIME = 120  # seconds, most of which only heavy preloads need
MAX_IDLE = 4
NATIVE, LANDLOCK = "native", "landlock"


Variables = tuple[tuple[str, str], ...]


class Key(NamedTuple):
    python: str
    preload: tuple[str, ...]
    stack: int | None
    env: Variables
    uid: int
    kind: str


class ForkServer:
    """The process starts at once, imports its modules, and then waits for `configure`."""

    def __init__(self, python: str, env: Variables) -> None:
        self.users = self._pid = 0
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._output = -1
        self._watch = select.poll()
        self._watch.register(self._control, select.POLLIN)
        try:
            with theirs:
                self._output, their_output = os.pipe()
                try:
                    self._pid = _launch(python, env, theirs.fileno(), their_output)
                finally:
                    os.close(their_output)
        except BaseException:
            self.close(kill=True)
            raise

    def configure(self, key: Key) -> None:
        try:
            with contextlib.suppress(ConnectionError):  # It has died, and `_await_ready` says why.
                self._control.send(_settings(key), socket.MSG_NOSIGNAL)
            scratch.sweep()
            self.python = self._await_ready(key, self._output)
        except BaseException:
            self.close(kill=True)
            raise
        self._close_output()

    def _await_ready(self, key: Key, output: int) -> system.Interpreter:
        said = b""
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        poll.register(output, select.POLLIN)
        # Its output is read meanwhile, or a chatty preload would block on the pipe.
        while output in (ready := dict(poll.poll(START_TIME * 1000))):
            if more := os.read(output, 65536):
                said = (said + more)[-2000:]
            else:
                poll.unregister(output)
        if not ready:
            raise SandboxError(f"{key.python} did not start in {START_TIME} s; check `preload`")
        reply = b""
        with contextlib.suppress(ConnectionResetError):  # It died with its settings unread.
            reply = self._control.recv(1 << 20)
        kind, detail = marshal.loads(reply or marshal.dumps(("died", "")))
        if kind == "ready":
            return system.Interpreter(**detail)
        if kind == "preload":
            raise PolicyError(f"preload: can't import {detail}; install it for {key.python}")
        if kind == "host" and key.kind == LANDLOCK:
            raise Unavailable(
                f"backend: a process can't watch its children here ({detail}); it needs "
                "kernel.yama.ptrace_scope at 0 or 1, and a kernel with CONFIG_PROC_CHILDREN"
            )
        if kind == "host":
            raise Unavailable(f"can't make namespaces ({detail}); {host.namespace_fix()}")
        last = said.decode(errors="replace").strip().rpartition("\n")[2]
        raise PolicyError(
            f"python: {key.python} did not start ({last!r}); name Python 3.9 or later"
        )

    def _close_output(self) -> None:
        output, self._output = self._output, -1
        if output >= 0:
            os.close(output)

    @property
    def alive(self) -> bool:
        # It says nothing once it is ready, so anything to read is its end.
        with _lock:
            return self._control.fileno() >= 0 and not self._watch.poll(0)

    def fork(self, fds: list[int], supervisor: Mapping[str, object] | None = None) -> None:
        """Ask for a guest. The server first imports what the `supervisor` plan needs, if any."""
        kind = b"f" if not supervisor else b"p" if supervisor["private"] else b"s"
        passing.send_fds(self._control, kind, fds)

    def hold(self) -> None:
        with _lock:
            self.users += 1

    def drop(self) -> None:
        with _lock:
            self.users -= 1

    def close(self, kill: bool = False) -> None:
        """End it, and with it every sandbox that it made."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        self._close_output()
        pid, self._pid = self._pid, 0
        if pid:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if kill:
                    os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _settings(key: Key) -> bytes:
    settings: ForkServerSettings = {
        "caller": os.getpid(),
        "kind": key.kind,
        "privileged": key.kind == NATIVE and host.is_privileged(),
        "preload": list(key.preload),
        "stack": -1 if key.stack is None else key.stack,
    }
    return marshal.dumps({**settings}, wire.MARSHAL_VERSION)


def _launch(python: str, env: Variables, control: int, output: int) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((control, 0), (output, 1), (output, 2))]
    try:
        # Symbols are bound once, and not again in every fork.
        argv = [python, launching.script(), "guest.fork_server"]
        return portable.spawn(argv, dict(env, LD_BIND_NOW="1"), actions)
    except (FileNotFoundError, PermissionError) as error:
        raise PolicyError(f"python: can't run {python}: {error.strerror}") from None


_fork_servers: dict[Key, ForkServer] = {}
_ahead: dict[tuple[str, Variables], ForkServer] = {}
_lock = threading.Lock()
_starting = threading.Lock()


def _variables() -> dict[str, str]:
    return {**system.PYTHON, "HOME": home_folder(), "PATH": ":".join(system.PATH)}


def start_ahead() -> None:
    """Start the fork server that most policies need, so that it loads while the caller does."""
    with contextlib.suppress(OSError, PolicyError):  # `obtain` meets it too, if it matters.
        python, env = callers_python(), tuple(_variables().items())
        # The policy may name another because this one, with its .pth files, isn't to be trusted.
        if python == sys.executable or any(within(python, top) for top in system.PROGRAMS):
            _ahead[python, env] = ForkServer(python, env)


def drop_ahead() -> None:
    """End the fork server of `start_ahead`, unless a sandbox has taken it."""
    while _ahead:
        _ahead.popitem()[1].close(kill=True)


def obtain(policy: Policy, kind: str = NATIVE) -> ForkServer:
    host.require_kernel()
    env = _variables()
    if policy.preload:
        env |= system.thread_counts(policy)
    python = policy.python or callers_python()
    key = Key(python, policy.preload, policy.stack, tuple(env.items()), os.geteuid(), kind)
    with _starting:
        fork_server = _fork_servers.pop(key, None)
        if fork_server and not fork_server.alive:
            fork_server.close()
            fork_server = None
        if not fork_server:
            fork_server = _ahead.pop((python, key.env), None) or ForkServer(python, key.env)
            fork_server.configure(key)
        _fork_servers[key] = fork_server
        idle = [key for key, each in _fork_servers.items() if not each.users]
        for key in idle[:-MAX_IDLE]:
            _fork_servers.pop(key).close()
    return fork_server


@atexit.register
def _close_all() -> None:
    drop_ahead()
    while _fork_servers:
        _fork_servers.popitem()[1].close()


def _forget_in_child() -> None:
    global _lock, _starting
    _lock, _starting = threading.Lock(), threading.Lock()
    for table in (_fork_servers, _ahead):
        while table:
            table.popitem()[1]._control.close()


os.register_at_fork(after_in_child=_forget_in_child)
