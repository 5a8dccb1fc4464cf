"""The proxy's process. One serves all of a caller's sandboxes, and ends with that caller.

Standard input is a socket. Each message on it brings one sandbox: its control socket, a file with
its settings, and its listeners.
"""

import asyncio
import marshal
import os
import resource
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from ringfence.guest.descriptors import close_from
from ringfence.linux import calls
from ringfence.network import packets
from ringfence.network.gateway import Gateway

_LOOKUP_THREADS = 64
_MAX_DESCRIPTORS = 253  # in one message, by the kernel
_MAC_OPEN_MAX = 10240  # Its hard limit may be one that can't be had.


def main() -> None:
    close_from(3)
    os.chdir("/")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if sys.platform == "darwin":
        files = min(files, _MAC_OPEN_MAX)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It holds secrets.
    asyncio.run(_serve(socket.socket(fileno=0), caller=int(sys.argv[1])))


async def _serve(control: socket.socket, caller: int) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_LOOKUP_THREADS))
    loop.add_reader(control, _adopt, control)
    if sys.platform == "linux":
        loop.add_reader(calls.pidfd_open(caller), os._exit, 0)
        await loop.create_future()
    while os.getppid() == caller:
        await asyncio.sleep(1)
    os._exit(0)


def _adopt(control: socket.socket) -> None:
    message, fds, flags, _ = socket.recv_fds(control, 1, _MAX_DESCRIPTORS)
    if not message:
        os._exit(0)
    if flags & socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        return
    with open(fds[1], "rb") as file:
        settings = marshal.load(file)
    Gateway(packets.adopt(fds[0]), [socket.socket(fileno=fd) for fd in fds[2:]], settings)
