"""Boxes whose guest is a subprocess of the caller's, working in its `Directories`.

As they are, these classes confine nothing. A subclass puts a program in front of the guest.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import pwd
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ringfence.backends import interpreter, launching, scratch
from ringfence.backends.blueprint import REMEMBERED, Blueprint
from ringfence.backends.box import EXIT_TIME, Box, Meter, MeteredBox, require_count, starting
from ringfence.backends.directories import Directories
from ringfence.backends.meter import DiskUsage
from ringfence.backends.replica import Replica
from ringfence.guest import wire
from ringfence.plan import network_config
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs, NetworkConfig
from ringfence.plan.system import Interpreter
from ringfence.policy import Policy

B = TypeVar("B", bound="DirectBlueprint")

LIMITS = {
    **dict.fromkeys(("memory", "processes", "cpus", "disk", "disk_rate"), "monitor"),
    **dict.fromkeys(("open_files", "stack"), "rlimit"),
}
"""What such a box can hold its programs to, and by which mechanism."""

# These never shape a box, and the first three may hold secrets.
PER_RUN = {"env": {}, "pass_env": (), "secrets": {}, "timeout": 1, "cpu_time": 1, "output": 1}


class Isolation(NamedTuple):
    policy: Policy
    needs: Needs
    access: Access
    interpreter: Interpreter
    network: NetworkConfig


class DirectBlueprint(Blueprint):
    """Get one from `draw`. A subclass sets `backend`, and adds to `enforced`."""

    def __init__(self, isolation: Isolation) -> None:
        self.isolation = isolation
        policy, access = isolation.policy, isolation.access
        self.enforced = {name: how for name, how in LIMITS.items() if getattr(policy, name)}
        self.cwd = access.workspace or ""
        self.python = isolation.interpreter.executable
        self.has_host_paths = bool(access.grants)
        self.copies_files = any(grant.mode == "overlay" for grant in access.grants)
        self.written_folders = [
            path for path, mode in access.grants if mode == "write" and not policy.read_only
        ]
        self.watched = access.watched
        self.git_folder, self.protected_paths = access.git_folder, access.protected

    def start(self, expected: str) -> Box:
        return self.box(expected, None)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, DirectBox)
        return self.box("", other)

    def box(self, expected: str, beside: DirectBox | None) -> DirectBox:
        return DirectBox(self, expected, beside)

    def protected(self, path: str) -> bool:
        return self.isolation.access.protects(path)

    def describe(self) -> dict[str, list[str]]:
        return {
            "copied": [path for path, mode in self.isolation.access.grants if mode == "overlay"],
            "written directly": list(self.written_folders),
            "interpreter": [self.python],
        }

    def limit(self, name: str) -> Any:
        """The policy's value for a field, or None if this back end doesn't enforce it."""
        return getattr(self.isolation.policy, name) if name in self.enforced else None


class DirectBox(MeteredBox):
    """A subclass may override `variables`, `command` and `open_meter`, called in that order."""

    interval = 0.01
    polices_memory = True
    mark = ""
    """On macOS, what tells the box's processes from all others; see `guest.kin`."""

    def __init__(
        self, blueprint: DirectBlueprint, expected: str, beside: DirectBox | None = None
    ) -> None:
        self.blueprint, self.isolation = blueprint, blueprint.isolation
        self.listeners = []
        self.fds: list[int] = []
        """Closed with the box, as are `listeners`."""
        self._kill_strays: Callable[[], object] | None = None
        with starting() as undo:
            undo.callback(self._close_descriptors)
            shared = beside.directories if beside else None
            self.directories: Directories = Directories(
                self.isolation.policy, self.isolation.access, scratch.parent(), shared
            )
            undo.callback(self.directories.remove)
            self.cwd = self.directories.cwd
            self.channel, theirs = socket.socketpair()
            undo.callback(self.channel.close)
            with theirs:
                self.process = self._launch(expected, theirs.fileno())

    def variables(self) -> dict[str, str]:
        """The environment of every job."""
        isolation = self.isolation
        return self.directories.variables(
            user_name(), isolation.interpreter, isolation.network, isolation.needs.tools
        )

    def command(self, argv: list[str]) -> list[str]:
        """What to execute, given the guest's own command. It must leave descriptors 0 to 2."""
        return argv

    def open_meter(self, guest_pid: int, gauge: DiskUsage | None) -> Meter:
        from ringfence.backends import meter

        limit = self.blueprint.limit
        paced = limit("disk_rate") is not None
        limits = meter.Limits(
            limit("memory"), limit("processes"), limit("cpus"), limit("disk"), paced, frozenset()
        )
        if sys.platform == "darwin":
            from ringfence.backends.seatbelt.meter import MacMeter

            mac = MacMeter(limits, gauge, guest_pid, self.mark)
            self._kill_strays = mac.kill_all
            return mac
        from ringfence.linux.cgroup_host import Cgroups

        no_group = Cgroups(None, {}).create(memory=None, processes=None, cpus=None)
        self.fds.append(proc := os.open("/proc", os.O_RDONLY))
        return meter.Meter(limits, no_group, proc, None, gauge, guest_pid)

    def _launch(self, expected: str, channel: int) -> subprocess.Popen[bytes]:
        with open(path := f"{self.directories.root}/plan", "xb") as file:
            marshal.dump(self._plan(expected), file, wire.MARSHAL_VERSION)
        self._output, theirs = os.pipe()
        self.fds.append(self._output)
        os.set_blocking(self._output, False)
        try:
            return subprocess.Popen(
                self.command(
                    [self.blueprint.python, launching.script(), "guest.direct", "serve", path]
                ),
                env=interpreter.variables(self.isolation.policy),
                cwd="/",
                stdin=channel,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,
            )
        finally:
            os.close(theirs)

    def _plan(self, expected: str) -> dict[str, Any]:
        limit, directories = self.blueprint.limit, self.directories
        # On macOS, Python can't change it, so `command` must.
        stack = None if sys.platform == "darwin" else limit("stack")
        rlimits = {
            resource.RLIMIT_NOFILE: limit("open_files"),
            resource.RLIMIT_STACK: stack,
            # Between two looks of the monitor, one call could reserve the whole disk.
            resource.RLIMIT_FSIZE: limit("disk"),
        }
        return {
            "env": self.variables(),
            "cwd": directories.cwd,
            "scripts": directories.run,
            "tools": directories.tools if self.isolation.needs.tools else "",
            "expected": expected,
            "preload": list(self.isolation.policy.preload),
            "stack": stack,
            "mark": self.mark,
            "rlimits": [(resource.RLIMIT_CORE, 0), *(r for r in rlimits.items() if r[1])],
            "no_new_privileges": sys.platform == "linux" and limit("no_new_privileges"),
        }

    def adopt(self, names: list[str], fds: list[int]) -> None:
        self.fds += fds
        require_count(fds, self.isolation.needs.tools)
        self.tools = fds[0] if fds else None
        written = list(self.blueprint.written_folders)
        gauge = self.directories.gauge(written) if self.blueprint.limit("disk") else None
        self._meter = self.open_meter(int(names[0]), gauge)

    def last_words(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._output, 65536)
        return b""

    def open_layer(self) -> Replica | None:
        return self.directories.open_layer()

    def open_git_layer(self) -> Replica | None:
        return self.directories.open_git_layer()

    def kill(self) -> None:
        """The guest ends every process when its channel closes. A job may have stopped it."""
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            self.process.send_signal(signal.SIGCONT)
        if self._kill_strays:
            self._kill_strays()

    @property
    def exit_fd(self) -> int | None:
        return self._output

    def release(self) -> None:
        self.kill()
        self._meter = None
        try:
            self.process.wait(EXIT_TIME)
        except subprocess.TimeoutExpired:
            self.process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
        self.forget()
        self.directories.remove()

    def forget(self) -> None:
        self.process.returncode = self.process.returncode or 0  # Only a parent can wait for it.
        self.channel.close()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        for fd in {*self.fds, *self.listeners}:
            os.close(fd)
        self.fds, self.listeners = [], []


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return "sandbox"


_drawn: dict[object, Any] = {}
_guard = threading.Lock()


def plan(policy: Policy, needs: Needs) -> tuple[Isolation, object]:
    """The wall, and a key that is equal while that and the host are the same."""
    access, network = resolve_access(policy), network_config.plan(policy, needs)
    python = interpreter.describe(policy)
    isolation = Isolation(policy.replace(**PER_RUN), needs, access, python, network)
    places = [(found.st_dev, found.st_ino) for found in (os.stat(p) for p, _ in access.grants)]
    return isolation, (
        isolation.policy,
        needs,
        network,
        repr((access, python, places)),
        scratch.parent(),
    )


def draw(kind: type[B], policy: Policy, needs: Needs) -> B:
    """The blueprint of that kind for `policy`; the same object while the host is the same."""
    isolation, key = plan(policy, needs)
    key = kind, key
    with _guard:
        blueprint: B = _drawn.pop(key, None) or kind(isolation)
        _drawn[key] = blueprint
        if len(_drawn) > REMEMBERED:
            del _drawn[next(iter(_drawn))]
    return blueprint


def _forget_in_child() -> None:
    global _guard
    _guard = threading.Lock()
    _drawn.clear()


os.register_at_fork(after_in_child=_forget_in_child)
