"""What a back end is: it says how it would enforce a policy, and it starts boxes.

Back ends of other distributions may rely on the names in `__all__`, and on no other module here.
"""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy
from ringfence.result import Denial

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica
    from ringfence.git.shown import ShownFile

__all__ = ["LEVELS", "NO_NEEDS", "Backend", "Blueprint", "Box", "Finding", "Needs", "Sample"]

LEVELS = ("none", "process", "container", "vm")


class Finding(NamedTuple):
    """One line of `ringfence doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str = ""  # A sentence; any further lines are commands to paste.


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


class Blueprint(ABC):
    """All that shapes a wall. Boxes from one blueprint are alike, so they can be made early."""

    backend: str
    enforced: dict[str, str]
    cwd: str
    """The workspace's real path on the host, if any; also its path inside, but for `Box.cwd`."""
    python: str
    """The interpreter's path inside."""

    has_host_paths: bool = False
    starts_slowly: bool = False
    """`start` may block for more than a few milliseconds, so it gets a thread of its own."""
    copies_files: bool = False
    """`start` copies the host's files: it may block, and a box made early would be out of date."""
    is_billed: bool = False
    """Each box costs money, so none is made early unless the operator asks for that."""
    ends_terminal_input: bool = True
    """Ctrl-D on its terminals reads as the end of a file. If not, shell lines get no input."""
    confines_programs: bool = False
    """The kernel holds a job to the `programs` in its order."""
    written_folders: Sequence[str] = ()
    """The host's paths that a box writes directly."""
    watched: Sequence[str] = ()
    """The places in those from which the host may execute something."""
    mounted_over: Mapping[str, tuple[int, int]] = MappingProxyType({})
    """The host's files that only a mount hides or protects, each with its device and inode."""
    holds_back: bool = False
    """Changes to such places go to a private layer, so they needn't be watched."""
    held_checkout: str | None = None
    """The checkout around the workspace, if git's changes to its other files go there too."""
    git_folder: str | None = None
    """The real path of the workspace's git folder, if that is outside it and granted with it."""
    git_files: Sequence[ShownFile] = ()
    """What stands in for git's files in an overlay. A copy has them in its `Replica`."""
    protected_paths: Sequence[str] = ()
    """The host's existing paths that it may execute, in all that a box can change."""

    def explain(self, note: bytes) -> Denial | None:
        """What a NOTE frame means, if the policy asks to be told."""
        return None

    def vet(self, spec: Mapping[str, Any]) -> Callable[[], None] | None:
        """Raise `Unavailable` for an order that its boxes can't run.

        What it returns must be called first, may take long, and counts toward no run's limits.
        """
        return None

    def protected(self, path: str) -> bool:
        """Whether the host may later execute the workspace's `path`, which is relative."""
        return False

    @abstractmethod
    def start(self, expected: str) -> Box:
        """Begin to start a box, without waiting for it.

        `expected` is the kind of order that it may warm up for, if there is time to spare.
        """

    @abstractmethod
    def start_beside(self, other: Box) -> Box:
        """Begin to start a box that shares the files of `other`, which has `Needs.lends`."""

    @abstractmethod
    def describe(self) -> dict[str, list[str]]:
        """The plan, as printable lines under headings."""

    def retain(self) -> None:  # noqa: B027
        """The pool is going to start boxes from this, until it calls `retire`."""

    def retire(self) -> None:  # noqa: B027
        """Let go of what makes the next start quick."""


class Backend(ABC):
    name: ClassVar[str]
    level: ClassVar[str]
    applies: ClassVar[frozenset[str]] = frozenset()
    """Which of `image`, `apparmor` and `selinux` it knows. It is never given the others."""

    @abstractmethod
    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        """The wall for `policy` as the host is now; the same object while that is the same.

        Raises `Unavailable`, with the reason and the fix, if any of it can't be enforced. The
        message starts with "FIELD: " if one field is why. "auto" then takes a weaker back end, so
        what is in a folder that sandboxes write must never be why: that is a `PolicyError`.
        """

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        """What `prepare` would return, if that is known without blocking."""
        return None

    @abstractmethod
    def diagnose(self) -> list[Finding]:
        """What this host offers the back end, and the fix for what it lacks."""

    def assess(self, policy: Policy) -> dict[str, str]:
        """The mechanism of each restriction."""
        return dict(self.prepare(policy).enforced)

    def describe(self, policy: Policy) -> dict[str, list[str]]:
        return self.prepare(policy).describe()
