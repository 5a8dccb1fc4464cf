"""Remembers blueprints, so that equal walls share one pool, and most needn't be planned again.

What the back ends that need Linux share. Each imports the rest of itself only there.
"""

from __future__ import annotations

import operator
import os
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.errors import Unavailable
from ringfence.plan import network_config
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.platform import portable
from ringfence.policy import Policy

REMEMBERED = 32
_SHAPING = (
    *("non_root", "drop_capabilities", "no_new_privileges"),
    *("read_only", "noexec", "memory", "disk", "processes", "open_files", "stack", "cpus"),
    *("disk_rate", "python", "preload", "explain", "image", "apparmor", "selinux", "_home"),
)
shape = operator.attrgetter(*_SHAPING)


def is_plain(policy: Policy) -> bool:
    """Whether it names nothing on the host, so that its wall needn't be planned each time."""
    named = policy.workspace or policy.read or policy.write or policy.hide or policy.devices
    return not (named or policy.image or policy.git_settings) and policy.seccomp == "default"


class CachedBlueprint(Blueprint):
    """A blueprint that can be recalled."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the host is as it was, in all that a plain policy's wall rests on."""


class PlanCache:
    """The blueprints that one back end has made lately."""

    def __init__(self) -> None:
        self.forget()
        portable.after_fork(self.forget)

    def recall(self, policy: Policy, needs: Needs) -> CachedBlueprint | None:
        """That of a plain policy, with no planning."""
        if not (self._plain and is_plain(policy)):
            return None
        known = self._plain.get(_plain_key(policy, needs))
        return known if known and known.is_current() else None

    def obtain(
        self, policy: Policy, needs: Needs, key: object, make: Callable[[], CachedBlueprint]
    ) -> CachedBlueprint:
        """The one for the wall that `key` stands for, which was planned from `policy`."""
        with self._guard:
            blueprint = self._by_wall.pop(key, None) or make()
            self._by_wall[key] = blueprint
            if is_plain(policy):
                self._plain[_plain_key(policy, needs)] = blueprint
            for table in (self._by_wall, self._plain):
                if len(table) > REMEMBERED:
                    del table[next(iter(table))]
        return blueprint

    def forget(self) -> None:
        self._guard = threading.Lock()
        self._by_wall: dict[object, CachedBlueprint] = {}
        self._plain: dict[object, CachedBlueprint] = {}


def _plain_key(policy: Policy, needs: Needs) -> object:
    user = os.geteuid(), os.environ.get("HOME"), "non_root" in policy.named
    return shape(policy), user, network_config.plan(policy, needs), needs


class LinuxBackend(Backend):
    def __init__(self) -> None:
        self.plan_cache = PlanCache()

    @abstractmethod
    def draw(self, policy: Policy, needs: Needs) -> Blueprint:
        """`prepare`, on Linux."""

    @abstractmethod
    def examine(self) -> list[Finding]:
        """`diagnose`, on Linux."""

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"it needs Linux, and this is {sys.platform}; use a Linux VM")
        return self.draw(policy, needs)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        return self.plan_cache.recall(policy, needs)

    def diagnose(self) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("Linux", False, f"this is {sys.platform}", "Use a Linux VM.")]
        return self.examine()
