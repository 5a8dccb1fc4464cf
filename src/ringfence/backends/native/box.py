"""The caller's side of one `native` sandbox."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from ringfence.backends import scratch
from ringfence.backends.box import EXIT_TIME, MeteredBox, close_all, require_count, starting
from ringfence.backends.fork_server import ForkServer
from ringfence.backends.meter import DiskUsage, Limits, Meter
from ringfence.backends.scratch import MountPoints
from ringfence.guest import wire
from ringfence.linux import calls, proc
from ringfence.linux.cgroup_host import Cgroups
from ringfence.linux.mounts import Mount

_STAND_INS = ("home", "tmp", "shm")


class Source:
    """What the boxes of one blueprint are started from, with the template that the first built."""

    def __init__(
        self,
        fork_server: ForkServer,
        plan: dict[str, Any],
        groups: Cgroups,
        limits: Limits,
        disk: str | None,
        written: list[str],
    ) -> None:
        self.fork_server = fork_server
        self.groups = groups
        self.limits = limits
        self.disk = disk
        self.written = written
        self.own_folders: dict[str, str] = plan.pop("own folders")
        self.fresh = [Mount(*step) for step in plan["mounts"]]
        self.layer: str = plan["layer"]
        self.git_layer: str = plan.pop("git layer", "")
        self.lends: bool = plan["lends"]
        self._plan = plan
        self._fds: list[int] = []  # the plan as a file, then the template
        self._retained = False
        self._guard = threading.Lock()

    def retain(self) -> None:
        self._retained = True
        self.fork_server.hold()

    def retire(self) -> None:
        self.fork_server.drop()
        with self._guard:
            self._retained = False
            close_all(self._fds)

    def request(self, channel: int, cgroups: list[int], lent: list[int]) -> None:
        with self._guard:
            if not self._fds:
                # As a file, the plan passes through the fork server without being read by it.
                self._fds.append(calls.memfd_create("plan"))
                plan = {**self._plan, "cgroups": len(cgroups)}
                with open(self._fds[0], "wb", closefd=False) as file:
                    marshal.dump(plan, file, wire.MARSHAL_VERSION)
            try:
                fds = [channel, self._fds[0], *cgroups, *lent, *self._fds[1:]]
                self.fork_server.fork(fds, self._plan["supervisor"])
            finally:
                if not self._retained:
                    close_all(self._fds)

    def offer_template(self, template: int) -> None:
        with self._guard:
            if len(self._fds) == 1:
                self._fds.append(template)
            else:
                os.close(template)


class NativeBox(MeteredBox):
    def __init__(self, source: Source, expected: str, beside: NativeBox | None = None) -> None:
        self._beside = beside
        self._mount_points: MountPoints | None = None
        self._named: dict[str, int] = {}
        self._source = source
        self._fds: list[int] = []  # the guest's pidfd first
        self.listeners = []
        self._folder: str | None = None
        limits = source.limits
        self.polices_memory = "memory" not in limits.by_cgroup
        self.interval = 0.01 if self.polices_memory or source.disk or source.written else 0.02
        with starting() as undo:
            self._start(undo, expected)
        source.fork_server.hold()

    def _start(self, undo: contextlib.ExitStack[bool | None], expected: str) -> None:
        source = self._source
        self._group = source.limits.make_group(source.groups)
        undo.callback(self._group.remove)
        place = "scratch"
        if source.disk:
            name = scratch.make(source.disk)
            place, self._folder = f"disk/{name}", f"{source.disk}/{name}"
            undo.callback(scratch.discard, self._folder)
        borrowed, lent = {}, []
        if beside := self._beside:
            borrowed = {
                t: n for t, n in beside._source.own_folders.items() if t in source.own_folders
            }
            lent = [beside._named["mounts"], beside._named["scratch"]]
            self._mount_points = MountPoints(lent[1], borrowed, source.fresh)
            undo.callback(self._mount_points.erase)
        self.channel, theirs = socket.socketpair()
        undo.callback(self.channel.close)
        with theirs:
            self.channel.send(marshal.dumps((place, expected, borrowed), wire.MARSHAL_VERSION))
            entries = self._group.open_entries()
            try:
                source.request(theirs.fileno(), entries, lent)
            finally:
                close_all(entries)

    def adopt(self, names: list[str], fds: list[int]) -> None:
        source, beside = self._source, self._beside
        self._fds = fds
        self._named = named = dict(zip(names, fds, strict=False))
        require_count(fds, len(names))
        self.listeners = [fd for name, fd in zip(names, fds, strict=True) if name == "network"]
        self.tools = named.get("tools")
        if "template" in named:
            fds.remove(named["template"])
            source.offer_template(named.pop("template"))
        folders = [box._folder for box in (self, beside) if box and box._folder]
        on_disk = source.limits.disk and (folders or source.written)
        gauge = DiskUsage(source.written, folders) if on_disk else None
        tmpfs = None if self._folder else named["scratch"]
        if beside and not beside._folder:
            fds.append(tmpfs := os.dup(beside._named["scratch"]))
        self._meter = Meter(source.limits, self._group, named["proc"], tmpfs, gauge)

    def activity_check(self, tasks: int) -> Callable[[], bool] | None:
        taken = proc.take(self._fds[0], tasks) if self._fds else None
        return taken.has_moved if taken else None

    def open_layer(self) -> int | None:
        return self._open_upper(self._source.layer)

    def open_git_layer(self) -> int | None:
        return self._open_upper(self._source.git_layer)

    def open_private_layer(self) -> int | None:
        return self._open_upper("run/private") if self._fds else None

    def _open_upper(self, name: str) -> int | None:
        if not name:
            return None
        found = calls.locate(self._named["scratch"], name)
        try:
            return os.open(".", os.O_RDONLY, dir_fd=found)
        finally:
            os.close(found)

    def open_scratch(self) -> dict[str, int]:
        top = (self._beside or self)._named["scratch"]
        folders = self._source.own_folders.items()
        return scratch.open_each({path: name for path, name in folders if name in _STAND_INS}, top)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            if self._fds:
                calls.pidfd_send_signal(self._fds[0], signal.SIGKILL)
            else:
                self.channel.shutdown(socket.SHUT_WR)  # One that is still starting then leaves.
        if self._mount_points:
            self._mount_points.erase()

    @property
    def exit_fd(self) -> int | None:
        return self._fds[0] if self._fds else None

    @property
    def slow_to_release(self) -> bool:
        return self._folder is not None or not self._fds

    def release(self) -> None:
        self.kill()
        self._meter = None
        end = select.poll()
        # A hang-up is reported whatever is asked for.
        end.register(*((self._fds[0], select.POLLIN) if self._fds else (self.channel.fileno(), 0)))
        end.poll(EXIT_TIME * 1000)
        self._group.remove()
        self.forget()
        self._source.fork_server.drop()
        if self._folder:
            scratch.discard(self._folder)

    def forget(self) -> None:
        self.channel.close()
        close_all(self._fds)
