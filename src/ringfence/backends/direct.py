"""Boxes whose guest is a subprocess of the caller's, working in its `Directories`.

The basic, none and seatbelt back ends and those of third parties are all of this kind. They differ
in their `Confinement`, which puts a command in front of the guest's. This runs in the caller.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends import interpreter, launching, scratch
from ringfence.backends.blueprint import REMEMBERED, Blueprint
from ringfence.backends.box import (
    EXIT_TIME,
    Box,
    Launcher,
    Meter,
    Storage,
    Transport,
    marshalled,
    starting,
)
from ringfence.backends.directories import Directories, DirectoryStorage, directories_of
from ringfence.backends.meter import DiskUsage, KernelMeter, Limits
from ringfence.errors import SandboxError
from ringfence.plan import network_config
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs, NetworkConfig
from ringfence.plan.system import Interpreter
from ringfence.platform import CAN_CHANGE_STACK_LIMIT, HAS_NO_NEW_PRIVS
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import DirectSpec

LIMITS = {
    **dict.fromkeys(("memory", "processes", "cpus", "disk", "disk_rate"), "monitor"),
    **dict.fromkeys(("open_files", "stack"), "rlimit"),
}
"""What such a box can hold its programs to, and by which mechanism."""

# These never shape a box, and the first three may hold secrets.
PER_RUN = {"env": {}, "pass_env": (), "secrets": {}, "timeout": 1, "cpu_time": 1, "output": 1}


class Isolation(NamedTuple):
    """A policy, resolved against the host, for a box that has no mounts of its own."""

    policy: Policy
    needs: Needs
    access: Access
    interpreter: Interpreter
    network: NetworkConfig

    def limits_enforced(self) -> dict[str, str]:
        return {name: how for name, how in LIMITS.items() if getattr(self.policy, name)}

    def granted(self, mode: str) -> list[str]:
        return [grant.path for grant in self.access.grants if grant.mode == mode]

    def written_folders(self) -> list[str]:
        return [] if self.policy.read_only else self.granted("write")

    def describe(self) -> dict[str, list[str]]:
        return {
            "copied": self.granted("overlay"),
            "written directly": self.written_folders(),
            "interpreter": [self.interpreter.executable],
        }


class Command(NamedTuple):
    """How one box's guest is started."""

    argv: list[str]  # it must leave descriptors 0 to 2 as they are
    env: dict[str, str]  # of every job
    mark: str = ""  # on macOS, what tells the box's processes from all others
    passed: Sequence[int] = ()  # further descriptors for `argv` to inherit


class Confinement:
    """What a back end puts around a direct guest. This base confines nothing."""

    interval = 0.01
    may_renumber_pids = False
    """The command may start the guest in a pid namespace."""
    mounted_over: Mapping[str, tuple[int, int]] = MappingProxyType({})
    """As in `Blueprint`."""
    masked_endpoints: Collection[str] = ()
    """As in `Blueprint`."""

    def __init__(self, isolation: Isolation, enforced: dict[str, str]) -> None:
        self.isolation, self.enforced = isolation, enforced

    def wrap(self, guest: Command, directories: Directories, transport: Transport) -> Command:
        """The command for one box. Descriptors that this opens go to `transport.keep`."""
        return guest

    def storage(self, directories: Directories) -> Storage:
        return DirectoryStorage(directories, directories.cwd)

    def describe(self) -> dict[str, list[str]]:
        unconfined = ["files", "network", "other processes"]
        return {"not confined": unconfined, **self.isolation.describe()}


