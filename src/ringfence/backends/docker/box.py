"""The caller's side of one container on its own machine."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import TYPE_CHECKING, Any

from ringfence.backends.docker import counters
from ringfence.backends.docker.container import Container
from ringfence.backends.docker.guest import DOOR
from ringfence.backends.docker.mounts import kit
from ringfence.backends.replica import Replica
from ringfence.backends.wrapped.box import WrappedBox

if TYPE_CHECKING:
    from ringfence.backends.docker.local import LocalBlueprint


class LocalBox(WrappedBox):
    blueprint: LocalBlueprint
    _container: Container | None = None

    def _launch(self, plan: dict[str, Any], channel: int, others: list[int]) -> int:
        self._in_memory: list[str] = plan["tmpfs"]
        blueprint = self.blueprint
        with _listen(kit(self.directories) + DOOR) as door:
            self._container = Container(blueprint.engine, blueprint.root, plan.pop("container"))
            with self._container.peer as news:
                return super()._launch(plan, channel, [door.detach(), news.detach()])

    def adopt(self, names: list[str], fds: list[int]) -> None:
        named = zip(names, fds, strict=False)
        self._group = counters.read({name[7:]: fd for name, fd in named if name[:7] == "cgroup:"})
        super().adopt(names, fds)

    def open_layer(self) -> int | Replica | None:
        if self.cwd in self._in_memory:
            workspace = self._tmpfs[self._in_memory.index(self.cwd)]
            return Replica(os.open(".", os.O_RDONLY, dir_fd=workspace), {})
        return super().open_layer()

    def kill(self) -> None:
        super().kill()
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_WR)  # The shim need not wait for a reason.

    def _reap(self) -> None:
        super()._reap()
        if self._container:
            self._container.end()
            self._container.wait()


def _listen(path: str) -> socket.socket:
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, folder := os.open(os.path.dirname(path), os.O_PATH))
        door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # An address holds only about a hundred bytes.
        door.bind(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
        os.chmod(path, 0o666)  # The folders above it are closed to other users.
        door.listen(1)
        return door
