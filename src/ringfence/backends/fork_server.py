"""The caller's handle on a fork server, and the parts of a box whose guest is that server's child.

There is one fork server for each interpreter and set of preloads. `native`, `gvisor` and `landlock`
start their boxes from it. `start` assembles a box that has mounts of its own.
"""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends import host, launching, scratch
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
from ringfence.backends.meter import DiskUsage, KernelMeter, Limits
from ringfence.backends.scratch import MountPoints
from ringfence.errors import PolicyError, SandboxError, Unavailable
from ringfence.guest import wire
from ringfence.linux import calls, passing
from ringfence.linux.cgroup import Cgroup
from ringfence.linux.cgroup_host import Cgroups
from ringfence.linux.mounts import Mount
from ringfence.paths import within
from ringfence.plan import system
from ringfence.plan.access import home_folder
from ringfence.plan.system import callers_python
from ringfence.platform import portable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import ForkServerSettings, NativeSpec


START_TIME = 120  # seconds, most of which only heavy preloads need
MAX_IDLE = 4
NATIVE, LANDLOCK = "native", "landlock"


Variables = tuple[tuple[str, str], ...]


class Key(NamedTuple):
    python: str
    preload: tuple[str, ...]
    stack: int | None
    env: Variables
    uid: int
    kind: str


class ForkServer:
    """The process starts at once, imports its modules, and then waits for `configure`."""

    def __init__(self, python: str, env: Variables) -> None:
        self.users = self._pid = 0
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._output = -1
        self._watch = select.poll()
        self._watch.register(self._control, select.POLLIN)
        try:
            with theirs:
                self._output, their_output = os.pipe()
                try:
                    self._pid = _launch(python, env, theirs.fileno(), their_output)
                finally:
                    os.close(their_output)
        except BaseException:
            self.close(kill=True)
            raise

    def configure(self, key: Key) -> None:
        try:
            with contextlib.suppress(ConnectionError):  # It has died, and `_await_ready` says why.
                self._control.send(_settings(key), socket.MSG_NOSIGNAL)
            scratch.sweep()
            self.python = self._await_ready(key, self._output)
        except BaseException:
            self.close(kill=True)
            raise
        self._close_output()

    def _await_ready(self, key: Key, output: int) -> system.Interpreter:
        said = b""
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        poll.register(output, select.POLLIN)
        # Its output is read meanwhile, or a chatty preload would block on the pipe.
        while output in (ready := dict(poll.poll(START_TIME * 1000))):
            if more := os.read(output, 65536):
                said = (said + more)[-2000:]
            else:
                poll.unregister(output)
        if not ready:
            raise SandboxError(f"{key.python} did not start in {START_TIME} s; check `preload`")
        reply = b""
        with contextlib.suppress(ConnectionResetError):  # It died with its settings unread.
            reply = self._control.recv(1 << 20)
        kind, detail = marshal.loads(reply or marshal.dumps(("died", "")))
        if kind == "ready":
            return system.Interpreter(**detail)
        if kind == "preload":
            raise PolicyError(f"preload: can't import {detail}; install it for {key.python}")
        if kind == "host" and key.kind == LANDLOCK:
            raise Unavailable(
                f"backend: a process can't watch its children here ({detail}); it needs "
                "kernel.yama.ptrace_scope at 0 or 1, and a kernel with CONFIG_PROC_CHILDREN"
            )
        if kind == "host":
            raise Unavailable(f"can't make namespaces ({detail}); {host.namespace_fix()}")
        last = said.decode(errors="replace").strip().rpartition("\n")[2]
        raise PolicyError(
            f"python: {key.python} did not start ({last!r}); name Python 3.9 or later"
        )

    def _close_output(self) -> None:
        output, self._output = self._output, -1
        if output >= 0:
            os.close(output)

    @property
    def alive(self) -> bool:
        # It says nothing once it is ready, so anything to read is its end.
        with _lock:
            return self._control.fileno() >= 0 and not self._watch.poll(0)

    def fork(self, fds: list[int], supervisor: Mapping[str, object] | None = None) -> None:
        """Ask for a guest. The server first imports what the `supervisor` plan needs, if any."""
        kind = b"f" if not supervisor else b"p" if supervisor["private"] else b"s"
        passing.send_fds(self._control, kind, fds)

    def hold(self) -> None:
        with _lock:
            self.users += 1

    def drop(self) -> None:
        with _lock:
            self.users -= 1

    def close(self, kill: bool = False) -> None:
        """End it, and with it every sandbox that it made."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        self._close_output()
        pid, self._pid = self._pid, 0
        if pid:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if kill:
                    os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _settings(key: Key) -> bytes:
    settings: ForkServerSettings = {
        "caller": os.getpid(),
        "kind": key.kind,
        "privileged": key.kind == NATIVE and host.is_privileged(),
        "preload": list(key.preload),
        "stack": -1 if key.stack is None else key.stack,
    }
    return marshal.dumps({**settings}, wire.MARSHAL_VERSION)


def _launch(python: str, env: Variables, control: int, output: int) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((control, 0), (output, 1), (output, 2))]
    try:
        # Symbols are bound once, and not again in every fork.
        argv = [python, launching.script(), "guest.fork_server"]
        return portable.spawn(argv, dict(env, LD_BIND_NOW="1"), actions)
    except (FileNotFoundError, PermissionError) as error:
        raise PolicyError(f"python: can't run {python}: {error.strerror}") from None


_fork_servers: dict[Key, ForkServer] = {}
_ahead: dict[tuple[str, Variables], ForkServer] = {}
_lock = threading.Lock()
_starting = threading.Lock()


def _variables() -> dict[str, str]:
    return {**system.PYTHON, "HOME": home_folder(), "PATH": ":".join(system.PATH)}


def start_ahead() -> None:
    """Start the fork server that most policies need, so that it loads while the caller does."""
    with contextlib.suppress(OSError, PolicyError):  # `obtain` meets it too, if it matters.
        python, env = callers_python(), tuple(_variables().items())
        # The policy may name another because this one, with its .pth files, isn't to be trusted.
        if python == sys.executable or any(within(python, top) for top in system.PROGRAMS):
            _ahead[python, env] = ForkServer(python, env)


def drop_ahead() -> None:
    """End the fork server of `start_ahead`, unless a sandbox has taken it."""
    while _ahead:
        _ahead.popitem()[1].close(kill=True)


def obtain(policy: Policy, kind: str = NATIVE) -> ForkServer:
    host.require_kernel()
    env = _variables()
    if policy.preload:
        env |= system.thread_counts(policy)
    python = policy.python or callers_python()
    key = Key(python, policy.preload, policy.stack, tuple(env.items()), os.geteuid(), kind)
    with _starting:
        fork_server = _fork_servers.pop(key, None)
        if fork_server and not fork_server.alive:
            fork_server.close()
            fork_server = None
        if not fork_server:
            fork_server = _ahead.pop((python, key.env), None) or ForkServer(python, key.env)
            fork_server.configure(key)
        _fork_servers[key] = fork_server
        idle = [key for key, each in _fork_servers.items() if not each.users]
        for key in idle[:-MAX_IDLE]:
            _fork_servers.pop(key).close()
    return fork_server


@atexit.register
def _close_all() -> None:
    drop_ahead()
    while _fork_servers:
        _fork_servers.popitem()[1].close()


def _forget_in_child() -> None:
    global _lock, _starting
    _lock, _starting = threading.Lock(), threading.Lock()
    for table in (_fork_servers, _ahead):
        while table:
            table.popitem()[1]._control.close()


os.register_at_fork(after_in_child=_forget_in_child)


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