class DirectBlueprint(Blueprint):
    """Get one from `prepare`."""

    def __init__(self, backend: str, confinement: Confinement) -> None:
        self.backend, self.confinement, self.enforced = backend, confinement, confinement.enforced
        self.isolation = isolation = confinement.isolation
        access = isolation.access
        self.cwd = access.workspace or ""
        self.python = isolation.interpreter.executable
        self.has_host_paths = bool(access.grants)
        self.copies_files = bool(isolation.granted("overlay"))
        self.written_folders, self.watched = isolation.written_folders(), access.watched
        self.git_folder, self.protected_paths = access.git_folder, access.protected
        self.mounted_over = confinement.mounted_over
        self.masked_endpoints = confinement.masked_endpoints
        # The policy, without the limits that this back end waives.
        self._held = held = {
            name: getattr(isolation.policy, name) if name in self.enforced else None
            for name in LIMITS
        }
        paced = held["disk_rate"] is not None
        self._limits = Limits(
            held["memory"], held["processes"], held["cpus"], held["disk"], paced, frozenset()
        )

    def start(self, expected: str) -> Box:
        return self._start(expected, None)

    def start_beside(self, other: Box) -> Box:
        return self._start("", other)

    def protected(self, path: str) -> bool:
        return self.isolation.access.protects(path)

    def describe(self) -> dict[str, list[str]]:
        return self.confinement.describe()

    def _start(self, expected: str, beside: Box | None) -> Box:
        policy, needs, access, python, network = self.isolation
        confinement = self.confinement
        with starting() as undo:
            directories = Directories(policy, access, scratch.parent(), directories_of(beside))
            undo.callback(directories.remove)
            channel, theirs = socket.socketpair()
            transport = Transport(channel, rename=lambda words, count: ["tools"] * needs.tools)
            undo.callback(transport.close)
            with theirs:
                path = f"{directories.root}/plan"
                argv = [self.python, launching.script(), "guest.direct", "serve", path]
                env = directories.variables(user_name(), python, network, needs.tools)
                command = confinement.wrap(Command(argv, env), directories, transport)
                with open(path, "xb") as file:
                    plan = self._plan(command, directories, expected)
                    file.write(marshalled(plan))
                launcher = _Subprocess(command, interpreter.variables(policy), transport, theirs)

        def open_meter() -> Meter:
            pid = int(transport.words[0])
            pid = launcher.host_pid(pid) if confinement.may_renumber_pids else pid
            disk = directories.disk_usage(self.written_folders) if self._limits.disk else None
            return launcher.open_meter(self._limits, disk, pid)

        storage, interval = confinement.storage(directories), confinement.interval
        return Box(launcher, transport, open_meter, storage, interval=interval, polices_memory=True)

    def _plan(self, command: Command, directories: Directories, expected: str) -> DirectSpec:
        # Where the guest can't set the stack limit, the command must.
        stack = self._held["stack"] if CAN_CHANGE_STACK_LIMIT else None
        rlimits = {
            resource.RLIMIT_NOFILE: self._held["open_files"],
            resource.RLIMIT_STACK: stack,
            # Between two looks of the monitor, one call could reserve the whole disk.
            resource.RLIMIT_FSIZE: self._held["disk"],
        }
        return {
            "env": command.env,
            "cwd": directories.cwd,
            "scripts": directories.run,
            "tools": directories.tools if self.isolation.needs.tools else "",
            "expected": expected,
            "preload": list(self.isolation.policy.preload),
            "stack": stack,
            "mark": command.mark,
            "rlimits": [(resource.RLIMIT_CORE, 0), *((k, n) for k, n in rlimits.items() if n)],
            "no_new_privileges": HAS_NO_NEW_PRIVS and "no_new_privileges" in self.enforced,
        }


