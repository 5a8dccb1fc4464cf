"""What a back end is: it says how it would enforce a policy, and it starts boxes.

Back ends of other distributions may rely on the names in `__all__`, and on no other module here.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.blueprint import Blueprint

__all__ = ["LEVELS", "NO_NEEDS", "Backend", "Finding", "Needs", "Sample"]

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
