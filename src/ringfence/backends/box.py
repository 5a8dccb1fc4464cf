"""A box: the caller's handle on one confined guest, composed of four parts.

The launcher started the guest, and ends it. The transport carries frames and descriptors. The meter
reads the counters. The storage holds what the guest's programs write. Each back end supplies its
own parts, and a `start` function that assembles them.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ringfence.errors import SandboxError
from ringfence.guest import wire

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica

EXIT_TIME = 10  # seconds; only a process that is stuck in the kernel takes longer


class Sample(NamedTuple):
    """A box's counters, for all its processes but ringfence's own."""

    cpu_time: float = 0.0
    memory: int = 0
    peak_memory: int = 0  # since `Box.begin_run`; 0 if only samples can tell
    memory_kills: int = 0
    tasks: int = 0
    refused_tasks: int | None = 0  # None where the kernel doesn't count them
    disk: int = 0
    disk_full: bool = False  # the kernel is refusing space
    peak_charge: int = 0  # `peak_memory` with file cache and tmpfs counted in
    kernel_time: float = 0.0  # part of `cpu_time`, where refused tasks aren't counted
    is_replicating: bool = False  # a fork has forked, where refused tasks aren't counted
    written: int = 0  # bytes sent to disk, if `disk_rate` is set


class Launcher(ABC):
    """Owns the processes of a box that has been started."""

    @abstractmethod
    def kill(self) -> None:
        """End every process in the box, without waiting."""

    def insist(self) -> None:  # noqa: B027
        """End the box by force, where `kill` only asks and has not been obeyed."""

    @abstractmethod
    def wait(self) -> None:
        """After `kill`: block until the processes are gone, and free what held them."""

    def forget(self) -> None:  # noqa: B027
        """Close the launcher's own descriptors. It must be safe in a fork of the caller."""

    def last_words(self) -> bytes:
        """What the guest's command printed before it died without a READY."""
        return b""

    @property
    def exit_fd(self) -> int | None:
        """Becomes readable when the last process is gone."""
        return None


class Transport:
    """The channel to the guest, and the descriptors that arrive on it with the READY frame."""

    tell: Callable[[bytes], None]
    """From READY on: sends a REPORT frame."""

    def __init__(
        self,
        channel: socket.socket,
        carried: frozenset[str] = frozenset(),
        rename: Callable[[list[str], int], list[str]] | None = None,
    ) -> None:
        """READY's words name its descriptors, unless `rename` does, from the words and a count."""
        self.channel, self.carried, self.rename = channel, carried, rename
        self.is_ready = False
        self.words: list[str] = []
        self.fds: list[int] = []
        """Closed with the box. READY's come first; another part may add its own."""
        self._named: list[tuple[str, int]] = []
        self.listeners: list[int] = []
        self.proxy: tuple[int, str] | None = None
        self.asks_tools = False
        self.answer_tool: Callable[[bytes], bytes] | None = None

    def adopt(self, words: list[str], fds: list[int]) -> None:
        self.words = words
        self.fds[:0] = fds
        names = self.rename(words, len(fds)) if self.rename else words
        if len(fds) < len(names):  # With no room for them, the kernel closes them.
            raise SandboxError("out of file descriptors; raise `ulimit -n`")
        self._named = list(zip(names, fds, strict=True))
        self.listeners += self.all_named("network")
        self.is_ready = True

    def all_named(self, name: str) -> list[int]:
        return [fd for each, fd in self._named if each == name]

    @property
    def named(self) -> dict[str, int]:
        return dict(self._named)

    def take(self, name: str) -> list[int]:
        """Hand over the descriptors of that name, which the box then doesn't close."""
        taken = self.all_named(name)
        self._named = [pair for pair in self._named if pair[0] != name]
        self.fds[:] = [fd for fd in self.fds if fd not in taken]
        return taken

    def keep(self, fd: int) -> int:
        """Close `fd` with the box."""
        self.fds.append(fd)
        return fd

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        with contextlib.suppress(OSError):
            self.channel.shutdown(how)

    def close(self) -> None:
        self.channel.close()
        close_all(self.fds)