class _Subprocess(Launcher):
    """The channel is the command's standard input. Its output is a pipe, which tells of its end."""

    def __init__(
        self, command: Command, env: dict[str, str], transport: Transport, channel: socket.socket
    ) -> None:
        self._transport, self._mark = transport, command.mark
        self._kill_strays: Callable[[], bool] = lambda: False
        self._output, theirs = os.pipe()
        try:
            os.set_blocking(transport.keep(self._output), False)
            self._process = subprocess.Popen(
                command.argv,
                env=env,
                cwd="/",
                stdin=channel.fileno(),
                stdout=theirs,
                stderr=theirs,
                pass_fds=command.passed,
                start_new_session=True,
            )
        finally:
            os.close(theirs)

    def host_pid(self, inside: int) -> int:
        """The host's number for the guest, which says at READY that it is `inside`."""
        from ringfence.linux import proc

        family = [self._process.pid]
        for pid in family:
            family += proc.children(pid)
        for pid in reversed(family):
            numbers = proc.read(f"{pid}/status").partition(b"\nNSpid:")[2].partition(b"\n")[0]
            if numbers.split()[-1:] == [b"%d" % inside]:
                return pid
        raise SandboxError("the guest is no descendant of its launcher, so it can't be measured")

    def open_meter(self, limits: Limits, disk: DiskUsage | None, guest_pid: int) -> Meter:
        if sys.platform == "darwin":
            from ringfence.backends.mac_meter import MacMeter

            meter = MacMeter(limits, disk, guest_pid, self._mark)
            self._kill_strays = meter.kill_all  # macOS has no subreaper to collect them.
            return meter
        from ringfence.linux.cgroup_host import Cgroups

        no_group = Cgroups(None, {}).create(memory=None, processes=None, cpus=None)
        proc = self._transport.keep(os.open("/proc", os.O_RDONLY))
        return KernelMeter(limits, no_group, proc, disk, guest_pid=guest_pid)

    def last_words(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._output, 65536)
        return b""

    @property
    def exit_fd(self) -> int | None:
        return self._output

    def kill(self) -> None:
        """The guest ends every process when its channel closes. A job may have stopped it."""
        self._transport.shut_down()
        with contextlib.suppress(OSError):
            self._process.send_signal(signal.SIGCONT)
        self._kill_strays()

    def wait(self) -> None:
        deadline = time.monotonic() + EXIT_TIME
        while self._mark and self._kill_strays() and time.monotonic() < deadline:
            time.sleep(0.001)
        try:
            self._process.wait(EXIT_TIME)
        except subprocess.TimeoutExpired:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)

    def forget(self) -> None:
        self._process.returncode = self._process.returncode or 0  # Only a parent can wait for it.


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return "sandbox"


def plan(policy: Policy, needs: Needs) -> tuple[Isolation, Hashable]:
    """The isolation, and a key that is equal while that and the host are the same."""
    access, network = resolve_access(policy), network_config.plan(policy, needs)
    python = interpreter.describe(policy)
    isolation = Isolation(policy.replace(**PER_RUN), needs, access, python, network)
    inodes = [(found.st_dev, found.st_ino) for found in (os.stat(p) for p, _ in access.grants)]
    key = isolation.policy, needs, network, repr((access, python, inodes)), scratch.parent()
    return isolation, key


_known: dict[Hashable, DirectBlueprint] = {}
_guard = threading.RLock()  # A third party's code runs under it, and may ask for another back end.


def prepare(
    backend: str,
    confine: Callable[[Isolation], Confinement],
    policy: Policy,
    needs: Needs,
    rests_on: Hashable = None,
) -> DirectBlueprint:
    """The blueprint for `policy`; the same object while the host and `rests_on` are the same."""
    isolation, key = plan(policy, needs)
    return obtain(backend, confine, isolation, (key, rests_on))


def obtain(
    backend: str, confine: Callable[[Isolation], Confinement], isolation: Isolation, key: Hashable
) -> DirectBlueprint:
    """The back end's known blueprint for `key`, or else a new one."""
    key = backend, key
    with _guard:
        blueprint = _known.pop(key, None) or DirectBlueprint(backend, confine(isolation))
        _known[key] = blueprint
        if len(_known) > REMEMBERED:
            del _known[next(iter(_known))]
    return blueprint


def _forget_in_child() -> None:
    global _guard
    _guard = threading.RLock()
    _known.clear()


os.register_at_fork(after_in_child=_forget_in_child)
