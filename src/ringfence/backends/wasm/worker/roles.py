"""The main functions of wasm's processes: a worker, and the fork server of workers.

Each exits when its channel closes.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from typing import NoReturn

from ringfence.guest import wire
from ringfence.linux import passing
from ringfence.platform import HAS_CAPABILITIES, processes


def main() -> NoReturn:
    packages, role, folder, number = sys.argv[2:]
    sys.path += packages.split(os.pathsep)
    channel = processes.inherited_channel(number)
    channel.set_inheritable(False)
    try:
        if HAS_CAPABILITIES:
            from ringfence.linux import privilege

            privilege.drop_cap_fsetid()  # Before any thread, since each has its own.
        from ringfence.backends.wasm.runtime.engine import Engine
        from ringfence.backends.wasm.worker import serving

        engine = Engine(folder)
        if role.endswith("+python"):
            engine.load_python()
    except Exception as error:
        channel.sendall(wire.frame(wire.FAILED, 0, str(error).encode(errors="replace")))
        os._exit(1)
    gc.freeze()
    if role.startswith("template"):
        channel = _fork_on_demand(channel)
    serving.Worker(channel, engine).serve()


def _fork_on_demand(channel: socket.socket) -> socket.socket:
    """Returns in each child, with that worker's channel."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel.sendall(wire.frame(wire.READY, os.getpid()))
    with contextlib.suppress(ConnectionError):
        while (message := passing.receive_fds(channel, 1, 1))[0]:
            for fd in message[1]:
                with contextlib.suppress(OSError):  # The caller sees the channel close.
                    if os.fork() == 0:
                        channel.close()
                        return socket.socket(fileno=fd)
                os.close(fd)
    os._exit(0)