def unnamed(words: list[str], count: int) -> list[str]:
    """A `rename` for a guest that is too far away to pass descriptors."""
    return [""] * count


class Meter:
    """Reads a box's counters. This base reads nothing, as is right before READY."""

    def sample(self) -> Sample:
        """Read the counters, and act on memory if the kernel doesn't. It must be quick."""
        return Sample()

    def activity_check(self, tasks: int) -> Callable[[], bool] | None:
        """A far cheaper question than `sample`: has anything in the box run since this call?

        `tasks` is the last sample's. With None, the box is sampled even while it is idle.
        """
        return None

    def hear(self, report: bytes) -> None:
        """Take a REPORT frame, which is hostile; raise `SandboxError` if it is damaged."""

    def begin_run(self) -> None:
        """A run starts while no other is going on: `Sample.peak_memory` starts anew."""

    def survey_due(self, *, final: bool) -> bool:
        """Whether `Sample.disk` is too uncertain, now or at the end of a run."""
        return False

    def survey(self) -> None:
        """Measure what is too slow for `sample`. It is called on a thread that may block."""


class Storage:
    """Where a box's files are. This base has none that the host can open."""

    cwd: str | None = None
    """The workspace's path inside, where that isn't the blueprint's."""

    is_remote = False
    """`open_layer` gives a local copy, which must be brought up to date before a review."""

    def open_layer(self) -> int | Replica | None:
        """A new descriptor for the workspace's changes, laid out as an overlay's upper folder.

        None if the workspace can have none, or takes them directly. A back end that works on a
        whole copy returns a `Replica`.
        """
        return None

    def open_git_layer(self) -> int | Replica | None:
        """As `open_layer`, for the changes to `Blueprint.git_folder`."""
        return None

    def open_private_layer(self) -> int | None:
        """A new descriptor for the supervisor's private layer, with `Blueprint.holds_back`."""
        return None

    def open_scratch(self) -> dict[str, int]:
        """New descriptors for the scratch folders that stand in for the host's, by real path."""
        return {}

    def withdraw(self, *, was_ready: bool) -> None:
        """The box has been killed: remove its mount points from the box whose files it shares."""

    def remove(self) -> None:
        """Delete the files. No process of the box is left."""


