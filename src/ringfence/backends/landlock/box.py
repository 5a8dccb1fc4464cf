"""The caller's side of one `landlock` sandbox."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import signal
import socket
from typing import Any, NamedTuple

from ringfence.backends import scratch
from ringfence.backends.base import Sample
from ringfence.backends.direct import Wall
from ringfence.backends.grounds import Grounds
from ringfence.backends.landlock import host
from ringfence.backends.landlock.zones import Zones
from ringfence.backends.meter import Limits, Meter
from ringfence.backends.native.box import EXIT_TIME, MeteredBox, close_all
from ringfence.backends.native.host import Identity
from ringfence.backends.replica import Replica
from ringfence.backends.spawner import Spawner
from ringfence.backends.wiring import EXPLICIT_PORT
from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.linux import calls
from ringfence.linux.cgroup import Cgroups


class Source(NamedTuple):
    """What the boxes of one blueprint are started from."""

    wall: Wall
    spawner: Spawner
    zones: Zones
    user: Identity
    groups: Cgroups
    limits: Limits
    plan: dict[str, Any]
    written: list[str]


class LandlockBox(MeteredBox):
    interval = 0.01

    def __init__(self, source: Source, expected: str, beside: LandlockBox | None = None) -> None:
        self._source = source
        self._fds: list[int] = []  # the guest's pidfd first
        self.listeners = []
        self.polices_memory = "memory" not in source.limits.by_cgroup
        try:
            with contextlib.ExitStack() as undo:
                self._start(undo, expected, beside)
                undo.pop_all()
        except OSError as error:
            raise SandboxError(f"could not start a sandbox: {error}") from None
        source.spawner.hold()

    def _start(
        self, undo: contextlib.ExitStack[bool | None], expected: str, beside: LandlockBox | None
    ) -> None:
        source, wall, limits = self._source, self._source.wall, self._source.limits
        other = source.user.switch
        if beside and beside._source.user.switch and not other:
            other = beside._source.user.switch  # Its files are that user's.
        elif beside and not beside._source.user.switch:
            other = None
        parent = host.shared_parent() if other else scratch.parent()
        shared = beside.grounds if beside else None
        self.grounds: Grounds = Grounds(wall.policy, wall.access, parent, shared, owner=other)
        undo.callback(self.grounds.remove)
        self.cwd = self.grounds.cwd
        self._group = source.groups.create(
            memory=limits.memory,
            # A limit that is never reached, so that tasks are counted.
            processes=limits.processes or 1 << 22,
            cpus=limits.cpus,
        )
        undo.callback(self._group.remove)
        self.channel, theirs = socket.socketpair()
        undo.callback(self.channel.close)
        with theirs, open(calls.memfd_create("plan"), "wb", buffering=0) as plan:
            marshal.dump(self._plan(expected, other), plan, wire.MARSHAL_VERSION)
            entries = self._group.open_entries()
            try:
                source.spawner.fork([theirs.fileno(), plan.fileno(), *entries])
            finally:
                close_all(entries)

    def _plan(self, expected: str, other: tuple[int, int] | None) -> dict[str, Any]:
        source, wall, grounds = self._source, self._source.wall, self.grounds
        env = grounds.variables(source.user.name, wall.interpreter, wall.network, wall.needs.tools)
        if wall.network.mode == "proxy":
            env["RINGFENCE_PROXY"] = f"127.0.0.1:{EXPLICIT_PORT}"
        os.mkdir(listings := f"{grounds.root}/listings")
        if other:
            os.chmod(grounds.root, 0o700)
            for path in (listings, grounds.root):
                os.chown(path, *other)
        return {
            **source.plan,
            **source.zones.for_box(grounds),
            "host_user": other,
            "listings": os.fsencode(listings),
            "env": env,
            "cwd": grounds.cwd,
            "scripts": grounds.run,
            "tools": grounds.tools if wall.needs.tools else "",
            "expected": expected,
        }

    def adopt(self, names: list[str], fds: list[int]) -> None:
        source = self._source
        self._fds = fds
        if len(fds) < len(names):
            raise SandboxError("out of file descriptors; raise `ulimit -n`")
        named = dict(zip(names, fds, strict=True))
        self.listeners = [fd for name, fd in zip(names, fds, strict=True) if name == "network"]
        self.tools, self._tally = named.get("tools"), named["tally"]
        gauge = self.grounds.gauge(source.written) if source.limits.disk else None
        fds.append(proc := os.open("/proc", os.O_RDONLY))
        self._meter = Meter(source.limits, self._group, proc, None, gauge, int(names[0]))

    def sample(self) -> Sample:
        sample = super().sample()
        if sample.refused_tasks is None:
            refused = int.from_bytes(os.pread(self._tally, 8, 0), "little")
            return sample._replace(refused_tasks=refused)
        return sample

    def open_layer(self) -> Replica | None:
        return self.grounds.open_layer()

    def kill(self) -> None:
        """The guest, which no job can signal, ends them all when its channel closes."""
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR if self._fds else socket.SHUT_WR)

    @property
    def exit_fd(self) -> int | None:
        return self._fds[0] if self._fds else None

    def release(self) -> None:
        self.kill()
        self._meter = None
        end = select.poll()
        # A hang-up is reported whatever is asked for.
        end.register(*((self._fds[0], select.POLLIN) if self._fds else (self.channel.fileno(), 0)))
        if not end.poll(1000 if self._fds else EXIT_TIME * 1000) and self._fds:
            with contextlib.suppress(OSError):  # The spawner then ends what it leaves.
                calls.pidfd_send_signal(self._fds[0], signal.SIGKILL)
            end.poll(EXIT_TIME * 1000)
        self._group.remove()
        self.forget()
        self._source.spawner.drop()
        self.grounds.remove()

    def forget(self) -> None:
        self.channel.close()
        close_all(self._fds)
