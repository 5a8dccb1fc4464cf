"""How the start of a box fails.

The descriptors by which the caller holds a box on its own machine.

A box that leaves its measuring to a meter, on any platform.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ringfence.errors import SandboxError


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


EXIT_TIME = 10  # seconds; only a process that is stuck in the kernel takes longer

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica


class Sample(NamedTuple):
    """A box's counters, for all its processes but ours. They never come from the guest."""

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
    written: int = 0  # bytes sent to disk, if `disk_rate` is set


class Box(ABC):
    """One confined guest. It is starting until its READY frame, and is used by one sandbox."""

    channel: socket.socket
    """Carries the frames of `guest.wire`."""

    listeners: list[int]
    """Sockets inside: the resolver's, then any for the proxy. They are the box's to close."""

    proxy: tuple[int, str] | None = None
    """The port and USER:PASSWORD of `listeners`, if they are on the host's own loopback."""

    tools: int | None = None
    """A listener for the tool calls of its programs, if `Needs.tools` was set."""

    asks_tools: bool = False
    """It has no such listener, and calls `answer_tool`, from threads that may block."""

    answer_tool: Callable[[bytes], bytes] | None = None
    """Set for it if there is a grant: gives the gate's answer to a request."""

    carried: frozenset[str] = frozenset()
    """Which of "resolver", "proxy" and "tools" come in frames, from a guest with a tunnel.

    `listeners` and `tools` are then set for it after `adopt`, and aren't its to close.
    """

    tell: Callable[[bytes], None]
    """Set for it before `adopt`: sends a REPORT frame. Call it from `sample` or `begin_run`."""

    cwd: str | None = None
    """The workspace's path inside, where that isn't the blueprint's."""

    interval: float = 0.05
    """How many seconds may pass between samples while something runs."""

    has_own_kernel: bool = False
    """Its counters, but for `disk`, come from inside, and it may ignore what it is told."""

    has_remote_files: bool = False
    """`open_layer` gives a stand-in for its workspace, to be brought up to date before a review."""

    polices_memory: bool = False
    """Only sampling enforces the memory limit, so it must go on while the box seems idle."""

    @abstractmethod
    def adopt(self, names: list[str], fds: list[int]) -> None:
        """Take the descriptors that came with READY, before anything untrusted ran."""

    @abstractmethod
    def sample(self) -> Sample:
        """Read the counters, and act on memory if the kernel doesn't. It must be quick."""

    def activity_check(self, tasks: int) -> Callable[[], bool] | None:
        """A far cheaper question than `sample`: has anything in it run since this call?

        `tasks` is the last sample's. With None, it is sampled even while it is idle.
        """
        return None

    def hear(self, report: bytes) -> None:  # noqa: B027
        """Take a REPORT frame, which is hostile; raise `SandboxError` if it is damaged."""

    def begin_run(self) -> None:  # noqa: B027
        """A run starts while no other is going on: `Sample.peak_memory` starts anew."""

    def survey_due(self, *, final: bool) -> bool:
        """Whether `Sample.disk` is too uncertain, now or at the end of a run."""
        return False

    def survey(self) -> None:  # noqa: B027
        """Measure what is too slow for `sample`. It is called on a thread that may block."""

    @abstractmethod
    def open_layer(self) -> int | Replica | None:
        """A new descriptor for the workspace's changes, laid out as an overlay's upper folder.

        None if the workspace can have none, or takes them directly. A back end that works on a
        whole copy returns a `Replica`.
        """

    def open_git_layer(self) -> int | Replica | None:
        """As `open_layer`, for the changes to `Blueprint.git_folder`."""
        return None

    def open_private_layer(self) -> int | None:
        """A new descriptor for the supervisor's private layer, with `Blueprint.holds_back`."""
        return None

    def open_scratch(self) -> dict[str, int]:
        """New descriptors for the scratch folders that stand in for the host's, by real path."""
        return {}

    @abstractmethod
    def kill(self) -> None:
        """End every process in the box, without waiting."""

    def insist(self) -> None:  # noqa: B027
        """End it by force, where `kill` only asks and has not been obeyed."""

    def last_words(self) -> bytes:
        """What the guest's command printed before it died without a READY."""
        return b""

    @property
    def exit_fd(self) -> int | None:
        """Becomes readable when the last process is gone, after which `release` is quick."""
        return None

    @property
    def slow_to_release(self) -> bool:
        return True

    @abstractmethod
    def release(self) -> None:
        """Kill the box, wait for its end, and remove all that it held."""

    @abstractmethod
    def forget(self) -> None:
        """In a fork of the caller: close our descriptors, and leave the box to the parent."""


def require_count(fds: list[int], sent: int) -> None:
    """With no room for them, the kernel closes those that come with READY."""
    if len(fds) < sent:
        raise SandboxError("out of file descriptors; raise `ulimit -n`")


def has_ended(pidfd: int, patience: float) -> bool:
    end = select.poll()
    end.register(pidfd, select.POLLIN)
    return bool(end.poll(patience * 1000))


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


class Meter(Protocol):
    """The methods of `Box` that measure."""

    def begin_run(self) -> None: ...
    def sample(self) -> Sample: ...
    def survey_due(self, *, final: bool) -> bool: ...
    def survey(self) -> None: ...


class MeteredBox(Box):
    """It has a meter from READY on."""

    _meter: Meter | None = None

    def sample(self) -> Sample:
        return self._meter.sample() if self._meter else Sample()

    def begin_run(self) -> None:
        try:
            if self._meter:
                self._meter.begin_run()
        except OSError as error:
            raise SandboxError(f"could not measure the sandbox: {error}") from None

    def survey_due(self, *, final: bool) -> bool:
        return self._meter is not None and self._meter.survey_due(final=final)

    def survey(self) -> None:
        if meter := self._meter:
            meter.survey()
