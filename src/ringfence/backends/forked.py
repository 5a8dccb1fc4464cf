"""The parts of a box whose guest is a child of the fork server, as on native, gvisor and landlock.

`start` assembles such a box with mounts of its own. All of this runs in the caller.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from ringfence.backends import scratch
from ringfence.backends.box import (
    EXIT_TIME,
    Box,
    Launcher,
    Storage,
    Transport,
    close_all,
    has_ended,
    marshalled,
    starting,
)
from ringfence.backends.fork_server import ForkServer
from ringfence.backends.meter import DiskUsage, KernelMeter, Limits
from ringfence.backends.scratch import MountPoints
from ringfence.linux import calls
from ringfence.linux.cgroup import Cgroup
from ringfence.linux.cgroup_host import Cgroups
from ringfence.linux.mounts import Mount

if TYPE_CHECKING:
    from ringfence.plan.spec import NativeSpec

_STAND_INS = ("home", "tmp", "shm")


class Source:
    """What the boxes of one blueprint are started from.

    The first box builds the mounts that all have in common, and the later ones clone that tree.
    """

    def __init__(
        self,
        fork_server: ForkServer,
        plan: NativeSpec,
        groups: Cgroups,
        limits: Limits,
        disk: str | None,
        written: list[str],
        *,
        own_folders: Mapping[str, str],
        layer: str,
        git_layer: str = "",
    ) -> None:
        """`disk` is the host's folder for scratch space, if that isn't to be a tmpfs.

        `own_folders`, by their paths inside, and the layers are names in the scratch space.
        """
        self.fork_server = fork_server
        self.groups = groups
        self.limits = limits
        self.disk = disk
        self.written = written
        self.own_folders = own_folders
        self.layer, self.git_layer = layer, git_layer
        self.fresh = [Mount(*step) for step in plan["mounts"]]
        self.lends = plan["lends"]
        self._plan = plan
        self._fds: list[int] = []  # the plan as a file, then the common mount tree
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
        """Have the fork server fork a guest."""
        with self._guard:
            if not self._fds:
                self._fds.append(plan_file({**self._plan, "cgroups": len(cgroups)}))
            try:
                fds = [channel, self._fds[0], *cgroups, *lent, *self._fds[1:]]
                self.fork_server.fork(fds, self._plan["supervisor"])
            finally:
                if not self._retained:
                    close_all(self._fds)

    def offer_common_mounts(self, tree: int) -> None:
        with self._guard:
            if len(self._fds) == 1:
                self._fds.append(tree)
            else:
                os.close(tree)


def plan_file(plan: Mapping[str, object]) -> int:
    """A memfd with `plan` in it. So a plan passes through the fork server without being read."""
    fd = calls.memfd_create("plan")
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(marshalled(plan))
    except BaseException:
        os.close(fd)
        raise
    return fd


class ForkedGuest(Launcher):
    """A guest that is pid 1 of its namespace. Its pidfd is READY's first descriptor."""

    def __init__(self, fork_server: ForkServer, transport: Transport, group: Cgroup) -> None:
        self.group = group
        self._fork_server, self._transport = fork_server, transport
        fork_server.hold()

    @property
    def exit_fd(self) -> int | None:
        return next(iter(self._transport.fds), None)

    def kill(self) -> None:
        if self.exit_fd is None:
            self._transport.shut_down(socket.SHUT_WR)  # A guest that is still starting then leaves.
        else:
            self._send_sigkill()

    def wait(self) -> None:
        if (pidfd := self.exit_fd) is None:
            end = select.poll()
            end.register(self._transport.channel, 0)  # A hang-up is reported whatever is asked for.
            end.poll(EXIT_TIME * 1000)
        else:
            has_ended(pidfd, EXIT_TIME)
        self.group.remove()
        self._fork_server.drop()

    def _send_sigkill(self) -> None:
        if (pidfd := self.exit_fd) is not None:
            with contextlib.suppress(OSError):
                calls.pidfd_send_signal(pidfd, signal.SIGKILL)


