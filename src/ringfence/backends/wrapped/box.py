"""The caller's side of one wrapped sandbox."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import socket
from typing import TYPE_CHECKING, Any

from ringfence.backends import scratch
from ringfence.backends.base import Sample
from ringfence.backends.box import (
    EXIT_TIME,
    MeteredBox,
    close_all,
    has_ended,
    require_count,
    starting,
)
from ringfence.backends.directories import Directories
from ringfence.backends.meter import Meter
from ringfence.backends.replica import Replica
from ringfence.guest import wire
from ringfence.linux import calls, passing
from ringfence.platform import portable

if TYPE_CHECKING:
    from ringfence.backends.scratch import MountPoints
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint


class WrappedBox(MeteredBox):
    interval = 0.01

    def __init__(
        self, blueprint: WrappedBlueprint, expected: str, beside: WrappedBox | None
    ) -> None:
        self.blueprint = blueprint
        self.listeners = []
        self.polices_memory = "memory" not in blueprint.limits.by_cgroup
        self._fds: list[int] = []  # the pidfd of the sandbox's first process, then the rest
        self._shim: list[int] = []  # its pidfd
        self._tmpfs: list[int] = []
        self._mount_points: MountPoints | None = None
        with starting() as undo:
            self._start(undo, expected, beside)

    def _start(
        self, undo: contextlib.ExitStack[bool | None], expected: str, beside: WrappedBox | None
    ) -> None:
        blueprint = self.blueprint
        self.directories: Directories = blueprint.lay_directories(
            beside.directories if beside else None
        )
        undo.callback(self.directories.remove)
        if beside and (mount_points := blueprint.mount_points(beside)):
            self._mount_points = mount_points
            undo.callback(mount_points.erase)
        plan = blueprint.plan(self.directories, expected, beside)
        self.cwd = plan["cwd"]
        self._group = blueprint.limits.make_group(blueprint.groups)
        undo.callback(self._group.remove)
        self.channel, theirs = socket.socketpair()
        undo.callback(self.channel.close)
        with theirs:
            self._pid = self._launch(plan, theirs.fileno(), self._group.open_entries())
        undo.callback(self._reap)
        self._shim.append(calls.pidfd_open(self._pid))

    def _launch(self, plan: dict[str, Any], channel: int, others: list[int]) -> int:
        """Start the shim, which gets `others` after the plan. They are closed here."""
        with contextlib.ExitStack() as stack:
            stack.callback(close_all, others)
            stack.callback(close_all, fds := [calls.pidfd_open(os.getpid())])
            fds.append(calls.memfd_create("plan"))
            with open(fds[1], "wb", closefd=False) as file:
                marshal.dump(plan, file, wire.MARSHAL_VERSION)
            line, theirs = (stack.enter_context(contextlib.closing(end)) for end in passing.pair())
            passing.send(line, "", [fds[0], channel, fds[1], *others])
            argv = self.blueprint.shim_command()
            silent = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *silent]
            return portable.spawn(argv, {"LANG": plan["boot_env"]["LANG"]}, actions)

    def adopt(self, names: list[str], fds: list[int]) -> None:
        self._fds = fds
        require_count(fds, len(names))
        named = list(zip(names, fds, strict=True))
        self.listeners = [fd for name, fd in named if name == "network"]
        self.tools = dict(named).get("tools")
        self._tmpfs = [fd for name, fd in named if name == "tmpfs"]
        limits, guest_pid = self.blueprint.limits, int(names[1].removeprefix("proc:"))
        gauge = (
            self.directories.gauge(list(self.blueprint.written_folders)) if limits.disk else None
        )
        tmpfs = next(iter(self._tmpfs), None)
        self._meter = Meter(limits, self._group, fds[1], tmpfs, gauge, guest_pid)

    def sample(self) -> Sample:
        if self._shim and has_ended(self._shim[0], 0):
            self.kill()  # Nothing would end it now, if we were killed.
        sample = super().sample()
        if self._meter is None or len(self._tmpfs) < 2:
            return sample
        others = map(os.fstatvfs, self._tmpfs[1:])
        used = sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in others)
        return sample._replace(disk=sample.disk + used)

    def open_layer(self) -> int | Replica | None:
        return self.directories.open_layer()

    def open_git_layer(self) -> Replica | None:
        return self.directories.open_git_layer()

    def open_private_layer(self) -> int | None:
        fd = calls.locate(calls.AT_FDCWD, f"{self.directories.run}/private")
        try:
            return os.open(".", os.O_RDONLY, dir_fd=fd)
        finally:
            os.close(fd)

    def open_scratch(self) -> dict[str, int]:
        return scratch.open_each(self.blueprint.stand_ins(self.directories))

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            if self._fds:
                calls.pidfd_send_signal(self._fds[0], signal.SIGKILL)
            else:
                self.channel.shutdown(socket.SHUT_WR)  # One that is still starting then leaves.
        if self._mount_points and self._fds:
            self._mount_points.erase()

    @property
    def exit_fd(self) -> int | None:
        return next(iter(self._shim), None)

    def release(self) -> None:
        self.kill()
        self._meter = None
        for process in (*self._fds[:1], *self._shim):
            has_ended(process, EXIT_TIME)
        self._reap()
        self._group.remove()
        if self._mount_points:
            self._mount_points.erase()
        self.forget()
        self.directories.remove()

    def _reap(self) -> None:
        # A caller that ignores SIGCHLD has no zombie, so the pid may be somebody else's by now.
        with contextlib.suppress(OSError):
            if self._shim:
                calls.pidfd_send_signal(self._shim[0], signal.SIGKILL)
            else:
                os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def forget(self) -> None:
        self.channel.close()
        close_all(self._fds)
        close_all(self._shim)