class Box:
    """One confined guest. It is starting until its READY frame, and is used by one sandbox."""

    tell: Callable[[bytes], None]
    """The connection sets this before `adopt`: it sends a REPORT frame."""

    def __init__(
        self,
        launcher: Launcher,
        transport: Transport,
        open_meter: Callable[[], Meter] = Meter,
        storage: Storage | None = None,
        *,
        interval: float = 0.05,
        polices_memory: bool = False,
        has_own_kernel: bool = False,
        releases_quickly: bool = False,
    ) -> None:
        """`open_meter` is called at READY, before anything untrusted has run.

        With `releases_quickly`, `release` doesn't block once `exit_fd` is readable.
        """
        self.launcher, self.transport, self.storage = launcher, transport, storage or Storage()
        self.meter, self._open_meter = Meter(), open_meter
        self._releases_quickly = releases_quickly
        self.interval = interval
        """How many seconds may pass between samples while something runs."""
        self.polices_memory = polices_memory
        """Only sampling enforces the memory limit, so it must go on while the box seems idle."""
        self.has_own_kernel = has_own_kernel
        """The counters, but for `disk`, come from inside, and the guest may ignore its frames."""
        self.channel = transport.channel
        """Carries the frames of `guest.wire`."""
        self.listeners = transport.listeners
        """Sockets inside: the resolver's, then any for the proxy. The box closes them."""
        self.proxy = transport.proxy
        """The port and USER:PASSWORD of `listeners`, if they are on the host's own loopback."""
        self.tools: int | None = None
        """From READY on, a listener for the programs' tool calls, if `Needs.tools` was set."""
        self.asks_tools = transport.asks_tools
        """There is no such listener: the box calls `answer_tool`, from threads that may block."""
        self.carried = transport.carried
        """Which of "resolver", "proxy" and "tools" come in frames, through the guest's tunnel.

        After `adopt`, the connection then sets `listeners` and `tools`, and closes them itself.
        """
        self.cwd = self.storage.cwd
        self.has_remote_files = self.storage.is_remote

    @property
    def answer_tool(self) -> Callable[[bytes], bytes] | None:
        """The tool broker sets this if there is a grant: it gives the gate's answer."""
        return self.transport.answer_tool

    @answer_tool.setter
    def answer_tool(self, answer: Callable[[bytes], bytes] | None) -> None:
        self.transport.answer_tool = answer

    def adopt(self, names: list[str], fds: list[int]) -> None:
        """Take the descriptors that came with READY, and begin to measure."""
        self.transport.tell = self.tell
        self.transport.adopt(names, fds)
        self.tools = self.transport.named.get("tools")
        self.meter = self._open_meter()

    def kill(self) -> None:
        self.launcher.kill()
        self.storage.withdraw(was_ready=self.transport.is_ready)

    def release(self) -> None:
        """Kill the box, wait for its end, and remove all that it held."""
        self.kill()
        self.meter = Meter()
        self.launcher.wait()
        self.forget()
        self.storage.remove()

    def forget(self) -> None:
        """Close the descriptors. In a fork of the caller, this leaves the box to the parent."""
        self.launcher.forget()
        self.transport.close()

    @property
    def slow_to_release(self) -> bool:
        return not (self._releases_quickly and self.transport.is_ready)

    def insist(self) -> None:
        self.launcher.insist()

    def last_words(self) -> bytes:
        return self.launcher.last_words()

    @property
    def exit_fd(self) -> int | None:
        return self.launcher.exit_fd

    def sample(self) -> Sample:
        return self.meter.sample()

    def activity_check(self, tasks: int) -> Callable[[], bool] | None:
        return self.meter.activity_check(tasks)

    def hear(self, report: bytes) -> None:
        self.meter.hear(report)

    def begin_run(self) -> None:
        try:
            self.meter.begin_run()
        except OSError as error:
            raise SandboxError(f"could not measure the sandbox: {error}") from None

    def survey_due(self, *, final: bool) -> bool:
        return self.meter.survey_due(final=final)

    def survey(self) -> None:
        self.meter.survey()

    def open_layer(self) -> int | Replica | None:
        return self.storage.open_layer()

    def open_git_layer(self) -> int | Replica | None:
        return self.storage.open_git_layer()

    def open_private_layer(self) -> int | None:
        return self.storage.open_private_layer()

    def open_scratch(self) -> dict[str, int]:
        return self.storage.open_scratch()


@contextlib.contextmanager
def starting(*refusals: type[Exception]) -> Iterator[contextlib.ExitStack]:
    """Gives a stack that is unwound only on a failure.

    An `OSError`, or one of `refusals`, becomes a `SandboxError`.
    """
    expected: tuple[type[Exception], ...] = (OSError, *refusals)
    try:
        with contextlib.ExitStack() as undo:
            yield undo
            undo.pop_all()
    except expected as error:
        raise SandboxError(f"could not start a sandbox: {error}") from None


def marshalled(plan: Any) -> bytes:
    """`plan` is a TypedDict of `plan.spec`, which the type of `marshal.dumps` doesn't admit."""
    return marshal.dumps(plan, wire.MARSHAL_VERSION)


def has_ended(pidfd: int, patience: float) -> bool:
    end = select.poll()
    end.register(pidfd, select.POLLIN)
    return bool(end.poll(patience * 1000))


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
