"""The caller's side of one `landlock` sandbox."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import signal
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from ringfence.backends import scratch
from ringfence.backends.base import Sample
from ringfence.backends.box import EXIT_TIME, MeteredBox, close_all, require_count, starting
from ringfence.backends.direct import Isolation
from ringfence.backends.directories import Directories
from ringfence.backends.fork_server import ForkServer
from ringfence.backends.host import Identity
from ringfence.backends.landlock import host
from ringfence.backends.landlock.path_rules import PathRules
from ringfence.backends.landlock.plots import Plot, Vacancies
from ringfence.backends.meter import Limits, Meter
from ringfence.backends.replica import Replica
from ringfence.guest import wire
from ringfence.linux import calls, proc
from ringfence.linux.cgroup_host import Cgroups
from ringfence.plan.access import home_folder
from ringfence.plan.network_config import EXPLICIT_ADDRESS


class Source(NamedTuple):
    """What the boxes of one blueprint are started from."""

    isolation: Isolation
    fork_server: ForkServer
    path_rules: PathRules
    user: Identity
    groups: Cgroups
    limits: Limits
    plan: dict[str, Any]
    written: list[str]
    vacancies: Vacancies


class LandlockBox(MeteredBox):
    interval = 0.01

    def __init__(self, source: Source, expected: str, beside: LandlockBox | None = None) -> None:
        self._source = source
        self._fds: list[int] = []  # the guest's pidfd first
        self._tally = -1
        self.listeners = []
        self.polices_memory = "memory" not in source.limits.by_cgroup
        with starting() as undo:
            self._start(undo, expected, beside)
        source.fork_server.hold()

    def _start(
        self, undo: contextlib.ExitStack[bool | None], expected: str, beside: LandlockBox | None
    ) -> None:
        source = self._source
        self._plot = (not beside and source.vacancies.take()) or _make_plot(source, beside)
        undo.callback(self._plot.remove)
        self.directories: Directories = self._plot.directories
        self.cwd = source.isolation.access.workspace or self.directories.cwd
        self._group = source.limits.make_group(source.groups)
        undo.callback(self._group.remove)
        self.channel, theirs = socket.socketpair()
        undo.callback(self.channel.close)
        with theirs:
            entries = self._group.open_entries()
            try:
                self.channel.send(marshal.dumps((expected, len(entries)), wire.MARSHAL_VERSION))
                fds = [theirs.fileno(), *entries, *self._plot.fds]
                source.fork_server.fork(fds, {"private": source.path_rules.guard.has_layer})
            finally:
                close_all(entries)

    def adopt(self, names: list[str], fds: list[int]) -> None:
        source = self._source
        self._fds = fds
        require_count(fds, len(names))
        named = dict(zip(names, fds, strict=True))
        self.listeners = [fd for name, fd in zip(names, fds, strict=True) if name == "network"]
        self.tools, self._tally = named.get("tools"), named["tally"]
        for ruleset in [fd for name, fd in zip(names, fds, strict=True) if name == "ruleset"]:
            fds.remove(ruleset)
            self._plot.fds.append(ruleset)
        gauge = self.directories.gauge(source.written) if source.limits.disk else None
        fds.append(procfs := os.open("/proc", os.O_RDONLY))
        self._meter = Meter(source.limits, self._group, procfs, None, gauge, int(names[0]))

    def sample(self) -> Sample:
        sample = super().sample()
        if sample.refused_tasks is None:
            refused = int.from_bytes(os.pread(self._tally, 8, 0), "little")
            return sample._replace(refused_tasks=refused)
        return sample

    def activity_check(self, tasks: int) -> Callable[[], bool] | None:
        taken = proc.take(self._fds[0], tasks) if self._fds else None
        return taken.has_moved if taken else None

    def open_layer(self) -> Replica | None:
        return self.directories.open_layer()

    def open_git_layer(self) -> Replica | None:
        return self.directories.open_git_layer()

    def open_private_layer(self) -> int | None:
        if not self._source.path_rules.guard.written:
            return None
        return os.open(f"{self.directories.root}/private", os.O_RDONLY | os.O_DIRECTORY)

    def open_scratch(self) -> dict[str, int]:
        directories, home = self.directories, os.path.realpath(home_folder())
        return scratch.open_each(
            {"/tmp": directories.temp, "/dev/shm": directories.shm, home: directories.home}
        )

    def kill(self) -> None:
        """The guest, which no job can signal, ends them all when its channel closes."""
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR if self._fds else socket.SHUT_WR)

    def insist(self) -> None:
        with contextlib.suppress(OSError):  # The fork server then ends what it leaves.
            calls.pidfd_send_signal(self._fds[0], signal.SIGKILL)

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
            self.insist()
            end.poll(EXIT_TIME * 1000)
        # The guest says so once it has reaped every process, which one that was killed can't.
        is_vacant = self._tally >= 0 and os.pread(self._tally, 1, 8) == b"\1"
        self._group.remove()
        self.forget()
        self._source.fork_server.drop()
        if is_vacant:
            self._source.vacancies.give_back(self._plot)
        else:
            self._plot.remove()

    def forget(self) -> None:
        self.channel.close()
        close_all(self._fds)


def _make_plot(source: Source, beside: LandlockBox | None) -> Plot:
    isolation = source.isolation
    # Beside another box, it has to be the user whose files those are.
    other = (beside._source if beside else source).user.switch
    parent = host.shared_parent() if other else scratch.parent()
    directories = Directories(
        isolation.policy,
        isolation.access,
        parent,
        beside.directories if beside else None,
        owner=other,
        redirects=True,
    )
    with contextlib.ExitStack() as undo:
        undo.callback(directories.remove)
        undo.callback(os.close, plan := calls.memfd_create("plan"))
        with open(plan, "wb", closefd=False) as file:
            marshal.dump(_plan(source, directories, other), file, wire.MARSHAL_VERSION)
        plot = Plot(
            directories,
            plan,
            reusable=not (isolation.access.grants or isolation.needs.lends or beside),
        )
        undo.pop_all()
    return plot


def _plan(
    source: Source, directories: Directories, other: tuple[int, int] | None
) -> dict[str, Any]:
    isolation = source.isolation
    env = directories.variables(
        source.user.name, isolation.interpreter, isolation.network, isolation.needs.tools
    )
    if isolation.network.mode == "proxy":
        env["RINGFENCE_PROXY"] = EXPLICIT_ADDRESS
    os.mkdir(listings := f"{directories.root}/listings")
    if source.path_rules.guard.has_layer:
        os.makedirs(f"{directories.root}/private/files")  # Landlock's rules need it to be there.
    if other:
        os.chmod(directories.root, 0o700)
        for path in (listings, directories.root):
            os.chown(path, *other)
    return {
        **source.plan,
        **source.path_rules.for_box(directories),
        "host_user": other,
        "listings": os.fsencode(listings),
        "env": env,
        "cwd": isolation.access.workspace or directories.cwd,
        "scripts": directories.run,
        "tools": directories.tools if isolation.needs.tools else "",
    }
