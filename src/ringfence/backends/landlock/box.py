"""Assembles a `landlock` box: fresh folders on the host, and a guest from the fork server.

The guest builds its own Landlock rulesets from the plan. All of this runs in the caller.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends import fork_server, scratch
from ringfence.backends.box import Box, Meter, Transport, close_all, has_ended, marshalled, starting
from ringfence.backends.direct import Isolation
from ringfence.backends.directories import Directories, DirectoryStorage, directories_of
from ringfence.backends.fork_server import ForkServer
from ringfence.backends.landlock import host
from ringfence.backends.landlock.installed import InstalledLayer
from ringfence.backends.landlock.path_rules import PathRules
from ringfence.backends.meter import KernelMeter, Limits
from ringfence.linux.cgroup_host import Cgroups
from ringfence.plan.network_config import EXPLICIT_ADDRESS
from ringfence.plan.system import Identity

if TYPE_CHECKING:
    from ringfence.plan.spec import LandlockSpec

_POLITE_TIME = 1.0  # seconds that the guest gets to end its jobs, before it is killed


class Source(NamedTuple):
    """What the boxes of one blueprint are started from: all but their own folders."""

    isolation: Isolation
    fork_server: ForkServer
    path_rules: PathRules
    installed: InstalledLayer
    user: Identity
    groups: Cgroups
    limits: Limits
    landlock: int  # the ABI version
    seccomp: Sequence[bytes]
    rlimits: list[tuple[int, int]]


class _Guest(fork_server.ForkedGuest):
    """With no pid namespace to end the jobs, the guest has to, so it is asked first."""

    def kill(self) -> None:
        """The guest, which no job can signal, ends every job when its channel closes."""
        self._transport.shut_down(socket.SHUT_WR if self.exit_fd is None else socket.SHUT_RDWR)

    def insist(self) -> None:
        self._send_sigkill()  # The fork server then ends what the guest leaves.

    def wait(self) -> None:
        if self.exit_fd is not None and not has_ended(self.exit_fd, _POLITE_TIME):
            self.insist()
        super().wait()


def start(source: Source, expected: str, beside: Box | None = None) -> Box:
    isolation, shared = source.isolation, directories_of(beside)
    # Beside another box, the programs have to be the user whose files those are.
    owner = shared.owner if shared else source.user.switch
    with starting() as undo:
        parent = host.shared_parent() if owner else scratch.parent()
        directories = Directories(
            isolation.policy, isolation.access, parent, shared, owner=owner, redirects=True
        )
        undo.callback(directories.remove)
        plan = _plan(source, directories)
        group = source.limits.make_group(source.groups)
        undo.callback(group.remove)
        channel, theirs = socket.socketpair()
        undo.callback(channel.close)
        with theirs, contextlib.ExitStack() as stack:
            stack.callback(close_all, entries := group.open_entries())
            stack.callback(os.close, plan_file := fork_server.plan_file(plan))
            channel.send(marshalled((expected, len(entries))))
            layers = stack.enter_context(source.installed.lend(directories.roots))
            fds = [theirs.fileno(), *entries, plan_file, *layers]
            source.fork_server.fork(fds, plan["supervisor"])
    transport = Transport(channel)
    launcher = _Guest(source.fork_server, transport, group)

    def open_meter() -> Meter:
        written = isolation.written_folders()
        return KernelMeter(
            source.limits,
            group,
            transport.keep(os.open("/proc", os.O_RDONLY)),
            directories.disk_usage(written) if source.limits.disk else None,
            guest_pid=int(transport.words[0]),
            pidfd=launcher.exit_fd,
            refusals=transport.named["refusals"],
        )

    home = source.path_rules.home
    storage = DirectoryStorage(
        directories,
        plan["cwd"],
        private_layer=f"{directories.root}/private" if source.path_rules.guard.written else "",
        stand_ins={"/tmp": directories.temp, "/dev/shm": directories.shm, home: directories.home},
    )
    polices_memory = "memory" not in source.limits.by_cgroup
    return Box(
        launcher, transport, open_meter, storage, interval=0.01, polices_memory=polices_memory
    )


def _plan(source: Source, directories: Directories) -> LandlockSpec:
    """This also makes the folders that only the supervisor uses."""
    _, needs, access, python, network = source.isolation
    env = directories.variables(source.user.name, python, network, needs.tools)
    if network.mode == "proxy":
        env["RINGFENCE_PROXY"] = EXPLICIT_ADDRESS
    directories.add_folder(listings := f"{directories.root}/listings")
    if source.path_rules.guard.has_layer:
        os.makedirs(f"{directories.root}/private/files")  # Landlock's rules need it to be there.
    if directories.owner:
        os.chmod(directories.root, 0o700)
        os.chown(directories.root, *directories.owner)
    return {
        "env": env,
        "cwd": access.workspace or directories.cwd,
        "scripts": directories.run,
        "tools": directories.tools if needs.tools else "",
        "host_user": directories.owner,
        "landlock": source.landlock,
        "seccomp": source.seccomp,
        "rlimits": source.rlimits,
        "network": network.mode,
        "ports": (network.ports, network.local_ports),
        "supervisor": source.path_rules.supervisor_plan(directories, listings),
    }
