"""The interface for a back end in another distribution.

A back end supplies only the confinement: a command to put in front of ringfence's guest. ringfence
supplies the guest, the channel to it, the sandbox's folders, and the limits. The names in `__all__`
are stable, and no other module of `ringfence.backends` is.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from ringfence.backends.blueprint import LEVELS, Finding
from ringfence.policy import Policy

__all__ = ["LEVELS", "Backend", "Finding", "Guest", "Launcher", "PathRule"]


class PathRule(NamedTuple):
    """What a sandbox may do at a path of the host's and beneath it, unless a later rule differs.

    The sandbox must be unable to rename or remove a rule's path, as with a mount point. That holds
    even for a rule that repeats the access around it: such a rule keeps a folder in its place, so
    that a hidden or read-only path beneath can't be moved away and made anew.
    """

    path: str
    """An existing file, folder, socket or FIFO, with no symbolic link in its path."""
    access: Literal["read", "write", "none"]
    """With "none", a socket can't be connected to either."""


class Guest(NamedTuple):
    """One sandbox's first process, and what it must be shown."""

    argv: Sequence[str]
    """The command that starts it. Every program in the sandbox is its descendant."""
    paths: Sequence[PathRule]
    """Outermost first. Each keeps its path inside, and nothing else of the host's may be shown."""
    links: Mapping[str, str]
    """The host's symbolic links that lead into `paths` from outside them, each with its text."""
    seccomp: Sequence[int]
    """Descriptors that the command inherits. Each holds a classic BPF program; install all of
    them, in order, to enforce the policy's `seccomp` and refuse setuid files."""


class Launcher(ABC):
    """Confines the sandboxes of one policy. Several threads may use it at once."""

    enforced: Mapping[str, str]
    """The mechanism of each restriction that `command` applies, as `Result.enforced` shows it.

    The keys are "files", for `Guest.paths`; "network", for having none; and the policy's fields
    "noexec", "devices", "non_root", "drop_capabilities" and "seccomp". A policy that asks for one
    that is missing here is refused.
    """

    @abstractmethod
    def command(self, guest: Guest) -> list[str]:
        """The command that runs `guest.argv` confined, as a descendant, with a /proc and a /dev.

        It must pass on its environment and descriptors 0 to 2, and end when the guest does.
        """


class Backend(ABC):
    """Register a subclass under the entry point group "ringfence.backends"."""

    name: ClassVar[str]
    """The entry point's name."""
    level: ClassVar[str]
    """One of `LEVELS`."""

    @abstractmethod
    def launcher(self, policy: Policy) -> Launcher:
        """The launcher for `policy`, which has no variables or secrets in it.

        Raise `ringfence.Unavailable`, with the reason and the fix, if this host can't run it.
        Start the message with "FIELD: " if one field of the policy is the cause.
        """

    @abstractmethod
    def diagnose(self) -> list[Finding]:
        """For `ringfence doctor`: what this host offers the back end, and the fix for any lack."""
