"""Starts the proxy process and hands sandboxes over to it. This runs in the caller."""

import atexit
import contextlib
import marshal
import os
import select
import socket
import sys
import threading
from typing import BinaryIO

import ringfence
from ringfence import imports
from ringfence.linux import calls, passing
from ringfence.network.messages import ProxySettings
from ringfence.platform import HAS_MEMFD, packets, pipes, portable

_BOOT = "import sys; sys.path.append({!r}); from ringfence.network.proxy import main; main()"
_PASSED = ("HOME", "LD_LIBRARY_PATH", "RES_OPTIONS", "LOCALDOMAIN")

_control: socket.socket | None = None
_pid = _generation = 0
_guard = threading.Lock()


def ensure() -> socket.socket:
    """Start the proxy unless it is running, and return its socket, which queues until it is up."""
    global _control, _pid, _generation
    with _guard:
        if _control:
            watch = select.poll()
            watch.register(_control, select.POLLIN)
            if not watch.poll(0):
                return _control
            _stop()
        ours, theirs = socket.socketpair()
        with theirs:
            boot = _BOOT.format(os.path.dirname(os.path.dirname(ringfence.__file__)))
            env = {name: os.environ[name] for name in _PASSED if name in os.environ}
            env["PYTHONPATH"] = imports.trusted_variable()
            actions = [
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ]
            argv = [sys.executable, "-P", "-c", boot, str(os.getpid())]
            _pid = portable.spawn(argv, env, actions)
        _control, _generation = ours, _generation + 1
        return ours


def hand_over(listeners: list[int], settings: ProxySettings) -> socket.socket:
    """Have the proxy serve a sandbox, until the socket that this returns is closed."""
    control = ensure()
    ours, theirs = packets.pair()
    with theirs, _readable(marshal.dumps((dict(settings), _generation))) as file:
        fds = [theirs.fileno(), file.fileno(), *listeners]
        try:
            passing.send_fds(control, b"s", fds)
        except OSError:
            ours.close()
            raise
    return ours


def _readable(data: bytes) -> BinaryIO:
    """A file to read `data` from. The data holds secrets, so it is never on disk."""
    if not HAS_MEMFD:
        return pipes.holding(data, "ringfence-settings")
    file = open(calls.memfd_create("settings"), "w+b")  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


@atexit.register
def _stop() -> None:
    global _control
    if _control:
        _control.close()
        _control = None
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if os.waitpid(_pid, os.WNOHANG)[0] == 0:
                os.kill(_pid, 9)
                os.waitpid(_pid, 0)


def _forget_in_child() -> None:
    global _control, _guard
    if _control:
        _control.close()
    _control, _guard = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
