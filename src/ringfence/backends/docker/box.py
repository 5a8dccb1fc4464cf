"""Assembles a box for a container on the caller's own machine. All of this runs in the caller.

The engine starts the guest, which connects to the shim through a socket in the box's folder.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence

from ringfence.backends.box import Box, Meter, Transport, starting
from ringfence.backends.directories import DirectoryStorage
from ringfence.backends.docker import counters
from ringfence.backends.docker.client import Engine
from ringfence.backends.docker.container import Container
from ringfence.backends.docker.roots import Root
from ringfence.backends.replica import Replica
from ringfence.backends.wrapped import box as wrapped
from ringfence.backends.wrapped.box import Launch, Shim, ShimMeter
from ringfence.linux import proc

_CGROUP = "cgroup:"  # and the controller, in the name of one of READY's descriptors


class _ContainerShim(Shim):
    def __init__(self, launch: Launch, listener: socket.socket, container: Container) -> None:
        self._container = container
        super().__init__(launch, [listener, container.peer])

    def kill(self) -> None:
        super().kill()
        self.transport.shut_down(socket.SHUT_WR)  # The shim need not wait for a reason.

    def _reap(self) -> None:
        super()._reap()
        self._container.end()
        self._container.wait()


class _TmpfsWorkspace(DirectoryStorage):
    """With `noexec` the workspace is a tmpfs, the only mount that an engine can apply it to."""

    def __init__(self, launch: Launch, transport: Transport, index: int) -> None:
        private_layer = f"{launch.directories.run}/private"
        super().__init__(
            launch.directories, launch.cwd, private_layer=private_layer, stand_ins=launch.stand_ins
        )
        self._transport, self._index = transport, index

    def open_layer(self) -> Replica:
        workspace = self._transport.all_named("tmpfs")[self._index]
        return Replica(os.open(".", os.O_RDONLY, dir_fd=workspace), {})


def start(
    launch: Launch,
    engine: Engine,
    root: Root,
    settings: Mapping[str, object],
    socket_path: str,
    tmpfs: Sequence[str],
) -> Box:
    """`settings` is the engine's request for the container; `tmpfs` are the paths in the plan."""
    with starting(), _listen(socket_path) as listener:
        container = Container(engine, root, settings)
        with container.peer:
            shim = _ContainerShim(launch, listener, container)

    def open_meter() -> Meter:
        named = shim.transport.named.items()
        folders = {name.removeprefix(_CGROUP): fd for name, fd in named if name.startswith(_CGROUP)}
        return ShimMeter(shim, counters.read(folders))

    if launch.cwd in tmpfs:
        in_memory = _TmpfsWorkspace(launch, shim.transport, tmpfs.index(launch.cwd))
        return wrapped.assemble(shim, open_meter, in_memory)
    return wrapped.assemble(shim, open_meter, wrapped.storage_of(launch))


def _listen(path: str) -> socket.socket:
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, folder := os.open(os.path.dirname(path), os.O_PATH))
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # An address holds only about a hundred bytes.
        listener.bind(f"{proc.fd_path(folder)}/{os.path.basename(path)}")
        os.chmod(path, 0o666)  # The folders above it are closed to other users.
        listener.listen(1)
        return listener
