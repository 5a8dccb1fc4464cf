"""The parts of a box that is started through a shim: a process of ours, outside the sandbox.

The shim runs the wrapper, engine or monitor that confines the guest, and ends the sandbox if the
caller dies. `start` assembles a box for bubblewrap or firejail. All of this runs in the caller.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from ringfence.backends.box import (
    EXIT_TIME,
    Box,
    Launcher,
    Meter,
    Sample,
    Transport,
    close_all,
    has_ended,
    starting,
)
from ringfence.backends.directories import Directories, DirectoryStorage
from ringfence.backends.fork_server import plan_file
from ringfence.backends.meter import KernelMeter, Limits
from ringfence.backends.scratch import MountPoints
from ringfence.linux import calls, passing
from ringfence.linux.cgroup import Cgroup
from ringfence.linux.cgroup_host import Cgroups
from ringfence.platform import portable


class Launch(NamedTuple):
    """What a blueprint has prepared for one box, which takes over the folders and mount points."""

    command: list[str]  # the shim's
    plan: Mapping[str, object]  # marshalled for the shim
    lang: str  # the shim's only variable
    cwd: str
    directories: Directories
    limits: Limits
    groups: Cgroups
    written: Sequence[str]  # the host's paths that the box writes directly
    origin: object = None  # the blueprint's own, for when it starts a box beside this one
    stand_ins: Mapping[str, str] = MappingProxyType({})  # scratch folders, by the path inside
    mount_points: MountPoints | None = None  # what it leaves in the folders of the box beside


class Shim(Launcher):
    """READY's first descriptor is the pidfd of the sandbox's first process."""

    def __init__(self, launch: Launch, others: Sequence[socket.socket] = ()) -> None:
        """The shim gets `others` after the plan and the cgroup's entries."""
        self.launch = launch
        self._pidfds: list[int] = []  # the shim's, until the box is forgotten
        with starting() as undo:
            self.group = launch.limits.make_group(launch.groups)
            undo.callback(self.group.remove)
            channel, theirs = socket.socketpair()
            undo.callback(channel.close)
            self.transport = Transport(channel)
            with theirs:
                self.pid = self._spawn(theirs.fileno(), [end.fileno() for end in others])
            undo.callback(self._reap)
            self._pidfds.append(calls.pidfd_open(self.pid))

    def _spawn(self, channel: int, others: list[int]) -> int:
        """The shim's standard input is a socket, on which its descriptors are waiting."""
        launch = self.launch
        with contextlib.ExitStack() as stack:
            stack.callback(close_all, entries := self.group.open_entries())
            stack.callback(os.close, caller := calls.pidfd_open(os.getpid()))
            stack.callback(os.close, plan := plan_file(launch.plan))
            line, theirs = (stack.enter_context(contextlib.closing(end)) for end in passing.pair())
            passing.send(line, "", [caller, channel, plan, *entries, *others])
            silent = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *silent]
            return portable.spawn(launch.command, {"LANG": launch.lang}, actions)

    @property
    def exit_fd(self) -> int | None:
        return next(iter(self._pidfds), None)

    def kill(self) -> None:
        if self.transport.fds:
            with contextlib.suppress(OSError):
                calls.pidfd_send_signal(self.transport.fds[0], signal.SIGKILL)
        else:
            self.transport.shut_down(socket.SHUT_WR)  # A guest that is still starting then leaves.

    def wait(self) -> None:
        for process in (*self._first_process(), *self._pidfds):
            has_ended(process, EXIT_TIME)
        self._reap()
        self.group.remove()

    def forget(self) -> None:
        close_all(self._pidfds)

    def _first_process(self) -> list[int]:
        return self.transport.fds[:1]

    def _reap(self) -> None:
        # A caller that ignores SIGCHLD has no zombie, so the pid may be somebody else's by now.
        with contextlib.suppress(OSError):
            if self._pidfds:
                calls.pidfd_send_signal(self._pidfds[0], signal.SIGKILL)
            else:
                os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


class ShimMeter(KernelMeter):
    """Also kills the box when its shim has died, as nothing would if the caller died next."""

    def __init__(self, shim: Shim, group: Cgroup) -> None:
        launch, transport = shim.launch, shim.transport
        super().__init__(
            launch.limits,
            group,
            transport.fds[1],
            launch.directories.disk_usage(launch.written) if launch.limits.disk else None,
            tmpfs=transport.all_named("tmpfs"),
            guest_pid=int(transport.words[1].removeprefix("proc:")),
        )
        self._shim = shim

    def sample(self) -> Sample:
        if (pidfd := self._shim.exit_fd) is not None and has_ended(pidfd, 0):
            self._shim.kill()
        return super().sample()


def start(launch: Launch) -> Box:
    shim = Shim(launch)
    return assemble(shim, lambda: ShimMeter(shim, shim.group), storage_of(launch))


def assemble(shim: Shim, open_meter: Callable[[], Meter], storage: DirectoryStorage) -> Box:
    polices_memory = "memory" not in shim.launch.limits.by_cgroup
    return Box(
        shim, shim.transport, open_meter, storage, interval=0.01, polices_memory=polices_memory
    )


def storage_of(launch: Launch) -> DirectoryStorage:
    return DirectoryStorage(
        launch.directories,
        launch.cwd,
        private_layer=f"{launch.directories.run}/private",
        stand_ins=launch.stand_ins,
        mount_points=launch.mount_points,
    )


def launch_of(box: Box) -> Launch:
    """What `box` was started from, for starting another beside it."""
    assert isinstance(box.launcher, Shim)
    return box.launcher.launch
