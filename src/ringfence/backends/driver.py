"""A back end as the rest of ringfence sees it: it turns a policy into a blueprint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.blueprint import Blueprint

LEVELS = ("none", "process", "container", "vm")
"""The levels of isolation, from weakest to strongest."""


class Finding(NamedTuple):
    """One line of `ringfence doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str = ""  # A sentence; any further lines are commands to paste.


class Driver(ABC):
    """One back end. Ours subclass this; `backends.selection` adapts a third party's to it."""

    name: str
    level: str
    applies: ClassVar[frozenset[str]] = frozenset()
    """Which of `image`, `apparmor` and `selinux` it knows. It is never given the others."""

    @abstractmethod
    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        """The blueprint for `policy`; the same object for as long as the host stays the same.

        Raises `Unavailable`, with the reason and the fix, if any of it can't be enforced. The
        message starts with "FIELD: " if one field is the cause. "auto" then takes a weaker back
        end, so the contents of a folder that sandboxes write must raise `PolicyError` instead.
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