class ScratchSpace(Storage):
    """A tmpfs, or a folder on disk, that the host reaches by READY's "scratch" descriptor."""

    def __init__(self, source: Source, transport: Transport, beside: ScratchSpace | None) -> None:
        self._source, self._transport, self._beside = source, transport, beside
        self._mount_points: MountPoints | None = None
        self.place, self.folder = "scratch", ""
        """Where the guest finds it; and its path on the host, if it is on disk."""
        if source.disk:
            name = scratch.make(source.disk)
            self.place, self.folder = f"disk/{name}", f"{source.disk}/{name}"

    def borrow(self) -> tuple[dict[str, str], list[int]]:
        """The folders that are shared with the box beside, and the descriptors to mount them by."""
        if not (beside := self._beside):
            return {}, []
        theirs, handles = beside._source.own_folders, beside._transport.named
        borrowed = {path: name for path, name in theirs.items() if path in self._source.own_folders}
        self._mount_points = MountPoints(handles["scratch"], borrowed, self._source.fresh)
        return borrowed, [handles["mounts"], handles["scratch"]]

    def tmpfs(self) -> list[int]:
        """The tmpfs that counts towards `disk`, if there is one."""
        if self._beside and not self._beside.folder:
            return [self._transport.keep(os.dup(self._beside._top))]
        return [] if self.folder else [self._top]

    def disk_usage(self) -> DiskUsage | None:
        source = self._source
        folders = [each.folder for each in (self, self._beside) if each and each.folder]
        is_on_disk = source.limits.disk and (folders or source.written)
        return DiskUsage(source.written, folders) if is_on_disk else None

    def open_layer(self) -> int | None:
        return self._open(self._source.layer)

    def open_git_layer(self) -> int | None:
        return self._open(self._source.git_layer)

    def open_private_layer(self) -> int | None:
        return self._open("run/private") if self._transport.fds else None

    def open_scratch(self) -> dict[str, int]:
        folders = self._source.own_folders.items()
        stand_ins = {path: name for path, name in folders if name in _STAND_INS}
        return scratch.open_each(stand_ins, (self._beside or self)._top)

    def withdraw(self, *, was_ready: bool) -> None:
        if self._mount_points:
            self._mount_points.erase()

    def remove(self) -> None:
        if self.folder:
            scratch.discard(self.folder)

    @property
    def _top(self) -> int:
        return self._transport.named["scratch"]

    def _open(self, name: str) -> int | None:
        if not name:
            return None
        found = calls.locate(self._top, name)
        try:
            return os.open(".", os.O_RDONLY, dir_fd=found)
        finally:
            os.close(found)


def start(source: Source, expected: str, beside: Box | None = None) -> Box:
    """Begin to start a native box, which shares the files of `beside` if that is given."""
    launcher, transport, storage = fork(source, expected, beside)
    polices_memory = "memory" not in source.limits.by_cgroup
    return Box(
        launcher,
        transport,
        partial(open_meter, source, launcher, transport, storage),
        storage,
        interval=0.01 if polices_memory or source.disk or source.written else 0.02,
        polices_memory=polices_memory,
        releases_quickly=not storage.folder,
    )


def fork(
    source: Source, expected: str, beside: Box | None
) -> tuple[ForkedGuest, Transport, ScratchSpace]:
    shared = beside.storage if beside else None
    assert shared is None or isinstance(shared, ScratchSpace)
    with starting() as undo:
        group = source.limits.make_group(source.groups)
        undo.callback(group.remove)
        channel, theirs = socket.socketpair()
        undo.callback(channel.close)
        with theirs:
            transport = Transport(channel)
            storage = ScratchSpace(source, transport, shared)
            undo.callback(storage.remove)
            borrowed, lent = storage.borrow()
            undo.callback(storage.withdraw, was_ready=False)
            channel.send(marshalled((storage.place, expected, borrowed)))
            entries = group.open_entries()
            try:
                source.request(theirs.fileno(), entries, lent)
            finally:
                close_all(entries)
    return ForkedGuest(source.fork_server, transport, group), transport, storage


def open_meter(
    source: Source, launcher: ForkedGuest, transport: Transport, storage: ScratchSpace
) -> KernelMeter:
    """At READY. This also keeps the common mount tree, if the guest has built one."""
    for tree in transport.take("template"):
        source.offer_common_mounts(tree)
    return KernelMeter(
        source.limits,
        launcher.group,
        transport.named["proc"],
        storage.disk_usage(),
        tmpfs=storage.tmpfs(),
        pidfd=launcher.exit_fd,
    )
